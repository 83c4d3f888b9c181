"""Second moments of many rows and their eigenvectors, where a search spends most of its time."""

import scipy.linalg
import torch
from torch import Tensor

_CACHED_ROWS = 512


def mean_squares(values: Tensor) -> Tensor:
    """Of each column, with no copy of all the values."""
    squares = (run.square().sum(0) for run in values.split(_CACHED_ROWS))
    return sum(squares, values.new_zeros(())) / len(values)


def gram(rows: Tensor) -> Tensor:
    """Return rows.T @ rows. NumPy computes only half of it."""
    array = rows.numpy()
    return torch.from_numpy(array.T @ array)


def products(family: Tensor) -> Tensor:
    """Return the `gram` (blocks, K, K) of each block of a family (rows, blocks, K)."""
    if family.shape[1] == 1:
        return gram(family[:, 0])[None]
    if family.shape[2] == 1:
        return family.square().sum(0)[..., None]
    runs = (run.transpose(0, 1) for run in family.split(_CACHED_ROWS))
    return sum((run.mT @ run for run in runs), torch.zeros(()))


def top_axes(symmetric: Tensor, most: int = 1) -> Tensor:
    """Return the eigenvectors of the largest eigenvalues, as columns, and compute no others."""
    wanted = max(0, len(symmetric) - most), len(symmetric) - 1
    return torch.from_numpy(scipy.linalg.eigh(symmetric.numpy(), subset_by_index=wanted)[1])


def whitening(rows: Tensor, least: float) -> Tensor:
    """Return the map to uncorrelated unit columns, widest first, of rows whose mean is 0.

    Directions with a variance under `least` are left out.
    """
    variances, axes = torch.linalg.eigh(gram(rows.double()) / len(rows))
    return (axes / variances.abs().sqrt())[:, variances > least].flip(1).to(rows.dtype)
