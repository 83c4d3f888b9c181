"""Picture quality, and grids of pictures to look at."""

import math
from collections.abc import Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor

from groupdis.models import GroupAAE


def psnr(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return the PSNR, in dB, of the mean squared error over all pairs of batches in [0, 1]."""
    error = count = 0.0
    for made, true in pairs:
        error += (made - true.to(made)).square().sum(dtype=torch.float64).item()
        count += true.numel()
    return -10 * math.log10(error / count) if error else math.inf


def grid(rows: Sequence[Tensor], zoom: int = 2) -> Image.Image:
    """Lay out rows of images (N, C, H, W) in [0, 1], grey or RGB, with grey lines between."""
    cells = torch.stack([row.cpu().float() for row in rows])
    cells = torch.nn.functional.pad(cells.expand(-1, -1, 3, -1, -1), (1, 1, 1, 1), value=0.25)
    sheet = cells.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    picture = Image.fromarray(sheet.mul(255).round().byte().numpy())
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


def swap_grid(model: GroupAAE, instances: Tensor, groups: Tensor) -> Image.Image:
    """Decode each instance code of the top row with each group code of the left column."""
    codes = model.encode(instances).instance
    rows = [torch.cat([torch.full_like(instances[:1], 0.25), instances])]
    for donor in groups.split(1):
        rows.append(torch.cat([donor, model.decode(codes, model.encode(donor).group).to(donor)]))
    return grid(rows)
