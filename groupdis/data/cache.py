"""Prepared images on disk, decoded once and then mapped into memory."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from groupdis._files import replacing
from groupdis.data.pixels import Shape
from groupdis.data.readers import Run

_VERSION = b"1"  # of how images are prepared


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "groupdis"
    return Path(os.environ.get("GROUPDIS_CACHE") or default)


class Cache:
    """What was prepared from `origin`, which is made of `files`. Any change to them voids it."""

    def __init__(self, origin: Path, files: Iterable[str]) -> None:
        state = hashlib.sha256(_VERSION)
        for file in files:
            try:
                facts = os.stat(file)
            except OSError as error:
                raise ValueError(f"cannot read {file}: {error.strerror}") from None
            # Unlike the time of modification, that of the last change cannot be set back.
            state.update(b"%d %d %d," % (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
            state.update(os.fsencode(os.path.basename(file)))
        self.origin = hashlib.sha256(os.fsencode(origin.resolve())).hexdigest()[:16]
        self.prefix = f"{self.origin}-{state.hexdigest()[:16]}"

    def _path(self, shape: Shape) -> Path:
        return folder() / f"{self.prefix}-{'x'.join(map(str, shape))}.pixels"

    def read(self, count: int, shape: Shape) -> tuple[Tensor, bool] | None:
        """Return the images, and whether any of the originals had colour."""
        path, size = self._path(shape), count * int(np.prod(shape))
        if not path.is_file() or path.stat().st_size != size + 1:
            return None
        mapped = np.memmap(path, np.uint8, "r")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has no read-only tensors
            return torch.from_numpy(mapped[:size]).view(count, *shape), bool(mapped[size])

    def fill(self, count: int, shape: Shape, runs: Iterable[Run]) -> tuple[Tensor, bool]:
        """Return what `read` does, after writing `runs` if they are not there yet."""
        if found := self.read(count, shape):
            return found
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(folder() / f"{self.origin}.lock"):  # one rank decodes, the others wait
                if not self.read(count, shape):
                    self._write(shape, runs)
                found = self.read(count, shape)
        except OSError as error:
            raise OSError(
                f"cannot write the image cache in {folder()}: {error.strerror or error}. "
                "Set GROUPDIS_CACHE to another folder."
            ) from error
        if not found:
            raise ValueError(f"there are not the {count:,} images that were announced")
        return found

    def _write(self, shape: Shape, runs: Iterable[Run]) -> None:
        for old in folder().glob(f"{self.origin}-*"):
            if not old.name.startswith(self.prefix) or old.suffix == ".partial":
                old.unlink()
        # Written, not mapped: on a full disk a mapped write kills the process.
        with replacing(self._path(shape)) as file:
            colored = False
            for images, color in runs:
                file.write(np.ascontiguousarray(images).data)
                colored |= color
            file.write(bytes([colored]))
