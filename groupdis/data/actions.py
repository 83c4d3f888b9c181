"""Affine transformations of images, with the conventions of torchvision's `affine`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from groupdis import ops, reference


def affine_maps(
    angle: Tensor | float = 0.0,
    translate: tuple[Tensor | float, Tensor | float] = (0.0, 0.0),
    scale: Tensor | float = 1.0,
    shear: tuple[Tensor | float, Tensor | float] = (0.0, 0.0),
) -> Tensor:
    """Return maps (..., 2, 3) for `ops.gather_images`. The arguments broadcast.

    About its centre, an image is sheared and turned clockwise (both in degrees) and magnified; then
    it is moved right and down by `translate` pixels.
    """
    values = (torch.as_tensor(x, dtype=torch.float64) for x in (angle, *translate, scale, *shear))
    turn, right, down, size, shear_x, shear_y = torch.broadcast_tensors(*values)
    if not (size > 0).all():
        raise ValueError(f"scale must be positive, got {size.min().item()}")
    turn, shear_x, shear_y = turn.deg2rad(), shear_x.deg2rad(), shear_y.deg2rad()
    # Where the x and y axes go. Shears and turns keep areas, so inverting needs no determinant.
    xx, yx = (turn - shear_y).cos() / shear_y.cos(), (turn - shear_y).sin() / shear_y.cos()
    xy, yy = -xx * shear_x.tan() - turn.sin(), -yx * shear_x.tan() + turn.cos()
    inverse = [yy, -xy, xy * down - yy * right, -yx, xx, yx * right - xx * down]
    return (torch.stack(inverse, dim=-1) / size[..., None]).unflatten(-1, (2, 3)).float()


def then(first: Tensor, second: Tensor) -> Tensor:
    """Return the maps that warp by `first` and then by `second`, in one pass."""
    combined = first[..., :2] @ second
    combined[..., 2] += first[..., 2]
    return combined


class Affine(NamedTuple):
    """An action given by the arguments of `affine_maps`."""

    angle: float = 0.0
    translate: tuple[float, float] = (0.0, 0.0)
    scale: float = 1.0
    shear: tuple[float, float] = (0.0, 0.0)

    def __call__(self, images: Tensor) -> Tensor:
        """Transform images (N, C, H, W), uint8 or in [0, 1], into floats in [0, 1]."""
        maps = affine_maps(*self).to(images.device).expand(len(images), 2, 3)
        if images.dtype is torch.uint8:
            return ops.gather_images(images, torch.arange(len(images), device=images.device), maps)
        return reference.warp(images, maps)


Action = Affine | Callable[[Tensor], Tensor]

PAPER_ACTIONS = (
    *(
        Affine(translate=(x * n, y * n))
        for n in (3, 6)
        for x, y in [(1, 0), (-1, 0), (0, 1), (0, -1)]
    ),
    *(Affine(scale=scale) for scale in (1.15, 1.32)),
    *(Affine(angle=angle) for angle in (12, 24)),
)
