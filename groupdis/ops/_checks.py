"""Argument checks, shared by kernels and twins. They are on every op's path, so they stay cheap."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def floating(op: str, name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOATS:
        raise TypeError(
            f"{op}: {name} must have dtype float32, float64, bfloat16 or float16, "
            f"got {tensor.dtype}"
        )


def matrix(op: str, name: str, tensor: Tensor) -> None:
    floating(op, name, tensor)
    if tensor.ndim != 2:
        raise ValueError(f"{op}: {name} must have shape (N, D), got {tuple(tensor.shape)}")


def same_device(op: str, name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{op}: {name} is on device {tensor.device} but the first argument is on {first.device}"
        )


def same_shape(op: str, name: str, tensor: Tensor, first: Tensor) -> None:
    floating(op, name, tensor)
    same_device(op, name, tensor, first)
    if tensor.shape != first.shape:
        raise ValueError(
            f"{op}: {name} must have shape {tuple(first.shape)} like the first argument, "
            f"got {tuple(tensor.shape)}"
        )


def common_dtype(op: str, names: str, *tensors: Tensor | None) -> list:
    """Return tensors of one dtype. Autocast mixes dtypes, so under it they are promoted."""
    present = [tensor for tensor in tensors if tensor is not None]
    widest = present[0].dtype
    if all(tensor.dtype is widest for tensor in present):
        return list(tensors)
    if not torch.is_autocast_enabled(present[0].device.type):
        given = ", ".join(
            f"{name} is {tensor.dtype}"
            for name, tensor in zip(names.split(), tensors, strict=True)
            if tensor is not None
        )
        raise TypeError(f"{op}: the arguments must share one dtype, but {given}")
    for tensor in present:
        widest = torch.promote_types(widest, tensor.dtype)
    return [None if tensor is None else tensor.to(widest) for tensor in tensors]


def integers(op: str, name: str, ids: Tensor, first: Tensor) -> Tensor:
    """Return `ids` as int64."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(ids).__name__}")
    same_device(op, name, ids, first)
    if ids.dtype is torch.int64:
        return ids
    if ids.dtype not in _INTEGERS:
        raise TypeError(f"{op}: {name} must have an integer dtype, got {ids.dtype}")
    return ids.long()


def group_ids(op: str, groups: Tensor, rows: Tensor, num_groups: int | None) -> Tensor:
    """Return `groups` as int64. Their values are checked where they are read."""
    groups = integers(op, "groups", groups, rows)
    if groups.shape != rows.shape[:1]:
        raise ValueError(
            f"{op}: groups must have shape ({len(rows)},), one id per row, "
            f"got {tuple(groups.shape)}"
        )
    if num_groups is not None and num_groups < 0:
        raise ValueError(f"{op}: num_groups must not be negative, got {num_groups}")
    return groups


def choice(op: str, name: str, value: str, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{op}: {name} must be one of {options}, got {value!r}")
