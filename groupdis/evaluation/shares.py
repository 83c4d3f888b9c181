"""The statistic: the share of a score's variance that some functions explain, and its interval."""

from collections.abc import Iterator
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis.evaluation.folds import numbered, sums
from groupdis.evaluation.moments import products

_CANDIDATES = torch.linspace(0, 1, 4001, dtype=torch.float64) ** 2  # finest near 0


class Span:
    """Uncorrelated unit `functions` (rows, P), with coefficients of their own in each of `cells`.

    For a score s, the explained variance is the U-statistic of HSIC with linear kernels,

        sum over cells of  1 / (size - 1)  sum over i != j of  s_i s_j <f_i, f_j>.

    No row is paired with itself, so its mean is 0 under independence however many functions there
    are. With one constant function and groups as cells, the share is the intraclass correlation.
    """

    def __init__(self, functions: Tensor, cells: Tensor) -> None:
        self.functions, self.cells = functions, numbered(cells)
        self.sizes = self.cells.bincount()
        self.paired = (self.sizes > 1)[self.cells]
        self._weights = (self.sizes > 1) / (self.sizes - 1).clamp(min=1)
        self._own = self._weights[self.cells] * functions.square().sum(1)
        self._order = self.cells.argsort(stable=True)

    def shares(self, scores: Tensor) -> Tensor:
        """Return the explained share of the variance of each column."""
        squares = scores.square()
        explained = self._squared_sums(scores, self._weights) - self._own @ squares
        return explained / (self.paired.float() @ squares).clamp(min=1e-12)

    def shares_within(self, scores: Tensor, expected: float) -> Tensor:
        """Return `shares` with less noise, for contrasts that are shuffled within their cells.

        From each cell's squared sum, it takes the mean over the cell's rotations, and not the terms
        with i = j, which are most of the evidence in a small cell. Cells are weighted by their
        precision at the `expected` share.
        """
        width, sizes = self.functions.shape[1], self.sizes.float()
        weights = (sizes > 1) / (width + 2 * expected * sizes)
        lengths = sums(scores.square(), self.cells)
        spreads = sums(self.functions.square(), self.cells).sum(1) / sizes
        explained = self._squared_sums(scores, weights) - (weights * spreads) @ lengths
        most = (weights * (1 - 1 / sizes)) @ lengths.square()
        return explained * scores.square().mean(0) / most.clamp(min=1e-12)

    def moments(self, family: Tensor) -> tuple[Tensor, Tensor]:
        """Return S and D, for which a block's mix w has the explained variance w'(S'S - D)w."""
        totals = self._sums(family.flatten(1)).unflatten(1, family.shape[1:])
        return totals, products(family * self._own.sqrt()[:, None, None])

    def predictions(self, score: Tensor) -> Tensor:
        """Return what the other rows of its cell let one expect of each row's score."""
        terms = self.functions * score[:, None]
        others = sums(terms, self.cells)[self.cells] - terms
        return (others * self.functions).sum(1) * self._weights[self.cells]

    def shares_of_folds(self, scores: Tensor, folds: Tensor) -> float:
        """Return the explained share if each row counts with the column of its fold alone."""
        own = (F.one_hot(folds, scores.shape[1]) * self.paired[:, None]) * scores
        both = self._sums(torch.cat([own, scores], dim=1))
        explained = torch.mul(*both.chunk(2, dim=1)).sum() - (self._own @ own.square()).sum()
        return (explained / own.square().sum().clamp(min=1e-12)).item()

    def unevenness(self) -> float:
        """Return the functions' variance where they vary in a cell, over their pooled one."""
        rows, cells = self.functions[self._order], self.cells[self._order]
        lags = [(rows[k:] * rows[:-k]).sum(1)[cells[k:] == cells[:-k]] for k in range(1, 9)]
        return max(1.0, torch.cat(lags).square().mean().nan_to_num().item() / rows.shape[1])

    def _squared_sums(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Return for each column s the sum over cells of  weight * |sum of s_i f_i|²."""
        total = scores.new_zeros(scores.shape[1])
        for functions, own in self._batches(scores, weights):
            if functions.shape[1] < functions.shape[2]:  # a cell has fewer rows than functions
                total += ((functions @ functions.mT) @ own).mul_(own).sum((0, 1))
            else:
                total += (functions.mT @ own).square_().sum((0, 1))
        return total

    def _sums(self, values: Tensor) -> Tensor:
        """Return a row for each cell and function: the weighted sum of `values` times it."""
        parts = [(f.mT @ own).flatten(0, 1) for f, own in self._batches(values, self._weights)]
        return torch.cat(parts) if parts[1:] else parts[0]

    def _batches(self, values: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the weighted functions and the values, (cells, size, columns), size by size."""
        functions = self.functions * weights.sqrt()[self.cells, None]
        for shape, rows in self._by_size:
            yield functions[rows].unflatten(0, shape), values[rows].unflatten(0, shape)

    @cached_property
    def _by_size(self) -> list[tuple[torch.Size, Tensor | slice]]:
        """The rows of all cells of each size. A slice, where one will do, spares a copy."""
        starts, found = self.sizes.cumsum(0) - self.sizes, []
        for size in self.sizes.unique().tolist():
            rows = self._order[starts[self.sizes == size, None] + torch.arange(size)]
            flat = rows.flatten()
            together = (flat.diff() == 1).all()
            found.append((rows.shape, slice(int(flat[0]), int(flat[-1]) + 1) if together else flat))
        return found


class Share(NamedTuple):
    """An estimated share of variance."""

    value: float
    noise: float  # its standard deviation under independence, from the permutations
    rows: float  # independent ones
    luck: float = 0.0  # the noise by which a claim that the share is above 0 is judged

    @classmethod
    def against_null(
        cls, values: Tensor, rows: float, scale: float = 1.0, folded: bool = False
    ) -> "Share":
        """`values` are the statistic of the rows as they are, and then of their permutations.

        With `folded`, each fold helped to choose the others' function. A chance agreement of two
        folds then counts twice, which permuting the scores does not show.
        """
        values = scale * (values - values[1:].mean())
        noise = values[1:].std().item()
        # A null with a long tail, as of a rare class, reaches further than its deviation says.
        tail = values[1:].max().item() / NormalDist().inv_cdf(1 - 0.5 / len(values))
        return cls(values[0].item(), noise, rows, max(noise, tail) * (2**0.5 if folded else 1))

    def estimate(self, truth: Tensor | float, z: float) -> Tensor:
        """Return the estimate that lies `z` standard deviations from a true share of `truth`.

        Its variance is the null's and that of an R², (1 - truth)² (noise² + 4 truth / rows). The
        step is taken on the scale of that root, on which the estimate is nearly normal.
        """
        truth = torch.as_tensor(truth, dtype=torch.float64)
        root = (self.noise**2 + 4 * truth / self.rows).sqrt()
        moved = (root + 2 * z * (1 - truth) / self.rows).clamp(min=0)
        return truth + (moved**2 - root**2) * self.rows / 4

    def evidence(self, truth: float) -> float:
        """Return the log of how much likelier the estimate is for a share of `truth` than of 0."""
        none, seen, leak = (
            (self.noise**2 + 4 * max(share, 0) / self.rows) ** 0.5 * self.rows / 2
            for share in (0, self.value, truth)
        )
        return ((seen - none) ** 2 - (seen - leak) ** 2) / 2

    def bound(self, probability: float) -> float:
        """Return the share that the true one lies below with this probability."""
        z = NormalDist().inv_cdf(probability)
        judged = self if z > 0 else self._replace(noise=self.luck)
        below = judged.estimate(_CANDIDATES, -z) <= min(max(self.value, 0), 1)
        return _CANDIDATES[max(0, int(below.cummin(0).values.sum()) - 1)].item()
