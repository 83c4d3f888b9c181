"""Batch building. The arithmetic is in csrc/math/images.h."""

import torch
from torch import Tensor
from torch.library import register_fake

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import mark_written, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import returns_nothing
from groupdis.ops._native import kernels

_gather_ = kernels.gather_images_.default

MAX_WARP_PIXELS = 1 << 22


def gather_images(
    images: Tensor,
    index: Tensor,
    maps: Tensor | None = None,
    colors: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
    repeat_edge: bool = False,
) -> Tensor:
    """Return images[index] / 255 in `dtype`, each warped by its map and multiplied by its colour.

    `images` is uint8 (M, C, H, W) and `index` is (N,). `maps` is float32 (N, 2, 3): each takes an
    output pixel's (x, y), measured from the centre, to the point that is read, bilinearly. Outside
    are zeros or, with `repeat_edge`, the nearest pixels. `groupdis.data.affine_maps` makes maps.
    `colors` is float32 (N, C), or (N, K) for any K if the images are grey. The result has no
    gradient, and goes into `out` if given.
    """
    op = "gather_images"
    if not isinstance(images, Tensor) or images.dtype is not torch.uint8:
        given = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise TypeError(f"{op}: images must be a tensor of dtype uint8, got {given}")
    index = _checks.integers(op, "index", index, images)
    if images.ndim != 4 or index.ndim != 1:
        raise ValueError(
            f"{op}: images must have shape (M, C, H, W) and index (N,), "
            f"got {tuple(images.shape)} and {tuple(index.shape)}"
        )
    if dtype not in _checks.FLOATS:
        raise TypeError(f"{op}: dtype must be one of {_checks.FLOATS}, got {dtype}")
    count, (_, channels, height, width) = index.shape[0], images.shape
    if colors is not None:
        if channels == 1 and colors.ndim == 2:
            channels = colors.shape[1]
        _expect("colors", colors, (count, channels), torch.float32, images)
    if maps is not None:
        _expect("maps", maps, (count, 2, 3), torch.float32, images)
        if min(height, width) < 2 or height * width > MAX_WARP_PIXELS:
            raise ValueError(
                f"{op}: images to warp need sides of 2 or more and at most {MAX_WARP_PIXELS} "
                f"pixels, got {height} x {width}"
            )
    shape = count, channels, height, width
    if out is not None:
        _expect("out", out, shape, dtype, images)
        if not out.is_contiguous():
            raise ValueError(f"{op}: out must be contiguous, got strides {out.stride()}")
    if not use_kernel(images):
        batch = reference.gather_images(images, index, maps, colors, dtype, repeat_edge).detach()
        return batch if out is None else out.copy_(batch)
    if out is None:
        out = images.new_empty(shape, dtype=dtype)
    if not images.is_contiguous():  # copy the batch, not the whole data set
        images, index = images.index_select(0, index), torch.arange(count, device=index.device)
    _gather_(out, images, index, maps, colors, repeat_edge)
    mark_written([out])
    return out


def _expect(name: str, tensor: Tensor, shape: tuple, dtype: torch.dtype, images: Tensor) -> None:
    _checks.same_device("gather_images", name, tensor, images)
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise ValueError(
            f"gather_images: {name} must have shape {shape} and dtype {dtype}, "
            f"got {tuple(tensor.shape)} and {tensor.dtype}"
        )


register_fake(_gather_, returns_nothing)


def _gather_case(index: Tensor, count: int, maps: Tensor, colors: Tensor) -> Tensor:
    images = torch.arange(count * 9 * 11, device=index.device).view(count, 1, 9, 11).mul(37).byte()
    return gather_images(images, index, maps.detach().float(), colors.detach().float(), maps.dtype)


add_cases(Case("gather_images", [(37, 2, 3), (37, 3)], _gather_case, measures=1))
