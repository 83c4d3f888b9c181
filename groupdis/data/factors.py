"""What is known of each image: its group, and factors, which only evaluation reads.

A factor is a tensor with a row per image: int64 classes, UNKNOWN where unknown, or float32
numbers (N, K), NaN where unknown.
"""

import hashlib
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Circular = Mapping[str, float] | Collection[str] | None  # periods by name, or names of degrees

UNKNOWN = -(2**63)
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null")
_MOST_NUMBERED_CLASSES, _MOST_INTEGER_CLASSES = 12, 100


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def as_groups(groups: Any) -> tuple[Tensor, list[str]]:
    """Return each image's position among the sorted names, -1 for an empty name, and the names."""
    array = as_numpy(groups)
    if isinstance(groups, list | tuple) or array.dtype.hasobject:
        missing = [
            x is None or x != x for x in groups if not np.ndim(x)
        ]  # only NaN differs from itself
        array = np.where(missing, "", array.astype(str)) if any(missing) else array
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    if array.size != len(np.atleast_1d(array)):
        raise ValueError(f"there must be one group per image, got shape {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("some groups are NaN or infinite")
    distinct, ids = np.unique(array.ravel(), return_inverse=True)
    names = distinct.astype(str).tolist()
    return (torch.tensor(ids) - 1, names[1:]) if "" in names[:1] else (torch.tensor(ids), names)


def as_factor(name: str, values: Any) -> Tensor:
    """Floats are numbers, and integers are classes unless there are over 100 different ones.

    Text is classes, unless it is numbers: not whole ones, or more than 12 different ones.
    """
    array = as_numpy(values)
    if array.dtype.kind in "iub" and array.ndim == 1:
        classes = torch.tensor(array.astype(np.int64))
        many = len(classes.unique()) > _MOST_INTEGER_CLASSES and _plainly_numbered(classes)
        return _counted(classes) if many else classes
    if array.dtype.kind not in "USO":
        return _numbers(array)
    if array.ndim != 1:
        raise ValueError(f"{name!r} must hold one text per image, got shape {array.shape}")
    texts, positions = np.unique(array.astype(str), return_inverse=True)
    blank = np.isin(np.char.lower(texts), _BLANKS)
    numbers = np.array([_number(text) for text in texts.tolist()])
    odd, distinct = np.isnan(numbers) & ~blank, np.unique(numbers[np.isfinite(numbers)])
    measured = (distinct % 1).any() or len(distinct) > _MOST_NUMBERED_CLASSES
    if odd.any() and not (measured and odd[positions].mean() < 0.2):
        return _classes(texts[positions], ~blank[positions])
    if odd.any():
        message = f"in {name!r}, {texts[odd].tolist()[:3]} count as unknown: the rest are numbers"
        warnings.warn(message, stacklevel=1)
    if measured:
        return _numbers(numbers[positions])
    return torch.tensor(
        np.where(np.isfinite(numbers), numbers, UNKNOWN).astype(np.int64)[positions]
    )


def as_periods(circular: Circular, factors: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the period of each circular factor, by its name in `factors`. By default it is 360."""
    names = [circular] if isinstance(circular, str) else circular or ()
    periods = {}
    for given in names:
        period = circular[given] if isinstance(circular, Mapping) else 360
        name = given if given in factors else str(given).casefold()  # as a CSV file's headings are
        if name not in factors:
            raise ValueError(f"{given!r} cannot be circular: the factors are {list(factors)}")
        if not (factors[name].is_floating_point() or _plainly_numbered(factors[name])):
            raise ValueError(f"{given!r} cannot be circular: it holds text, not numbers")
        if not 0 < _number(str(period)) < math.inf:
            raise ValueError(f"the period of {given!r} must be a positive number, got {period!r}")
        periods[name] = float(period)
    return periods


def as_radians(factor: Tensor, period: float) -> Tensor:
    """Return a circular factor as numbers in [0, 2π), even if it looked like classes."""
    numbers = factor if factor.is_floating_point() else _counted(factor)
    return numbers % period * (math.tau / period)


def joined(name: str, parts: list[Tensor]) -> Tensor:
    """Join a factor's values from several sets, of which a small one may look like classes."""
    classes = [part for part in parts if not part.is_floating_point()]
    if len(classes) == len(parts):
        return torch.cat(parts)
    if not all(map(_plainly_numbered, classes)):
        raise ValueError(f"{name!r} holds numbers in one set and text in the other")
    return torch.cat([part if part.is_floating_point() else _counted(part) for part in parts])


def _number(text: str) -> float:
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan


def _plainly_numbered(classes: Tensor) -> bool:
    """Say whether the classes are numbers themselves, and not digests of names."""
    return bool((classes[is_known(classes)].abs() < 2**40).all())


def _counted(classes: Tensor) -> Tensor:
    return classes.float().where(is_known(classes), torch.nan)[:, None]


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
