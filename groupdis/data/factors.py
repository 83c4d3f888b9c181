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

from groupdis.data import numerals

Circular = Mapping[str, float] | Collection[str] | None  # periods by name, or names of degrees

UNKNOWN, KINDS = -(2**63), ("classes", "numbers")
_LARGEST_PLAIN = 2**40  # class numbers beyond it are digests of names
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null")
_MOST_NUMBERED_CLASSES, _MOST_INTEGER_CLASSES = 12, 100


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _is_missing(value: Any) -> bool:
    """None, NaN, and pandas' NA and NaT. Only those differ from themselves, or cannot say."""
    try:
        return value is None or bool(value != value)
    except TypeError:
        return True


def _with_gaps(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the values that are there, in the type that they share, and a mark for each row."""
    array = as_numpy(values)
    listed = isinstance(values, list | tuple) and array.dtype.kind in "US"
    if array.ndim != 1 or not (listed or array.dtype.hasobject):
        present, known = array, np.ones(len(np.atleast_1d(array)), bool)
    else:
        known = np.array([not _is_missing(value) for value in values], bool)
        present = np.array([value for value, there in zip(values, known, strict=True) if there])
    if present.dtype.kind == "S":
        return np.char.decode(present, "utf-8"), known
    return present.astype(str) if present.dtype.hasobject else present, known


def as_groups(groups: Any) -> tuple[Tensor, list[str]]:
    """Return each image's position among the sorted names, -1 if it has none, and the names."""
    array, known = _with_gaps(groups)
    if array.size != len(np.atleast_1d(array)):
        raise ValueError(f"there must be one group per image, got shape {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("some groups are NaN or infinite")
    distinct, positions = np.unique(array.ravel(), return_inverse=True)
    names = distinct.astype(str).tolist()
    nameless = "" in names[:1]
    ids = np.full(len(known), -1)
    ids[known] = positions - nameless
    return torch.tensor(ids), names[nameless:]


def as_factor(name: str, values: Any, kind: str | None = None, mark: str | None = None) -> Tensor:
    """Unless `kind` is given: floats are numbers, and integers classes if there are up to 100.

    Text is classes, unless it is numbers: not whole ones, or more than 12 different ones. `mark` is
    the decimal mark of the table that it comes from, if that is known.
    """
    if kind not in (None, *KINDS):
        raise ValueError(f"the kind of {name!r} must be one of {KINDS}, got {kind!r}")
    array, known = _with_gaps(values)
    if array.dtype.kind == "U":
        present = _from_text(name, array, kind, mark)
    elif array.dtype.kind in "iub" and array.ndim == 1:
        present = torch.tensor(array.astype(np.int64))
        many = len(present.unique()) > _MOST_INTEGER_CLASSES and _plainly_numbered(present)
        present = _counted(present) if (kind == "numbers" if kind else many) else present
    elif kind == "classes":
        present = _from_text(name, array.astype(str), kind, mark)
    else:
        present = _numbers(name, array)
    if known.all():
        return present
    unknown = math.nan if present.is_floating_point() else UNKNOWN
    factor = present.new_full((len(known), *present.shape[1:]), unknown)
    factor[torch.tensor(known)] = present
    return factor


def _from_text(name: str, array: np.ndarray, kind: str | None, mark: str | None) -> Tensor:
    if array.ndim != 1:
        raise ValueError(f"{name!r} must hold one text per image, got shape {array.shape}")
    texts, positions = np.unique(np.char.strip(array), return_inverse=True)
    if kind == "classes":  # where NA may be North America
        return _classes(texts[positions], ~np.isin(texts, ["", "nan"])[positions])
    blank = np.isin(np.char.lower(texts), _BLANKS)
    numbers = numerals.read_numbers(name, texts.tolist(), mark)
    odd, distinct = np.isnan(numbers) & ~blank, np.unique(numbers[np.isfinite(numbers)])
    measured = kind or (distinct % 1).any() or len(distinct) > _MOST_NUMBERED_CLASSES
    if odd.any():
        stray = odd[positions].mean() < 0.2 or odd.sum() <= len(distinct) / 4
        if not (kind or (measured and stray)):
            if measured:
                warnings.warn(
                    f"{name!r} counts as classes, since it has {texts[odd].tolist()[:3]} among "
                    f"its numbers. If that is wrong, {numerals.advice(name, 'numbers')}.",
                    stacklevel=1,
                )
            return _classes(texts[positions], ~blank[positions])
        message = f"in {name!r}, {texts[odd].tolist()[:3]} count as unknown: the rest are numbers"
        warnings.warn(message, stacklevel=1)
    if measured:
        return _numbers(name, numbers[positions])
    if (np.abs(distinct) >= _LARGEST_PLAIN).any():  # long ids, of which a float would lose digits
        return _classes(texts[positions], ~blank[positions])
    return torch.tensor(
        np.where(np.isfinite(numbers), numbers, UNKNOWN).astype(np.int64)[positions]
    )


def describe_factor(factor: Tensor) -> str:
    known = is_known(factor)
    kind = "numbers" if factor.is_floating_point() else f"{len(factor[known].unique()):,} classes"
    return kind if known.all() else f"{kind}, {int((~known).sum()):,} unknown"


def spelled(name: str | int, among: Mapping[Any, Any]) -> Any:
    """Return the key that `name` means, if any. A table's headings are kept in lower case."""
    return next((key for key in (name, str(name).casefold()) if key in among), None)


def as_periods(circular: Circular, factors: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the period of each circular factor, by its name in `factors`. By default it is 360."""
    names = [circular] if isinstance(circular, str) else circular or ()
    periods = {}
    for given in names:
        period = circular[given] if isinstance(circular, Mapping) else 360
        if (name := spelled(given, factors)) is None:
            raise ValueError(f"{given!r} cannot be circular: the factors are {list(factors)}")
        if not (factors[name].is_floating_point() or _plainly_numbered(factors[name])):
            raise ValueError(f"{given!r} cannot be circular: it holds text, not numbers")
        if not 0 < numerals.as_number(str(period)) < math.inf:
            raise ValueError(f"the period of {given!r} must be a positive number, got {period!r}")
        periods[name] = numerals.as_number(str(period))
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


def _plainly_numbered(classes: Tensor) -> bool:
    """Say whether the classes are numbers themselves, and not digests of names."""
    return bool((classes[is_known(classes)].abs() < _LARGEST_PLAIN).all())


def _counted(classes: Tensor) -> Tensor:
    return classes.float().where(is_known(classes), torch.nan)[:, None]


def is_known(factor: Tensor) -> Tensor:
    return factor.isfinite().all(1) if factor.is_floating_point() else factor != UNKNOWN


def _numbers(name: str, array: np.ndarray) -> Tensor:
    if array.dtype.kind in "mM":
        array = np.where(np.isnat(array), np.nan, array.astype(np.float64))
    finite = array[np.isfinite(array)].astype(np.float64)
    if finite.size and 0 < np.ptp(finite) < 1e-5 * np.abs(finite).max():
        message = (
            f"{name!r} varies too little for its size to be held in float32; subtract a constant"
        )
        warnings.warn(message, stacklevel=1)
    return torch.tensor(array.astype(np.float32)).reshape(len(array), -1)


def _classes(array: np.ndarray, known: np.ndarray) -> Tensor:
    """A class is numbered by a digest of its name, so that separately loaded sets agree."""
    names, positions = np.unique(array[known].astype(str), return_inverse=True)
    digests = (hashlib.sha256(name.encode(errors="replace")).digest()[:7] for name in names)
    classes = np.full(len(array), UNKNOWN)
    classes[known] = np.array([int.from_bytes(d, "big") for d in digests], np.int64)[positions]
    return torch.tensor(classes)
