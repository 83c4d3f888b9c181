"""What is known of each image: its group, and factors, which only evaluation reads.

A factor is a tensor with a row per image: int64 classes, UNKNOWN where unknown, or float32
numbers (N, K), NaN where unknown.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

UNKNOWN = -(2**63)
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null")
_MOST_NUMBERED_CLASSES = 12


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def as_groups(groups: Any) -> tuple[Tensor, list[str]]:
    """Return each image's position among the sorted names, -1 for an empty name, and the names."""
    array = as_numpy(groups)
    if array.size != len(np.atleast_1d(array)):
        raise ValueError(f"there must be one group per image, got shape {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("some groups are NaN or infinite")
    distinct, ids = np.unique(array.ravel(), return_inverse=True)
    names = distinct.astype(str).tolist()
    return (torch.tensor(ids) - 1, names[1:]) if "" in names[:1] else (torch.tensor(ids), names)


def as_factor(values: Any) -> Tensor:
    """Floats are numbers and integers are classes.

    Text is classes, unless all of it is numbers: not whole ones, or more than 12 different ones.
    """
    array = as_numpy(values)
    if array.dtype.kind in "iub" and array.ndim == 1:
        return torch.tensor(array.astype(np.int64))
    if array.dtype.kind not in "USO":
        return _numbers(array)
    array = array.astype(str)
    known = ~np.isin(np.char.lower(array), _BLANKS)
    try:
        numbers = np.where(known, array, "nan").astype(float)
    except ValueError:
        return _classes(array, known)
    distinct = np.unique(numbers[np.isfinite(numbers)])
    measured = (distinct % 1).any() or len(distinct) > _MOST_NUMBERED_CLASSES
    return (
        _numbers(numbers)
        if measured
        else torch.tensor(np.where(np.isfinite(numbers), numbers, UNKNOWN).astype(np.int64))
    )


def is_known(factor: Tensor) -> Tensor:
    return factor.isfinite().all(1) if factor.is_floating_point() else factor != UNKNOWN


def _numbers(array: np.ndarray) -> Tensor:
    return torch.tensor(array.astype(np.float32)).reshape(len(array), -1)


def _classes(array: np.ndarray, known: np.ndarray) -> Tensor:
    """A class is numbered by a digest of its name, so that separately loaded sets agree."""
    names, positions = np.unique(array[known].astype(str), return_inverse=True)
    digests = (hashlib.sha256(name.encode(errors="replace")).digest()[:7] for name in names)
    classes = np.full(len(array), UNKNOWN)
    classes[known] = np.array([int.from_bytes(d, "big") for d in digests], np.int64)[positions]
    return torch.tensor(classes)
