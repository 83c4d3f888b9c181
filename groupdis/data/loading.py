"""One way in for users' images, wherever they are held."""

import os
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from groupdis.data import pixels, readers
from groupdis.data.cache import Cache
from groupdis.data.factors import Circular, as_factor, as_groups, as_numpy, as_periods
from groupdis.data.imageset import ImageSet
from groupdis.data.listing import list_csv, list_folder
from groupdis.data.pixels import Shape

LONGEST_DEFAULT_SIDE, LONGEST_SIDE = 64, 1024


def load_images(
    data: Any,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    circular: Circular = None,
    progress: bool = True,
) -> ImageSet:
    """Prepare a folder, a CSV or .npz file, an image file or a list of them, an array or a Dataset.

    `groups` has a name or number for each image, and `factors` maps names to values for each; both
    take the place of those in `data`. `size` is a side or (height, width). By default it is the
    images' median size, reduced to at most 64 a side, with 1 channel if all are grey and else 3.
    `circular` names the factors that are angles in degrees, or maps their names to periods.
    """
    if channels not in (None, 1, 3):
        raise ValueError(f"channels must be 1 or 3, got {channels}")
    sides = (
        (size, size)
        if isinstance(size, int | np.integer)
        else None
        if size is None
        else tuple(size)
    )
    if sides and not (len(sides) == 2 and min(sides) >= 1 and max(sides) <= LONGEST_SIDE):
        raise ValueError(f"the size must be one or two numbers in [1, {LONGEST_SIDE}], got {size}")
    file = Path(data) if isinstance(data, str | os.PathLike) else None
    try:
        reader, cache, paths, listed_groups, columns = _open(file or data)
        stored = _prepare(reader, cache, sides, channels, progress)
    except (ValueError, *readers.ZIP_ERRORS) as error:
        if file and file.suffix.lower() == ".npz":
            damaged = "" if isinstance(error, ValueError) else "it is damaged or no .npz file: "
            raise ValueError(f"{file}: {damaged}{error}") from None
        raise
    if isinstance(reader, readers.Items) and reader.groups:
        listed_groups = [reader.groups.get(i, "") for i in range(reader.count)]
    origin = str(file or "the data")
    groups = listed_groups if groups is None else groups
    columns |= {name: as_numpy(values) for name, values in (factors or {}).items()}
    for name, values in [("groups", groups), *columns.items()]:
        if values is not None and (count := len(np.atleast_1d(as_numpy(values)))) != len(stored):
            raise ValueError(f"{origin} has {len(stored):,} images but {count:,} of {name!r}")
    ids, names = (None, []) if groups is None else as_groups(groups)
    known = {name: as_factor(name, values) for name, values in columns.items()}
    rows, periods = torch.arange(len(stored)), as_periods(circular, known)
    return ImageSet(stored, rows, ids, known, names, paths, origin, circular=periods)


def as_image_set(data: Any, shape: Sequence[int], progress: bool = True) -> ImageSet:
    """Return `data` prepared as a model that takes images of `shape` needs it."""
    if not isinstance(data, ImageSet):
        return load_images(data, size=shape[1:], channels=shape[0], progress=progress)
    if data.shape != tuple(shape):
        raise ValueError(f"the model takes images of shape {tuple(shape)}, got {data.shape}")
    return data


def _open(data: Any) -> tuple[readers.Reader, Cache | None, list[str] | None, Any, dict]:
    """Return a reader, its cache, and the paths, groups and factors that come with the images."""
    if isinstance(data, Tensor | np.ndarray):
        return readers.Arrays(data), None, None, None, {}
    if isinstance(data, Path) and data.suffix.lower() in pixels.SUFFIXES and not data.is_dir():
        data = [data]
    if isinstance(data, Iterator):
        data = list(data)
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        paths = list(map(os.fspath, data))
        return readers.Files(paths), None, paths, None, {}
    if not isinstance(data, Path):
        return readers.Items(data), None, None, None, {}
    if not data.exists():
        raise FileNotFoundError(f"{data} does not exist")
    if data.is_dir() or data.suffix.lower() in (".csv", ".tsv"):
        root, paths, groups, columns = (list_folder if data.is_dir() else list_csv)(data)
        files = [os.path.join(root, path) for path in paths]
        return readers.Files(files), Cache(data, files), paths, groups, columns
    if data.suffix.lower() != ".npz":
        raise ValueError(f"{data} is not a folder, a .csv file, an .npz file or an image")
    return _open_npz(data)


def _open_npz(path: Path) -> tuple[readers.Reader, Cache, list[str] | None, Any, dict]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if "images" not in archive:
            raise ValueError(f"there is no array 'images', only {archive.files}")
        reader = readers.Npz(path)
        others = {}
        for name in (name for name in archive if name != "images"):
            try:
                others[name] = archive[name]
            except ValueError:  # only a pickle could restore it
                message = f"{name!r} holds Python objects; save numbers, or text by .astype(str)"
                if name == "groups":
                    raise ValueError(message) from None
                warnings.warn(f"in {path}, left out: {message}", stacklevel=1)
    groups = others.pop("groups", None)
    columns = {n: a for n, a in others.items() if a.ndim in (1, 2) and len(a) == reader.count}
    named = columns.pop("paths").astype(str).tolist() if "paths" in columns else None
    return reader, Cache(path, [str(path)]), named, groups, columns


def _prepare(
    reader: readers.Reader, cache: Cache | None, sides: Any, channels: int | None, progress: bool
) -> Tensor:
    color = False
    if not (sides and channels):
        sizes = []
        for image in reader.sample(LONGEST_DEFAULT_SIDE):
            sizes.append((image.height, image.width))
            color = color or pixels.has_color(image)
        middle = [statistics.median_low(side) for side in zip(*sizes, strict=True)]
        scale = min(1, LONGEST_DEFAULT_SIDE / max(middle))
        sides = sides or [max(1, round(side * scale)) for side in middle]
    height, width = sides
    shape = channels or (3 if color else 1), height, width
    stored, color = _store(reader, cache, shape, progress)
    if color and not channels and shape[0] == 1:  # the sample missed it
        stored = _store(reader, cache, (3, height, width), progress)[0]
    return stored


def _store(
    reader: readers.Reader, cache: Cache | None, shape: Shape, progress: bool
) -> tuple[Tensor, bool]:
    def runs() -> Iterator[readers.Run]:
        with tqdm(
            desc="reading", total=reader.count, unit="image", delay=1, disable=not progress
        ) as bar:
            for run in reader.runs(shape):
                yield run
                bar.update(len(run[0]))

    if cache:
        return cache.fill(reader.count, shape, runs())
    stored, start, colored = np.empty((reader.count, *shape), np.uint8), 0, False
    for images, color in runs():
        stored[start : start + len(images)] = images
        start, colored = start + len(images), colored or color
    return torch.from_numpy(stored), colored
