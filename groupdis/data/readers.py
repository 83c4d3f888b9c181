"""Readers give the pictures of files, arrays or a Dataset, and prepare them a run at a time."""

import itertools
import multiprocessing
import os
import sys
import warnings
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.ImageFile import ImageFile
from torch.utils.data import DataLoader, IterableDataset

from groupdis._boundary import is_path
from groupdis._files import as_path
from groupdis.data import decoding
from groupdis.data.decoding import Picture
from groupdis.data.factors import as_numpy
from groupdis.data.preparation import Preparation
from groupdis.data.survey import Survey

Named = tuple[str, Picture]
Run = tuple[np.ndarray, Survey]  # uint8 (N, C, H, W), and what the originals were like

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
_SAMPLED, _RUN_VALUES, _REDRAWS = 32, 1 << 22, 48


class Reader(ABC):
    count: int

    def __len__(self) -> int:
        return self.count

    @abstractmethod
    def sample(self, preparation: Preparation) -> Iterable[Named]:
        """Return a few of the pictures, to choose a preparation by."""

    @abstractmethod
    def runs(self, preparation: Preparation) -> Iterator[Run]: ...

    def _spread(self) -> range:
        return range(0, self.count, -(-self.count // _SAMPLED))


def _prepared(pictures: Iterable[Named], preparation: Preparation) -> Run:
    arrays, survey = [], Survey()
    for name, picture in pictures:
        survey.add(picture, name, preparation)
        try:
            arrays.append(preparation.apply(picture))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return arrays[0] if arrays[0].ndim == 4 else np.stack(arrays), survey


def _opened(path: str, preparation: Preparation) -> Named:
    return path, decoding.from_file(path, max(preparation.shape[1:]), preparation.format_1)


def copied(values: Any) -> np.ndarray:
    """A Dataset may fill one buffer again for each item."""
    return as_numpy(values).copy()


def _has_its_file(image: ImageFile) -> bool:
    try:
        return os.path.samestat(os.fstat(image.fp.fileno()), os.stat(image.filename))  # type: ignore[union-attr]
    except (OSError, ValueError, AttributeError):
        return False


class Files(Reader):
    """Decodes in as many processes as torch has threads."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self.count = paths, len(paths)

    def sample(self, preparation: Preparation) -> Iterable[Named]:
        return (_opened(self.paths[i], preparation) for i in self._spread())

    def runs(self, preparation: Preparation) -> Iterator[Run]:
        def decode(paths: list[str]) -> Run | ValueError:
            try:
                return _prepared((_opened(path, preparation) for path in paths), preparation)
            except ValueError as error:
                return error  # raised, it would come with the worker's traceback

        # Without fork, each worker would import the user's script again. A pool's worker may have
        # no children.
        may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        workers = min(torch.get_num_threads(), self.count // 16) if may_fork else 0
        loader: DataLoader = DataLoader(
            self.paths,  # type: ignore[arg-type]
            batch_size=max(1, min(256, self.count // 16, _RUN_VALUES // prod(preparation.shape))),
            collate_fn=decode,
            num_workers=workers if workers > 1 else 0,
            multiprocessing_context="fork" if workers > 1 else None,
            generator=torch.Generator(),
        )
        for run in loader:
            if isinstance(run, ValueError):
                raise run
            yield run


class Arrays(Reader):
    def __init__(self, arrays: Any) -> None:
        arrays = as_numpy(arrays)
        if arrays.ndim == 3 and 3 in (arrays.shape[0], arrays.shape[2]):
            raise ValueError(
                f"shape {arrays.shape} may be one colour image or several grey ones: "
                "give images[None] for the first, or images[:, None] for the second"
            )
        self.arrays = decoding.channels_first(arrays)
        self.count = len(self.arrays)

    def _raw(self, size: int) -> Iterator[np.ndarray]:
        return (self.arrays[start : start + size] for start in range(0, self.count, size))

    def sample(self, preparation: Preparation) -> Iterable[Named]:
        return [("the array", decoding.from_array(next(self._raw(_SAMPLED))))]

    def runs(self, preparation: Preparation) -> Iterator[Run]:
        size = max(1, _RUN_VALUES // max(prod(preparation.shape), self.arrays[0].size))
        for run in self._raw(size):
            yield _prepared([("the array", decoding.from_array(run))], preparation)


class Npz(Arrays):
    """Reads an array from the archive piece by piece, so that it need not fit in memory."""

    def __init__(self, file: Path, name: str) -> None:
        self.file, self.member = file, f"{name}.npy"
        self.stored_shape, self.by_columns, self.dtype = self.header(file, name)
        if self.dtype.hasobject:
            raise ValueError(f"{name!r} holds Python objects; save one array of numbers")
        super().__init__(np.broadcast_to(np.zeros((), self.dtype), self.stored_shape))

    @classmethod
    def header(cls, file: Path, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
        """Return an array's shape, whether it is stored by columns, and its type."""
        with zipfile.ZipFile(file) as archive, archive.open(f"{name}.npy") as member:
            return cls._header(member)

    @staticmethod
    def _header(member: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
        npy = np.lib.format
        first = npy.read_magic(member) == (1, 0)
        return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(member)

    def _raw(self, size: int) -> Iterator[np.ndarray]:
        each = self.stored_shape[1:]
        size = self.count if self.by_columns else size  # no image is complete before the end
        with zipfile.ZipFile(self.file) as archive, archive.open(self.member) as member:
            self._header(member)
            while content := member.read(size * prod(each) * self.dtype.itemsize):
                values = np.frombuffer(content, self.dtype)
                yield decoding.channels_first(
                    values.reshape(-1, *each, order="F" if self.by_columns else "C")
                )


class Items(Reader):
    """A Dataset of images, of tuples that start with one, or of dicts with the key "image".

    `runs` collects each item's single values in `labels`, by their position or key.
    """

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, DataLoader):
            raise TypeError("give the DataLoader's .dataset, not the loader")
        if isinstance(dataset, Mapping):
            raise TypeError("give the images, groups and factors as three arguments, not as a dict")
        dataset = [dataset] if isinstance(dataset, Image.Image) else dataset
        self.dataset = list(dataset) if isinstance(dataset, IterableDataset) else dataset
        self.count = len(self.dataset)
        self.labels: dict[int | str, dict[int, Any]] = {}
        self.extras: set[int | str] = set()  # all other parts of the items, single or not
        if not self.count:
            raise ValueError("there are no images")

    def _image(self, position: int) -> Any:
        item = self.dataset[position]
        if not isinstance(item, Mapping | tuple | list):
            return item
        parts: dict[Any, Any] = dict(item if isinstance(item, Mapping) else enumerate(item))
        key = "image" if isinstance(item, Mapping) else 0
        if key not in parts:
            raise ValueError(f"item {position} has no key {key!r}, only {list(parts)}")
        image = parts.pop(key)
        self.extras.update(parts)
        for name, part in parts.items():
            if (
                not isinstance(part, Mapping | Image.Image | list | tuple)
                and as_numpy(part).size == 1
            ):
                self.labels.setdefault(name, {})[position] = as_numpy(part).item()
        return image

    def vectors(self) -> np.ndarray | None:
        """Return the items as rows, if they hold vectors in place of images."""
        if getattr(self._image(0), "ndim", None) != 1:
            return None
        return np.stack([copied(self._image(position)) for position in range(self.count)])

    def _picture(self, position: int, preparation: Preparation) -> Named:
        image, name = self._image(position), f"item {position}"
        # An image that Pillow has opened but not decoded is its file, which may hold more.
        if (
            isinstance(image, ImageFile)
            and image.tile
            and not image.tell()
            and _has_its_file(image)
        ):
            image = image.filename
        if is_path(image):
            return _opened(str(as_path(image)), preparation)
        try:
            if isinstance(image, Image.Image):
                return name, decoding.from_pillow(image, preparation.format_1)
            return name, decoding.from_array(decoding.channels_first(copied(image)[None])[0])
        except (ValueError, OSError) as error:
            raise ValueError(f"{name}: {error}") from None

    def sample(self, preparation: Preparation) -> Iterable[Named]:
        return (self._picture(position, preparation) for position in self._spread())

    def runs(self, preparation: Preparation) -> Iterator[Run]:
        size = max(1, min(256, _RUN_VALUES // prod(preparation.shape)))
        for start in range(0, self.count, size):
            positions = range(start, min(start + size, self.count))
            yield _prepared((self._picture(i, preparation) for i in positions), preparation)

    def warn_if_random(self, preparation: Preparation) -> None:
        if isinstance(self.dataset, list | tuple):
            return
        positions = itertools.cycle(self._spread()[::4])
        first: dict[int, np.ndarray] = {}
        for position in itertools.islice(positions, _REDRAWS):
            values = self._picture(position, preparation)[1].values
            if not np.array_equal(first.setdefault(position, values), values):
                warnings.warn(
                    f"the Dataset gives another image each time it is asked for item {position}, "
                    "as with a random transform. groupdis draws each image once and keeps it, so "
                    "that adds noise, not variety. Give a Dataset without random transforms; for "
                    "more variety, give a ConcatDataset of several copies of this one.",
                    stacklevel=1,
                )
                return
