"""The searches for the function of a code that a target explains best.

Each gives an estimate that is not biased upward, since it either chooses its function on other
rows than it measures, or chooses none. Each gets its null by permuting the rows.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from groupdis.evaluation import features
from groupdis.evaluation.folds import Folds, centred, numbered
from groupdis.evaluation.shares import Share, Span, products

FEWEST_ROWS = 20  # of which a permutation null says anything
_PERMUTATIONS, _MOST_NEIGHBOURS = 100, 3_000
_MOST_SIMPLE = 16  # functions of a target in the searches that cost most for each
_COLLINEAR = 1e-8  # the variance below which a mix of functions of about unit size is dropped
_DIRECTION, _AXIS, _CURVE = "along one direction", "in one dimension", "as a curve or a spread"


class Target(NamedTuple):
    values: Tensor  # classes (N,), or numbers (N, K)
    circular: bool = False  # the numbers are radians


class Finding(NamedTuple):
    form: str  # where the search looks, for messages
    share: Share
    score: Tensor  # of each row, for pictures
    apart: bool = False  # whether each group may have a pattern of its own
    tries: int = 1  # among which it was the best, on the same rows
    complete: bool = False  # it misses no direction of the code, and no function of the target


class Code:
    """A code, ready for the searches. With `groups`, only what varies within them is looked at."""

    def __init__(self, values: Tensor, folds: Folds) -> None:
        self.folds = folds
        self.grouped = folds.within and bool(folds.groups.any())
        values = values[folds.order].double()
        self.values = values[:, features.beyond_rounding(self.centre(values), values)]
        self.points = features.standardised(self.centre(self.values))
        self.white = features.whitened(self.points)

    def centre(self, values: Tensor) -> Tensor:
        return centred(values, self.folds.groups) if self.grouped else values

    def unit(self, functions: Tensor) -> Tensor:
        """Return `functions` mixed so that their contrasts are uncorrelated and of variance 1."""
        contrasts = self.folds.contrasts(functions.double())
        # Any more, and they would fit everything.
        mixes = features.whitening(contrasts, _COLLINEAR)[:, : max(1, len(contrasts) // 3)]
        return ((functions - functions.mean(0)).double() @ mixes).float()

    @cached_property
    def shuffles(self) -> Tensor:
        return self.folds.shuffles(_PERMUTATIONS)

    @cached_property
    def families(self) -> dict[str, "_Family"]:
        points = self.points.float()
        curves = features.curves(self.values, self.white, self.centre if self.grouped else None)
        families = {
            _DIRECTION: self.unit(self.white)[:, None],
            _AXIS: points[..., None],
            _CURVE: curves,
            "in several dimensions together": self.unit(features.bumps(points))[:, None],
        }
        return {form: _Family(values, self.folds) for form, values in families.items()}

    @cached_property
    def linear(self) -> Tensor:
        """The contrasts of the whitened code."""
        return torch.cat(self.families[_DIRECTION].parts)[:, 0]

    @cached_property
    def deviations(self) -> Tensor:
        """The whitened code of each row."""
        return self.families[_DIRECTION].values[:, 0]

    @cached_property
    def neighbours(self) -> Tensor:
        """The nearest other row to each of the first rows, within its group; -1 if none is."""
        points, groups = (x[:_MOST_NEIGHBOURS] for x in (self.points.float(), self.folds.groups))
        # A jitter breaks ties, which would otherwise go to the row before, often a fellow.
        jitter = torch.randn(points.shape, generator=torch.Generator().manual_seed(0))
        points = points + 1e-2 * jitter
        distances = torch.addmm(points.square().sum(1), points, points.T, alpha=-2)
        if self.grouped:
            distances.masked_fill_(groups[:, None] != groups, torch.inf)
        nearest = torch.from_numpy(distances.fill_diagonal_(torch.inf).numpy().argmin(1))
        return nearest.where(distances.gather(1, nearest[:, None])[:, 0].isfinite(), -1)


class _Family:
    """Blocks of functions, with their contrasts by fold and the map that whitens each block."""

    def __init__(self, values: Tensor, folds: Folds) -> None:
        if not values.shape[2]:  # as when even functions are compared within pairs
            values = torch.zeros(len(values), 1, 1)
        self.values = values
        contrasts = folds.contrasts(values.flatten(1)).unflatten(1, values.shape[1:])
        self.parts = folds.split(contrasts)
        if values.shape[1] == 1:  # `Code.unit` has whitened it
            self.whiten = torch.eye(values.shape[2])[None]
            return
        covariances = products(contrasts, contrasts) / len(contrasts)
        variances, axes = torch.linalg.eigh(covariances)
        self.whiten = axes * (variances.clamp(min=1e-4).rsqrt() * (variances > 1e-4))[:, None]

    def best(self, spans: list[Span], pooled: bool) -> Tensor:
        """Return a column for each fold: the function that the other folds' spans explain best.

        With `pooled`, each fold is one cell, and all of them share their coefficients.
        """
        sums, owns = zip(*map(Span.moments, spans, self.parts), strict=True)
        terms = torch.stack(sums if pooled else [products(part, part) for part in sums])
        others = [stack.sum(0) - stack for stack in (terms, torch.stack(owns))]
        scores = []
        for term, own in zip(*others, strict=True):
            explained = (products(term, term) if pooled else term) - own
            sizes, mixes = torch.linalg.eigh(self.whiten.mT @ explained @ self.whiten)
            block = sizes[:, -1].argmax()
            scores.append(self.values[:, block] @ (self.whiten[block] @ mixes[block, :, -1]))
        return torch.stack(scores, dim=1)


class _Covariances(NamedTuple):
    """A family for leaks in a code's covariance, which is itself made anew without each fold."""

    code: Code
    functions: Tensor  # contrasts of the target

    def best(self, spans: list[Span], pooled: bool) -> Tensor:
        code, folds, scores = self.code, self.code.folds, []
        parts = folds.split(code.linear), folds.split(self.functions)
        changes = torch.stack(list(map(features.covariance_changes, *parts)))
        for fold, others in enumerate(changes.sum(0) - changes):
            made = features.quadratics(code.deviations, others)
            scores.append(_Family(code.unit(made)[:, None], folds).best(spans, pooled)[:, fold])
        return torch.stack(scores, dim=1)


def search(code: Code, target: Target) -> Iterator[Finding]:
    """Yield what each search finds, beginning with the worst direction.

    `target` is in the order of `code.folds`.
    """
    folds, values = code.folds, target.values
    if not folds.within:  # the target's classes are the pieces
        yield from _held_out(code, code.families, torch.ones(len(values), 1))
        yield _nearest(code, values)
        return
    numeric = values.is_floating_point()
    if not numeric:
        functions, count = features.of_classes(values)
    elif target.circular:
        functions, count = features.of_angles(values)
    else:
        functions, count = features.of_numbers(values, code.centre if code.grouped else None)
    simple = functions[:, :count]
    every = folds.contrasts(code.unit(functions))
    if not every.shape[1]:  # the target varies only between the pieces of a group
        return
    few = folds.contrasts(code.unit(simple)[:, :_MOST_SIMPLE])
    yield from _held_out(code, code.families, every)
    if few.shape[1]:
        yield from _held_out(code, {"in a covariance": _Covariances(code, few)}, every)
    if numeric and functions.shape[1] == count:
        # The target has too many columns for curves of them all, so one of those is searched for.
        yield from _held_out(code, {_CURVE: _Family(features.waves(values), folds)}, code.linear)
    complete = every.shape[1] == 1 and code.linear.shape[1] == code.white.shape[1]
    yield _direct(code, simple, apart=False)._replace(complete=complete)
    yield _nearest(code, simple if numeric else values)
    pairs = (folds.pieces[folds.compared].diff() == 0).sum()
    if code.grouped and few.shape[1] and pairs >= FEWEST_ROWS:
        yield _direct(code, simple, apart=True)
        straight = {form: code.families[form] for form in (_DIRECTION, _AXIS)}
        yield from _held_out(code, straight, few, apart=True)


def _scale(span: Span, apart: bool) -> float:
    """Undo what whitening over all rows, and not within each cell, does to the statistic."""
    rows, width = span.functions.shape
    return 1 / (1 - width / rows) / (span.unevenness() if apart else 1)


def _held_out(
    code: Code,
    families: Mapping[str, _Family | _Covariances],
    functions: Tensor,
    apart: bool = False,
) -> Iterator[Finding]:
    """Choose the worst function of each family on four folds, and measure it on the fifth."""
    folds, pooled = code.folds, code.folds.within and not apart
    fold_of, piece_of, group_of = (
        x[folds.compared] for x in (folds.folds, folds.pieces, folds.groups)
    )
    cells = fold_of if pooled else piece_of
    whole, across = Span(functions, cells), Span(functions, 0 * group_of if pooled else group_of)
    parts = [Span(*part) for part in zip(folds.split(functions), folds.split(cells), strict=True)]
    rows, scale = int(whole.paired.sum()), _scale(whole, apart)
    for form, family in families.items():
        scores = family.best(parts, pooled)
        scores = scores - scores.mean(0)
        # Signs are arbitrary, but the folds should agree on them in a picture.
        scores = scores * torch.where(scores[:, 0] @ scores < 0, -1, 1)
        score = scores.gather(1, folds.folds[:, None])[:, 0]
        shares = whole.shares(folds.contrasts(score[code.shuffles]))
        share = Share.against_null(shares, rows, scale, folded=True)
        # If all groups are seen in the same views, what a group has too much of in four folds it
        # lacks in the fifth. So a fold must also agree with the others, and not only with itself.
        agreed = scale * across.shares_of_folds(folds.contrasts(scores), fold_of)
        yield Finding(form, share._replace(value=min(share.value, agreed)), score, apart)


def _direct(code: Code, functions: Tensor, apart: bool) -> Finding:
    """The adjusted R² of one function of the target on the whole code, which needs no direction."""
    folds = code.folds
    cells = folds.groups if apart else torch.zeros_like(folds.groups)
    span = Span(code.linear, cells[folds.compared])
    best = functions[:, span.shares(folds.contrasts(functions)).argmax()]
    contrasts = folds.contrasts(best[code.shuffles])
    scale = _scale(span, apart)
    if apart:
        scale /= Span(
            contrasts[:, :1] / contrasts[:, 0].square().mean().sqrt(), span.cells
        ).unevenness()
    share = Share.against_null(span.shares(contrasts), int(span.paired.sum()), scale)
    read = Span(code.deviations, cells).predictions(centred(best[:, None], folds.groups)[:, 0])
    return Finding("in the code as a whole", share, read, apart, functions.shape[1])


def _nearest(code: Code, values: Tensor) -> Finding:
    """How much more alike the targets of nearest codes are than by luck, as in Chatterjee's ξ."""
    rows = (code.neighbours >= 0).nonzero()[:, 0]
    own, other = code.shuffles[rows], code.shuffles[code.neighbours[rows]]
    if values.is_floating_point():
        values = features.standardised(values[:, :8]).float()
        gaps = (values[own] - values[other]).square_().sum(2).mean(0)
    else:
        gaps = (values[own] != values[other]).float().mean(0)
    share = Share.against_null(-gaps / gaps[1:].mean().clamp(min=1e-12), len(rows))
    read = torch.full((len(values),), torch.nan)
    seen = values[:, 0] if values.is_floating_point() else numbered(values).float()
    read[rows] = seen[code.neighbours[rows]]
    return Finding("among nearest neighbours", share, read)
