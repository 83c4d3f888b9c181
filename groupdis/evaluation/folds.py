"""The layout of a test of dependence: which rows are held out together, and which shuffled."""

import torch
from torch import Tensor

from groupdis.data.imageset import ranks_in_group

FOLDS = 5
_SMALLEST_PIECE = 8  # each piece of a group costs a degree of freedom


def numbered(labels: Tensor) -> Tensor:
    return labels.unique(return_inverse=True)[1]


def sums(values: Tensor, groups: Tensor) -> Tensor:
    """Return the sum of the rows of each group. Groups are numbered from 0."""
    return values.new_zeros(int(groups.max()) + 1, values.shape[1]).index_add_(0, groups, values)


def centred(values: Tensor, groups: Tensor) -> Tensor:
    """Take from each row the mean of its group."""
    return values - (sums(values, groups) / groups.bincount()[:, None]).index_select(0, groups)


class Folds:
    """Deals groups into folds: small ones whole, and large ones in pieces.

    The methods take values whose rows are in `order`, which is by fold and then by piece. With
    `within`, rows are compared only within their piece, so that nothing in which groups differ can
    count as dependence. Every group needs two rows.
    """

    def __init__(self, groups: Tensor, within: bool) -> None:
        groups, self.within = numbered(groups), within
        ranks, sizes = ranks_in_group(groups)
        pieces = numbered(groups * FOLDS + ranks % (sizes // _SMALLEST_PIECE).clamp(1, FOLDS))
        self.order = ((pieces % FOLDS * len(groups) + pieces) * len(groups) + ranks).argsort()
        self.groups, self.folds = groups[self.order], pieces[self.order] % FOLDS
        _, self.pieces, sizes = pieces[self.order].unique_consecutive(
            return_inverse=True, return_counts=True
        )
        self._firsts = (sizes.cumsum(0) - sizes)[self.pieces]
        # The rows that have a contrast.
        self.compared = (torch.arange(len(groups)) > self._firsts) | (not within)

    def contrasts(self, values: Tensor) -> Tensor:
        """Return uncorrelated rows of mean 0, which deviations from a small piece's mean are not.

        Within a piece, they come from the Householder reflection that puts its mean in one row.
        """
        if not self.within:
            return values - values.mean(0)
        rows = self.compared.nonzero()[:, 0]
        pieces, sizes = self.pieces[rows], self.pieces.bincount().to(values.dtype)
        steps = values.index_select(0, rows).sub_(values.index_select(0, self._firsts[rows]))
        shifts = sums(steps, pieces).div_((sizes + sizes.sqrt())[:, None])
        return steps.sub_(shifts.index_select(0, pieces))

    def split(self, contrasts: Tensor) -> tuple[Tensor, ...]:
        """Return the rows of each fold."""
        return contrasts.split(self.folds[self.compared].bincount().tolist())

    def shuffles(self, count: int) -> Tensor:
        """Return (rows, 1 + count) orders: the rows' own, and some that independence allows."""
        generator = torch.Generator().manual_seed(0)
        keys = torch.rand(count, len(self.order), dtype=torch.float64, generator=generator)
        shuffled = (keys + (self.pieces if self.within else self.folds)).numpy().argsort(1)
        return torch.cat([torch.arange(len(self.order))[None], torch.from_numpy(shuffled)]).T
