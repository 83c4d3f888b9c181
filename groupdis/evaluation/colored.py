"""Scores of a grouped model on coloured digits, where both factors and every swap are known."""

import torch
from PIL import Image
from torch import Tensor

from groupdis import ops
from groupdis.data import Digits, random_colors
from groupdis.evaluation.pictures import psnr, swap_grid
from groupdis.evaluation.probes import Labelled, chance, mlp_probe, strongest_probe
from groupdis.models import Codes, GroupAAE

_RUN = 2000  # images coloured at a time


def _paint(digits: Digits, rows: Tensor, colors: Tensor) -> Tensor:
    return ops.gather_images(digits.images, rows, colors=colors[rows])


def _encode(model: GroupAAE, digits: Digits, colors: Tensor) -> Codes:
    runs = [model.encode(_paint(digits, r, colors)) for r in torch.arange(len(colors)).split(_RUN)]
    return Codes(*(torch.cat(parts).cpu() for parts in zip(*runs, strict=True)))


def score_colored(model: GroupAAE, train: Digits, test: Digits) -> dict[str, float]:
    """Give each image its own colour, encode it alone, and probe both codes for both factors."""
    generator = torch.Generator().manual_seed(0)
    colors = [random_colors(len(part.images), generator=generator) for part in (train, test)]
    codes = [_encode(model, *part) for part in zip((train, test), colors, strict=True)]
    instance, group = zip(*codes, strict=True)
    digits = train.labels, test.labels

    def quality(shift: int) -> float:
        """Decode each instance code with the group code of the image `shift` places before."""
        donors, painted = group[1].roll(shift, 0), colors[1].roll(shift, 0)
        runs = torch.arange(len(painted)).split(_RUN)
        return psnr(
            (model.decode(instance[1][r], donors[r]), _paint(test, r, painted)) for r in runs
        )

    return {
        "digit_from_instance": mlp_probe(*map(Labelled, instance, digits)),
        "color_r2_from_group": mlp_probe(*map(Labelled, group, colors)),
        "digit_from_group": strongest_probe(*map(Labelled, group, digits)),
        "color_r2_from_instance": strongest_probe(*map(Labelled, instance, colors)),
        "digit_chance": chance(Labelled(group[1], test.labels)),
        "psnr": quality(0),
        "swap_psnr": quality(1),
    }


def colored_grid(model: GroupAAE, test: Digits) -> Image.Image:
    """Return the swap grid of one image of each digit against eight others, in random colours."""
    colors = random_colors(len(test.images), generator=torch.Generator().manual_seed(1))
    first = test.one_of_each()
    donors = torch.arange(len(colors))[-8:]
    return swap_grid(model, _paint(test, first, colors), _paint(test, donors, colors))
