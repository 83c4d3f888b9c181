"""The layout of a test of dependence: which rows are held out together, and which shuffled."""

import torch
from torch import Tensor

from groupdis.data.imageset import ranks_in_group

FOLDS = 5
_SMALLEST_PIECE = 8  # each piece of a group costs a degree of freedom


def numbered(labels: Tensor) -> Tensor:
    return labels.unique(return_inverse=True)[1]


def centred(values: Tensor, groups: Tensor) -> Tensor:
    """Take from each row the mean of its group. Groups are numbered from 0."""
    sizes = groups.bincount()
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values)
    return values - (sums / sizes[:, None])[groups]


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
        self._starts = (sizes.cumsum(0) - sizes)[self.pieces]
        self._before = torch.arange(len(groups)) - self._starts
        # The rows that have a contrast.
        self.compared = (self._before > 0) | (not within)

    def contrasts(self, values: Tensor) -> Tensor:
        """Return uncorrelated rows of mean 0, which deviations from a small piece's mean are not.

        Within pieces they are Helmert's: each row against the mean of those before it.
        """
        if not self.within:
            return values - values.mean(0)
        values = centred(values, self.pieces)  # so the running sum starts anew with each piece
        before = self._before[self.compared, None].to(values.dtype)
        sums = values.cumsum(0)[self.compared].div_(-(before * (before + 1)).sqrt())
        return sums.addcmul_(values[self.compared], (1 + 1 / before).sqrt())

    def split(self, contrasts: Tensor) -> tuple[Tensor, ...]:
        """Return the rows of each fold."""
        return contrasts.split(self.folds[self.compared].bincount().tolist())

    def shuffles(self, count: int) -> Tensor:
        """Return (rows, 1 + count) orders: the rows' own, and some that independence allows."""
        generator = torch.Generator().manual_seed(0)
        keys = torch.rand(count, len(self.order), dtype=torch.float64, generator=generator)
        shuffled = (keys + (self.pieces if self.within else self.folds)).numpy().argsort(1)
        return torch.cat([torch.arange(len(self.order))[None], torch.from_numpy(shuffled)]).T
