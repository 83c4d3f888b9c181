"""Readers give the images of files, arrays or a Dataset, prepared to one shape, a run at a time."""

import sys
import warnings
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from groupdis.data import pixels
from groupdis.data.factors import as_numpy
from groupdis.data.pixels import Shape

Run = tuple[np.ndarray, bool]  # uint8 (N, C, H, W), and whether any original had colour

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
_SAMPLED, _RUN_VALUES = 32, 1 << 22


class Reader(ABC):
    count: int

    @abstractmethod
    def sample(self, needed: int) -> Iterable[Image.Image]:
        """Return a few of the images, to choose a shape by."""

    @abstractmethod
    def runs(self, shape: Shape) -> Iterator[Run]: ...

    def _spread(self) -> range:
        return range(0, self.count, -(-self.count // _SAMPLED))


def _prepared(images: Iterable[Image.Image], shape: Shape) -> Run:
    arrays, color = [], False
    for image in images:
        arrays.append(pixels.fitted(image, shape))
        color = color or pixels.has_color(image)
    return np.stack(arrays), color


class Files(Reader):
    """Decodes in as many processes as torch has threads."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self.count = paths, len(paths)

    def sample(self, needed: int) -> Iterable[Image.Image]:
        return (pixels.open_image(self.paths[i], needed) for i in self._spread())

    def runs(self, shape: Shape) -> Iterator[Run]:
        def decode(paths: list[str]) -> tuple[Run | ValueError, list[str]]:
            # Returned, since a worker's own errors and warnings would come with its traceback.
            with warnings.catch_warnings(record=True) as caught:
                try:
                    run = _prepared((pixels.open_image(p, max(shape[1:])) for p in paths), shape)
                except ValueError as error:
                    return error, []
            return run, [str(warning.message) for warning in caught]

        # Without fork, each worker would import the user's script again.
        workers = min(torch.get_num_threads(), self.count // 16) if sys.platform == "linux" else 0
        loader: DataLoader = DataLoader(
            self.paths,  # type: ignore[arg-type]
            batch_size=max(1, min(256, self.count // 16, _RUN_VALUES // prod(shape))),
            collate_fn=decode,
            num_workers=workers if workers > 1 else 0,
            multiprocessing_context="fork" if workers > 1 else None,
            generator=torch.Generator(),
        )
        for run, messages in loader:
            if isinstance(run, ValueError):
                raise run
            for message in messages:
                warnings.warn(message, stacklevel=1)
            yield run


class Arrays(Reader):
    def __init__(self, arrays: Any) -> None:
        arrays = as_numpy(arrays)
        if arrays.ndim == 3 and 3 in (arrays.shape[0], arrays.shape[2]):
            raise ValueError(
                f"shape {arrays.shape} may be one colour image or several grey ones: "
                "give images[None] for the first, or images[:, None] for the second"
            )
        self.arrays = pixels.channels_first(arrays)
        self.count = len(self.arrays)

    def _raw(self, size: int) -> Iterator[np.ndarray]:
        return (self.arrays[start : start + size] for start in range(0, self.count, size))

    def sample(self, needed: int) -> Iterable[Image.Image]:
        return map(pixels.from_array, pixels.as_bytes(next(self._raw(_SAMPLED))))

    def runs(self, shape: Shape) -> Iterator[Run]:
        size = max(1, _RUN_VALUES // max(prod(shape), self.arrays[0].size))
        for run in map(pixels.as_bytes, self._raw(size)):
            if run.shape[1:] == shape:
                yield run, bool((run[:, 1:] != run[:, :1]).any())
            else:
                yield _prepared(map(pixels.from_array, run), shape)


class Npz(Arrays):
    """Reads `images` from the archive piece by piece, so that it need not fit in memory."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with zipfile.ZipFile(file) as archive, archive.open("images.npy") as member:
            self.stored_shape, self.by_columns, self.dtype = self._header(member)
        if self.dtype.hasobject:
            raise ValueError("'images' holds Python objects; save one array of numbers")
        super().__init__(np.broadcast_to(np.zeros((), self.dtype), self.stored_shape))

    @staticmethod
    def _header(member: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
        npy = np.lib.format
        first = npy.read_magic(member) == (1, 0)
        return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(member)

    def _raw(self, size: int) -> Iterator[np.ndarray]:
        each = self.stored_shape[1:]
        size = self.count if self.by_columns else size  # no image is complete before the end
        with zipfile.ZipFile(self.file) as archive, archive.open("images.npy") as member:
            self._header(member)
            while content := member.read(size * prod(each) * self.dtype.itemsize):
                values = np.frombuffer(content, self.dtype)
                yield pixels.channels_first(
                    values.reshape(-1, *each, order="F" if self.by_columns else "C")
                )


class Items(Reader):
    """A Dataset of images, or of (image, group, ...). `runs` collects the groups as it goes."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, DataLoader):
            raise TypeError("give the DataLoader's .dataset, not the loader")
        dataset = [dataset] if isinstance(dataset, Image.Image) else dataset
        self.dataset = list(dataset) if isinstance(dataset, IterableDataset) else dataset
        self.count = len(self.dataset)
        self.groups: dict[int, Any] = {}
        if not self.count:
            raise ValueError("there are no images")

    def _image(self, position: int) -> Image.Image:
        image = self.dataset[position]
        if isinstance(image, dict):
            if "image" not in image:
                raise ValueError(f"item {position} has no key 'image', only {list(image)}")
            image = [image[key] for key in ("image", "group") if key in image]
        if isinstance(image, tuple | list):
            image, *labels = image
            if labels and as_numpy(labels[0]).size == 1:
                self.groups[position] = as_numpy(labels[0]).item()
        try:
            if isinstance(image, Image.Image):
                return pixels.plain(image)
            array = pixels.channels_first(as_numpy(image)[None])
            return pixels.from_array(pixels.as_bytes(array)[0])
        except ValueError as error:
            raise ValueError(f"item {position}: {error}") from None

    def sample(self, needed: int) -> Iterable[Image.Image]:
        return map(self._image, self._spread())

    def runs(self, shape: Shape) -> Iterator[Run]:
        for start in range(0, self.count, 256):
            yield _prepared(map(self._image, range(start, min(start + 256, self.count))), shape)
