"""The statistic: the share of a score's variance that some functions explain, and its interval."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis.evaluation.folds import numbered

_FEW_CELLS = 16  # up to which a product for each cell beats a pass for each column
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
        few = scores.shape[1] < self.functions.shape[1]
        if few and len(self.sizes) > _FEW_CELLS:
            parts = self._sums(self.functions, scores)
            pairs = torch.stack([part.square_().sum() for part in parts])
        else:
            parts = self._sums(scores, self.functions)
            pairs = sum((part.square_().sum(0) for part in parts), torch.zeros(()))
        return (pairs - self._own @ squares) / (self.paired.float() @ squares).clamp(min=1e-12)

    def moments(self, family: Tensor) -> Tensor:
        """Return for each block the matrix M for which the mix w has the explained variance w'Mw."""

        def products(left: Tensor, right: Tensor) -> Tensor:
            left, right = (x.unflatten(1, family.shape[1:]) for x in (left, right))
            if family.shape[2] == 1:
                return (left * right).sum(0)[..., None]
            return left.permute(1, 2, 0) @ right.transpose(0, 1)

        flat = family.flatten(1)
        parts = torch.cat(list(self._sums(flat, self.functions)))
        return products(parts, parts) - products(flat * self._own[:, None], flat)

    def predictions(self, score: Tensor) -> Tensor:
        """Return what the other rows of its cell let one expect of each row's score."""
        terms = self.functions * score[:, None]
        sums = terms.new_zeros(len(self.sizes), terms.shape[1]).index_add_(0, self.cells, terms)
        return ((sums[self.cells] - terms) * self.functions).sum(1) * self._weights[self.cells]

    def unevenness(self) -> float:
        """Return how many times the pooled variance the functions have where they vary in a cell."""
        rows, cells = self.functions[self._order], self.cells[self._order]
        lags = [(rows[k:] * rows[:-k]).sum(1)[cells[k:] == cells[:-k]] for k in range(1, 9)]
        return max(1.0, torch.cat(lags).square().mean().nan_to_num().item() / rows.shape[1])

    def _sums(self, values: Tensor, factors: Tensor) -> Iterator[Tensor]:
        """Yield the weighted sums, over each cell, of `values` times each column of `factors`."""
        factors = factors * self._weights.sqrt()[self.cells, None]
        if len(self.sizes) <= _FEW_CELLS:
            for rows in self._order.split(self.sizes.tolist()):
                yield factors[rows].T @ values[rows]
            return
        starts, values = self.sizes.cumsum(0) - self.sizes, values.contiguous()
        for column in factors[self._order].T.contiguous():
            yield F.embedding_bag(
                self._order, values, starts, mode="sum", per_sample_weights=column
            )


class Share(NamedTuple):
    """An estimated share of variance."""

    value: float
    noise: float  # its standard deviation under independence, from the permutations
    rows: float  # independent ones

    @classmethod
    def against_null(cls, values: Tensor, rows: int, scale: float = 1.0) -> "Share":
        """`values` are the statistic of the rows as they are, and then of their permutations."""
        noise, luck = torch.std_mean(values[1:])
        return cls(scale * (values[0] - luck).item(), scale * noise.item(), rows)

    def deviation(self, truth: Any) -> Any:
        """The estimate's standard deviation if the share is `truth`: the null's, and that of R²."""
        return (1 - truth) * (self.noise**2 + 4 * truth / self.rows) ** 0.5

    def bound(self, probability: float) -> float:
        """Return the share that the true one lies below with this probability."""
        z = NormalDist().inv_cdf(probability)
        below = _CANDIDATES - z * self.deviation(_CANDIDATES) <= min(self.value, 1)
        return _CANDIDATES[max(0, int(below.cummin(0).values.sum()) - 1)].item()
