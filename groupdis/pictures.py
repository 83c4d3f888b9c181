"""Picture quality, and grids of pictures to look at."""

import math
from collections.abc import Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor

from groupdis.models import Codes, GroupModel


def psnr(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return the PSNR, in dB, of the mean squared error over all pairs of batches in [0, 1]."""
    error = count = 0.0
    for made, true in pairs:
        error += (made - true.to(made)).square().sum(dtype=torch.float64).item()
        count += true.numel()
    return -10 * math.log10(error / count) if error else math.inf


def as_rgb(images: Tensor) -> Tensor:
    """Red, green and blue show the first, middle and last third of the channels."""
    return torch.nn.functional.adaptive_avg_pool3d(images[:, None], (3, None, None))[:, 0]


def grid(rows: Sequence[Tensor]) -> Image.Image:
    """Lay out rows of images (N, C, H, W) in [0, 1], with grey lines between."""
    cells = torch.stack([as_rgb(row.cpu().float()).mul(255).round_().byte() for row in rows])
    cells = torch.nn.functional.pad(cells, (1, 1, 1, 1), value=64)
    sheet = cells.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    picture = Image.fromarray(sheet.numpy())
    zoom = 2 if max(cells.shape[3:]) < 48 else 1
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


def _decoded(model: GroupModel, codes: Codes) -> list[Tensor]:
    """Decode each instance code with each group code."""
    return [model.decode(codes.instance, group) for group in codes.group.split(1)]


def _bordered(rows: list[Tensor], top: Tensor | None, left: Tensor | None) -> Image.Image:
    """Lay out pictures beside the images that they came from."""
    rows = [row.cpu() for row in rows]
    blank = torch.full_like(rows[0][:1], 0.25)
    if left is not None:
        rows = [
            torch.cat([donor.cpu(), row]) for donor, row in zip(left.split(1), rows, strict=True)
        ]
    if top is not None:
        rows.insert(0, torch.cat([blank[: int(left is not None)], top.cpu()]))
    return grid(rows)


def swap_grid(model: GroupModel, instances: Tensor, groups: Tensor) -> Image.Image:
    """Redraw each image of the top row as the group of each image of the left column."""
    return _bordered([model.swap(instances, donor) for donor in groups.split(1)], instances, groups)


def prior_grids(model: GroupModel, instances: Tensor, groups: Tensor) -> list[Image.Image]:
    """Return the swap grid with its instance codes, and then its group codes, from the prior."""
    own = Codes(model.encode(instances).instance, model.encode(groups).group)
    drawn = Codes(
        model.sample_prior(len(instances)).instance, model.sample_prior(len(groups)).group
    )
    return [
        _bordered(_decoded(model, Codes(drawn.instance, own.group)), None, groups),
        _bordered(_decoded(model, Codes(own.instance, drawn.group)), instances, None),
    ]


def interpolation(model: GroupModel, first: Tensor, second: Tensor, steps: int = 8) -> Image.Image:
    """Go from one image (1, C, H, W) to another: across by instance code, down by group code."""
    pairs = zip(model.encode(first), model.encode(second), strict=True)
    shares = torch.linspace(0, 1, steps)[:, None]
    return grid(_decoded(model, Codes(*(a.lerp(b, shares.to(a)) for a, b in pairs))))
