"""MNIST: the sample that ships with the package, or all of it from a torchvision root."""

import gzip
import zlib
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from groupdis._files import as_path


class Digits(NamedTuple):
    images: Tensor  # uint8 (N, 1, 28, 28)
    labels: Tensor  # int64 (N,)

    def one_of_each(self) -> Tensor:
        """Return the row of the first image of each digit."""
        return torch.stack([(self.labels == d).nonzero()[0, 0] for d in self.labels.unique()])


def load_mnist(root: Path | str | None = None, download: bool = False) -> tuple[Digits, Digits]:
    """Return the training and test digits: with no `root`, 10,000 and 2,000 of them.

    `root` holds MNIST/raw, with the four files gzipped or not. Only `download` writes there.
    """
    if root is None:
        with (files("groupdis.data") / "mnist_sample.npz").open("rb") as file:
            arrays = dict(np.load(file))
    else:
        folder = as_path(root) / "MNIST/raw"
        names = {
            f"{split}_{kind}": f"{prefix}-{kind}-idx{dims}-ubyte"
            for split, prefix in [("train", "train"), ("test", "t10k")]
            for kind, dims in [("images", 3), ("labels", 1)]
        }
        if download and not all(_find(folder / name) for name in names.values()):
            _download("MNIST", as_path(root))
        arrays = {key: _read_idx(folder / name) for key, name in names.items()}
    train, test = (
        Digits(
            torch.tensor(arrays[f"{split}_images"]).unsqueeze(1),
            torch.tensor(arrays[f"{split}_labels"]).long(),
        )
        for split in ("train", "test")
    )
    for images, labels in (train, test):
        if len(images) != len(labels):
            raise ValueError(f"{root} has {len(labels)} labels for {len(images)} images")
    return train, test


def load_writers(root: Path | str | None, download: bool = False) -> tuple[Tensor, Tensor]:
    """Return who wrote each of MNIST's training and test digits, from `root`/QMNIST/raw."""
    if root is None:
        raise ValueError("the shipped sample has no writers: give --data DIR, or --download")
    paths = {s: as_path(root) / f"QMNIST/raw/qmnist-{s}-labels-idx2-int" for s in ("train", "test")}
    for split, path in paths.items():
        if download and not _find(path):
            _download("QMNIST", as_path(root), split)
    train, test = (torch.tensor(_read_idx(path)[:, 2].astype(np.int64)) for path in paths.values())
    return train, test[:10_000]


def _download(name: str, root: Path, *split: str) -> None:
    from torchvision import datasets

    try:
        getattr(datasets, name)(root, *split, download=True)
    except (RuntimeError, OSError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2]  # torchvision lists each mirror's
        raise OSError(
            f"{name} could not be downloaded ({cause}). Check the network, or put its files "
            f"into {root / name / 'raw'} and give --data {root}."
        ) from error


def _find(path: Path) -> Path | None:
    return next((p for p in (path, path.with_suffix(".gz")) if p.is_file()), None)


def _read_idx(path: Path) -> np.ndarray:
    """torchvision's reader needs the files unpacked, which a read-only folder does not allow."""
    found = _find(path)
    if found is None:
        raise FileNotFoundError(f"neither {path} nor its .gz exists; --download fetches it")
    try:
        raw = gzip.decompress(found.read_bytes()) if found != path else found.read_bytes()
        dims = int(path.name.partition("idx")[2][0])
        code, dtype = (12, ">i4") if path.name.endswith("int") else (8, "u1")
        if raw[:4] != bytes([0, 0, code, dims]):
            raise ValueError(f"it starts with {raw[:16]!r}")
        shape = np.frombuffer(raw, ">u4", dims, offset=4).tolist()
        return np.frombuffer(raw, dtype, offset=4 + 4 * dims).reshape(shape)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise ValueError(
            f"{found} is damaged or not an MNIST file ({error}). Delete it and use --download."
        ) from error
