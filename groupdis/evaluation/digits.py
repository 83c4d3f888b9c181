"""MNIST grouped by colour, digit or writer, and the scores that its known factors allow."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis import ops
from groupdis.data import Digits, ImageSet, Jitter, random_colors
from groupdis.evaluation.models import evaluate, fixed_draws
from groupdis.evaluation.results import Evaluation
from groupdis.models import Codes, GroupModel
from groupdis.nn import Encoder, Network
from groupdis.nn.optimizer import descend
from groupdis.pictures import psnr

_RUN = 2000  # images at a time


def colored(digits: Digits, seed: int) -> ImageSet:
    """Give each image a colour of its own."""
    rows = torch.arange(len(digits.images))
    colors = random_colors(len(rows), generator=torch.Generator().manual_seed(seed))
    runs = (ops.gather_images(digits.images, run, colors=colors[run]) for run in rows.split(_RUN))
    stored = torch.cat([run.mul_(255).round_().byte() for run in runs])
    return ImageSet(stored, rows, None, {"digit": digits.labels, "color": colors}, shared=["color"])


def by_digit(digits: Digits) -> ImageSet:
    return replace(by_writer(digits, digits.labels), factors={}, group_title="digit")


def by_writer(digits: Digits, writers: Tensor) -> ImageSet:
    names, ids = writers.unique(return_inverse=True)
    return ImageSet(
        digits.images,
        torch.arange(len(ids)),
        ids,
        {"digit": digits.labels},
        [str(name) for name in names.tolist()],
        group_title="writer",
    )


def evaluate_colored(model: GroupModel, train: Digits, test: Digits) -> Evaluation:
    """Add to `evaluate` the swap against its true image, and what survives a draw from the prior.

    A colour survives if it is nearer its own than each of nine others. The share that stays within
    0.1 in every channel is given too.
    """
    fitted, tested = colored(train, 0), colored(test, 1)
    found, rows = evaluate(model, fitted, tested), torch.arange(len(tested))
    (instance, group), colors = model.encode_all(tested).values(), tested.factors["color"]
    donors = rows.roll(1)
    found.scores["swap_psnr"] = psnr(
        (
            model.decode(instance[run], group[donors[run]]),
            ops.gather_images(test.images, run, colors=colors[donors[run]]),
        )
        for run in rows.split(_RUN)
    )
    with fixed_draws(model):
        drawn = Codes(*(code.cpu() for code in model.sample_prior(len(rows))))
    read = Reader(train, model.device)(model.decode(instance, drawn.group).cpu())
    seen = model.decode(drawn.instance, group).cpu().flatten(2).topk(10).values.mean(2)
    distances = torch.stack([(seen - colors.roll(i, 0)).norm(dim=1) for i in range(10)])
    found.scores |= {
        "digit_survives_prior": _share(read == test.labels),
        "color_survives_prior": _share(distances.argmin(0) == 0),
        "color_within_a_tenth": _share((seen - colors).abs().amax(1) < 0.1),
    }
    return found


def evaluate_by_digit(model: GroupModel, train: Digits, test: Digits) -> Evaluation:
    """Add to `evaluate` whether a swap shows one image's digit in the other's hand."""
    found, read = evaluate(model, by_digit(train), by_digit(test)), Reader(train, model.device)
    instance, group = model.encode(test.images)
    donors = torch.randperm(len(instance), generator=torch.Generator().manual_seed(0))
    swaps = model.decode(instance, group[donors]).cpu()
    with fixed_draws(model):
        drawn = model.sample_prior(len(instance))
    found.scores |= {
        "swap_shows_digit": _share(read(swaps) == test.labels[donors]),
        "digit_survives_prior": _share(
            read(model.decode(drawn.instance, group).cpu()) == test.labels
        ),
    }
    for name, measure in [("slant", slant), ("thickness", thickness)]:
        own, kept = measure(test.images / 255), measure(swaps)
        found.scores[f"swap_keeps_{name}"] = _correlation(own, kept)
        found.scores[f"swap_keeps_{name}_within_digit"] = _correlation(
            own - ops.group_mean(own[:, None], test.labels)[:, 0],
            kept - ops.group_mean(kept[:, None], test.labels[donors])[:, 0],
        )
    return found


class Reader:
    """A digit classifier that has seen real digits only, and is blind to colour and brightness."""

    def __init__(self, train: Digits, device: torch.device | str = "cpu") -> None:
        generator, count = torch.Generator().manual_seed(0), len(train.images)
        steps, size = 500 + count // 20, 64
        epochs = [
            torch.randperm(count, generator=generator) for _ in range(steps * size // count + 1)
        ]
        plan = torch.cat(epochs)[: steps * size].view(steps, size)
        warps = Jitter(8, 8, (0.9, 1.1), 0.05).draw(plan.shape, train.images.shape[2:], generator)
        self.device, images, labels = device, train.images.to(device), train.labels.to(device)

        def loss(rows: Tensor, maps: Tensor) -> Tensor:
            logits = self.network(ops.gather_images(images, rows, maps))
            return F.cross_entropy(logits, labels[rows], label_smoothing=0.1)

        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.network = Encoder((1, 28, 28), 10, Network((16, 32), (128,), "silu")).to(device)
        list(descend(self.network, loss, steps, 6e-3, 0.05, plan=[plan, warps]))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        grey = images.mean(1, keepdim=True)
        grey = grey / grey.amax((2, 3), keepdim=True).clamp(min=1e-6)
        runs = (run.to(self.device) for run in grey.split(_RUN))
        return torch.cat([self.network(run).argmax(1) for run in runs]).cpu()


def slant(images: Tensor) -> Tensor:
    """The angle of the shear that would set the ink upright, from its second moments."""
    ink = images[:, 0] / images.sum((2, 3)).clamp(min=1e-6)[..., None]
    y, x = torch.meshgrid(*(torch.arange(side) for side in ink.shape[1:]), indexing="ij")
    y, x = (at - (ink * at).sum((1, 2), keepdim=True) for at in (y, x))
    return torch.atan2(-(ink * x * y).sum((1, 2)), (ink * y * y).sum((1, 2)))


def thickness(images: Tensor) -> Tensor:
    """The stroke's width: twice the ink's area over the length of its outline."""
    outline = torch.hypot(*torch.gradient(images[:, 0], dim=(1, 2))).sum((1, 2))
    return 2 * images.sum((1, 2, 3)) / outline.clamp(min=1e-6)


def _share(hits: Tensor) -> float:
    return hits.float().mean().item()


def _correlation(first: Tensor, second: Tensor) -> float:
    return torch.corrcoef(torch.stack([first, second]))[0, 1].nan_to_num().item()
