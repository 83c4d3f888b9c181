"""Prepared images on disk, decoded once and then mapped into memory."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Iterable
from math import prod
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from groupdis._files import PARTIAL, as_path, replacing
from groupdis._room import require_room
from groupdis.data.preparation import Preparation
from groupdis.data.readers import Run
from groupdis.data.survey import Survey

_VERSION = b"3"  # of how images are decoded and surveyed


def folder() -> Path:
    default = as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "groupdis"
    return as_path(os.environ.get("GROUPDIS_CACHE") or default)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class Cache:
    """What was prepared from `origin`, which is made of `files`. Any change to them voids it.

    An entry is the images' bytes, and then their survey.
    """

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
        self.folder = folder() / _digest(os.fsencode(origin.resolve()))
        self.state = state.hexdigest()[:16]

    def _path(self, preparation: Preparation) -> Path:
        return self.folder / f"{self.state}-{_digest(repr(preparation).encode())}.pixels"

    def _read(self, count: int, preparation: Preparation) -> tuple[Tensor, Survey] | None:
        size = count * prod(preparation.shape)
        try:
            mapped = np.memmap(self._path(preparation), np.uint8, "r")
            survey = Survey.loads(mapped[size:].tobytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):  # it is missing, or cut short
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has no read-only tensors
            return torch.from_numpy(mapped[:size]).view(count, *preparation.shape), survey

    def fill(
        self, count: int, preparation: Preparation, runs: Iterable[Run]
    ) -> tuple[Tensor, Survey]:
        """Return the images and their survey, after writing `runs` if they are not there yet."""
        if found := self._read(count, preparation):
            return found
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with FileLock(self.folder / "lock"):  # one rank decodes, the others wait
                if not self._read(count, preparation):
                    self._write(count, preparation, runs)
                found = self._read(count, preparation)
        except OSError as error:
            raise OSError(
                f"cannot write the image cache in {folder()}: {error.strerror or error}. "
                "Set GROUPDIS_CACHE to another folder."
            ) from error
        if not found:
            raise ValueError(f"there are not the {count:,} images that were announced")
        return found

    def _write(self, count: int, preparation: Preparation, runs: Iterable[Run]) -> None:
        for old in [*self.folder.glob("*.pixels"), *self.folder.glob(f"*{PARTIAL}")]:
            if not old.name.startswith(self.state):
                old.unlink()
        require_room(
            count * prod(preparation.shape),
            shutil.disk_usage(self.folder).free,
            f"{count:,} images as {preparation.describe_shape()}",
            "Lower --image-size, or set GROUPDIS_CACHE to a folder on a larger disk.",
            f"disk in {folder()}",
        )
        # Written, not mapped: on a full disk a mapped write kills the process.
        with replacing(self._path(preparation), overwrite=True) as file:
            whole = Survey()
            for images, survey in runs:
                file.write(np.ascontiguousarray(images).data)
                whole.merge(survey)
            file.write(whole.dumps())
