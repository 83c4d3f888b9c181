"""The searches for the function of a code that a target explains best.

Each gives an estimate that is not biased upward, since it either chooses its function on other
rows than it measures, or chooses none. Each gets its null by permuting the rows.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from groupdis.evaluation import features
from groupdis.evaluation.folds import Folds, centred, numbered
from groupdis.evaluation.moments import mean_squares, products, top_axes, whitening
from groupdis.evaluation.shares import Share, Span

FEWEST_ROWS = 20  # of which a permutation null says anything
_PERMUTATIONS, _MOST_NEIGHBOURS, _NEIGHBOURS_AT_ONCE = 100, 3_000, 256
_MOST_SIMPLE = 16  # functions of a target in the searches that cost most for each
_MOST_RAW = 16  # dimensions whose curves are tried with their group's mean left in
_COLLINEAR = 1e-8  # the variance below which a mix of functions of about unit size is dropped
_TYPICAL_LEAK = 0.3  # for which groups are weighted; any other is measured too, with more noise
_DIRECTION, _AXIS, _CURVE = "along one direction", "in one dimension", "as a curve or a spread"
_WHOLE = "in the code as a whole"


class Target(NamedTuple):
    values: Tensor  # classes (N,), or numbers (N, K)
    circular: bool = False  # the numbers are radians


class Finding(NamedTuple):
    form: str  # where the search looks, for messages
    share: Share
    score: Tensor  # of each row, for pictures
    apart: bool = False  # whether each group may have a pattern of its own
    tries: int = 1  # among which it was the best, on the same rows
    rough: bool = False  # it shows so little of a weak leak that only significance tells
    complete: bool = False  # it misses no direction of the code, and no function of the target
    confounded: bool = False  # a difference between groups could explain it too


class Code:
    """A code, ready for the searches. With `groups`, only what varies within them is looked at."""

    def __init__(self, values: Tensor, folds: Folds) -> None:
        self.folds = folds
        self.grouped = folds.within and bool(folds.groups.any())
        values = values[folds.order].double()
        deviations = self.centre(values)
        moving = features.beyond_rounding(deviations, values)
        self.values = features.columns(values, moving)
        self._within = mean_squares(deviations)[moving]
        self.points = features.standardised(features.columns(deviations, moving))
        self.white = features.whitened(self.points)

    def centre(self, values: Tensor) -> Tensor:
        return centred(values, self.folds.groups) if self.grouped else values

    def unit(self, functions: Tensor) -> Tensor:
        """Return `functions` mixed so that their contrasts are uncorrelated and of variance 1."""
        functions = (functions - functions.mean(0)).float()
        contrasts = self.folds.contrasts(functions)
        most = max(1, len(contrasts) // 3)  # any more, and they would fit everything
        return functions @ whitening(contrasts, _COLLINEAR)[:, :most]

    @cached_property
    def shuffles(self) -> Tensor:
        return self.folds.shuffles(_PERMUTATIONS)

    @cached_property
    def axes(self) -> Tensor:
        special = features.standardised(features.special_axes(self.white))
        return torch.cat([self.points.float(), special.float()], dim=1)

    @cached_property
    def straight(self) -> dict[str, "_Family"]:
        """The families of linear functions."""
        as_it_is = not self.folds.within and 3 * self.white.shape[1] <= len(self.white)
        white = self.white if as_it_is else self.unit(self.white)
        families = {_DIRECTION: white[:, None], _AXIS: self.points[..., None]}
        return {form: _Family(values.float(), self.folds) for form, values in families.items()}

    @cached_property
    def families(self) -> dict[str, "_Family"]:
        axes = self.axes
        if self.grouped:  # where groups differ least, a value says more than its deviation does
            within = self._within / mean_squares(self.values - self.values.mean(0))
            raw = self.values[:, within.argsort(descending=True)[:_MOST_RAW]]
            axes = torch.cat([axes, features.standardised(raw).float()], dim=1)
        bumps = self.unit(features.bumps(self.points.float()))[:, None]
        bent = {_CURVE: features.curves(axes), "in several dimensions together": bumps}
        return self.straight | {form: _Family(values, self.folds) for form, values in bent.items()}

    @cached_property
    def linear(self) -> Tensor:
        """The contrasts of the whitened code."""
        return torch.cat(self.straight[_DIRECTION].parts)[:, 0]

    @cached_property
    def deviations(self) -> Tensor:
        """The whitened code of each row."""
        return self.straight[_DIRECTION].values[:, 0]

    @cached_property
    def neighbours(self) -> Tensor:
        """The nearest other row to each of the first rows, within its group; -1 if none is."""
        points, groups = (x[:_MOST_NEIGHBOURS] for x in (self.points.float(), self.folds.groups))
        # A jitter breaks ties, which would otherwise go to the row before, often a fellow.
        jitter = torch.randn(points.shape, generator=torch.Generator().manual_seed(0))
        points = points + 1e-2 * jitter
        lengths, nearest = points.square().sum(1), torch.empty_like(groups)
        groups = groups * self.grouped
        for rows in groups.argsort(stable=True).split(_NEIGHBOURS_AT_ONCE):
            others = ((groups >= groups[rows[0]]) & (groups <= groups[rows[-1]])).nonzero()[:, 0]
            distances = torch.addmm(lengths[others], points[rows], points[others].T, alpha=-2)
            distances[torch.arange(len(rows)), torch.searchsorted(others, rows)] = torch.inf
            if self.grouped:
                distances.masked_fill_(groups[rows, None] != groups[others], torch.inf)
            places = torch.from_numpy(distances.numpy().argmin(1))  # several times torch's speed
            found = distances.gather(1, places[:, None])[:, 0].isfinite()
            nearest[rows] = others[places].where(found, -1)
        return nearest


class _Family:
    """Blocks of functions, with their contrasts by fold and the map that whitens each block."""

    def __init__(self, values: Tensor, folds: Folds) -> None:
        if not values.shape[2]:  # as when even functions are compared within pairs
            values = torch.zeros(len(values), 1, 1)
        self.values = values
        contrasts = folds.contrasts(values.flatten(1)).unflatten(1, values.shape[1:])
        self.parts = folds.split(contrasts)
        self.whiten: Tensor | None = None
        if values.shape[1] == 1:  # `Code.unit` has whitened it
            return
        covariances = products(contrasts) / len(contrasts)
        variances, axes = torch.linalg.eigh(covariances)
        self.whiten = axes * (variances.clamp(min=1e-4).rsqrt() * (variances > 1e-4))[:, None]

    def best(self, spans: list[Span], pooled: bool) -> Tensor:
        """Return a column for each fold: the function that the other folds' spans explain best.

        With `pooled`, each fold is one cell, and all of them share their coefficients.
        """
        sums, owns = zip(*map(Span.moments, spans, self.parts), strict=True)
        terms = torch.stack(sums if pooled else [products(part) for part in sums])
        others = [stack.sum(0) - stack for stack in (terms, torch.stack(owns))]
        scores = []
        for term, own in zip(*others, strict=True):
            explained = (products(term) if pooled else term) - own
            if self.whiten is None:
                scores.append(self.values[:, 0] @ top_axes(explained[0])[:, 0])
                continue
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


class _Functions(NamedTuple):
    """Of a target."""

    every: Tensor
    simple: Tensor  # the first of them
    mixed: Tensor  # contrasts of unit mixes of those, widest first

    @property
    def few(self) -> Tensor:
        return self.mixed[:, :_MOST_SIMPLE]


def _functions(code: Code, target: Target) -> _Functions:
    values = target.values
    if not values.is_floating_point():
        functions, count = features.of_classes(values)
    elif target.circular:
        functions, count = features.of_angles(values)
    else:
        functions, count = features.of_numbers(values, code.centre if code.grouped else None)
    simple = functions[:, :count]
    return _Functions(functions, simple, code.folds.contrasts(code.unit(simple)))


def search(code: Code, target: Target, apart: bool = True) -> Iterator[Finding]:
    """Yield what each search finds, beginning with the worst direction.

    `target` is in the order of `code.folds`. With `apart`, those of `search_apart` come last.
    """
    folds, values = code.folds, target.values
    if not folds.within:  # the target's classes are the pieces
        yield from _held_out(code, code.families, torch.ones(len(values), 1))
        yield _nearest(code, values)
        return
    numeric, made = values.is_floating_point(), _functions(code, target)
    (functions, simple, every), few = made, made.few
    if functions.shape != simple.shape:
        every = folds.contrasts(code.unit(functions))
    if not every.shape[1]:  # the target varies only between the pieces of a group
        return
    yield from _held_out(code, code.families, every)
    # A row's deviation from the mean of its group of m holds its fellows' spreads too. That leaves
    # (m - 2) / m of a leak in a spread to be seen within the group.
    kept = (1 - 2 / folds.groups.bincount()[folds.groups[folds.compared]]).mean().item()
    if kept and code.grouped:
        yield _spread(code, every, gain=1 / kept)
    if kept and few.shape[1]:
        covariances = {"in a covariance": _Covariances(code, few)}
        yield from _held_out(code, covariances, every, gain=1 / kept)
    if numeric and values.shape[1] > 1 and features.wave_count(values) < features.WAVES:
        # The target has too many columns for curves of them all, so one of those is searched for.
        yield from _held_out(code, {_CURVE: _Family(features.waves(values), folds)}, code.linear)
    complete = every.shape[1] == 1 and code.linear.shape[1] == code.white.shape[1]
    yield _direct(code, simple, apart=False)._replace(complete=complete)
    yield _nearest(code, simple if numeric else values)
    if apart:
        yield from search_apart(code, target, made)


def search_apart(code: Code, target: Target, made: _Functions | None = None) -> Iterator[Finding]:
    """Yield what the searches find that allow each group a pattern of its own."""
    if not code.grouped:
        return
    made = made or _functions(code, target)
    folds, (functions, simple, _), few = code.folds, made, made.few
    if not few.shape[1]:
        return
    if (folds.pieces[folds.compared].diff() == 0).sum() >= FEWEST_ROWS:
        yield _direct(code, simple, apart=True)
        yield from _held_out(code, code.straight, few, apart=True)
    yield from _across_pairs(code, target, functions, simple)


def _scale(span: Span, apart: bool) -> float:
    """Undo what whitening over all rows, and not within each cell, does to the statistic."""
    rows, width = span.functions.shape
    return 1 / (1 - width / rows) / (span.unevenness() if apart else 1)


def _held_out(
    code: Code,
    families: Mapping[str, _Family | _Covariances],
    functions: Tensor,
    apart: bool = False,
    gain: float = 1.0,
) -> Iterator[Finding]:
    """Choose the worst function of each family on four folds, and measure it on the fifth.

    The families show one part in `gain` of a leak.
    """
    folds, pooled = code.folds, code.folds.within and not apart
    fold_of, piece_of, group_of = (
        x[folds.compared] for x in (folds.folds, folds.pieces, folds.groups)
    )
    cells = fold_of if pooled else piece_of
    whole, across = Span(functions, cells), Span(functions, 0 * group_of if pooled else group_of)
    parts = [Span(*part) for part in zip(folds.split(functions), folds.split(cells), strict=True)]
    rows, scale = int(whole.paired.sum()) / gain, gain * _scale(whole, apart)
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
        yield Finding(
            form, share._replace(value=min(share.value, agreed)), score, apart, rough=apart
        )


def _direct(code: Code, functions: Tensor, apart: bool) -> Finding:
    """The adjusted R² of one function of the target on the whole code, which needs no direction."""
    folds = code.folds
    cells = folds.groups if apart else torch.zeros_like(folds.groups)
    span = Span(code.linear, cells[folds.compared])
    shares = partial(span.shares_within, expected=_TYPICAL_LEAK) if apart else span.shares
    best = functions[:, shares(folds.contrasts(functions)).argmax()]
    found = shares(folds.contrasts(best[code.shuffles]))
    share = Share.against_null(found, int(span.paired.sum()), _scale(span, apart))
    read = Span(code.deviations, cells).predictions(centred(best[:, None], folds.groups)[:, 0])
    return Finding(_WHOLE, share, read, apart, functions.shape[1])


def _spread(code: Code, functions: Tensor, gain: float) -> Finding:
    """The adjusted R² of the code's distance from its centre, along the axis where it is highest.

    The contrasts `functions` show one part in `gain` of such a leak.
    """
    span = Span(functions, torch.zeros(len(functions), dtype=torch.long))
    spreads = features.spreads(code.axes)
    best = spreads[:, span.shares(code.folds.contrasts(spreads)).argmax()]
    found = span.shares(code.folds.contrasts(best[code.shuffles]))
    share = Share.against_null(found, len(functions) / gain, gain * _scale(span, apart=False))
    return Finding("in a spread", share, best, tries=spreads.shape[1])


def _across_pairs(
    code: Code, target: Target, functions: Tensor, simple: Tensor
) -> Iterator[Finding]:
    """Compare how far apart the two codes are in different groups of two, if there are many.

    A leak in a spread, or in a direction of each group's own, changes only that distance, which no
    shuffle within a pair does. It proves a leak only if the target is alike in all groups.
    """
    folds, values = code.folds, target.values
    seconds = ((folds.groups.bincount() == 2)[folds.groups] & folds.compared).nonzero()[:, 0]
    if len(seconds) < max(FEWEST_ROWS, int(folds.compared.sum()) / 3):
        return
    pairs = Code(code.points[seconds], Folds(torch.zeros_like(seconds), within=True))
    if not pairs.white.shape[1]:
        return
    seconds, plain = seconds[pairs.folds.order], simple[..., None]
    if values.is_floating_point() and not target.circular:  # its simple functions are of deviations
        plain = features.waves(values, 2)
        functions = torch.cat([functions, plain[..., 0]], dim=1)
    confounded = _alike(plain[seconds - 1].flatten(1), plain[seconds].flatten(1))

    def by_row(scores: Tensor) -> Tensor:
        return torch.full((len(simple),), torch.nan).index_put_((seconds,), scores)

    both = pairs.folds.contrasts(pairs.unit(functions[seconds] + functions[seconds - 1]))
    if both.shape[1]:  # The mean of two spreads varies half as much as one.
        found = _spread(pairs, both, gain=2)
        yield found._replace(score=by_row(found.score), confounded=confounded)
    # The squared distance grows with the target's squared step, by the share that it explains.
    steps = (simple[seconds] - simple[seconds - 1]).square()
    steps = steps[:, features.varying(steps)]
    steps = steps / steps.mean(0) - 1
    distances, width = pairs.white.square().sum(1), pairs.white.shape[1]
    if steps.shape[1] and width < len(seconds) - 1:
        slopes = distances[pairs.shuffles].T @ steps / steps.square().sum(0)
        scale = 1 / (1 - width / len(seconds)) / max(1.0, distances.var().item() / (2 * width))
        share = Share.against_null(slopes[:, slopes[0].argmax()], len(seconds) / 2, scale)
        yield Finding(_WHOLE, share, by_row(distances), True, steps.shape[1], confounded=confounded)


def _alike(first: Tensor, second: Tensor) -> bool:
    """Say whether the two members of a pair are more alike, in any column, than luck would have."""
    first, second = features.standardised(torch.cat([first, second])).chunk(2)
    luck = -NormalDist().inv_cdf(0.01 / max(1, first.shape[1])) / len(first) ** 0.5
    return bool(((first * second).mean(0) > luck).any())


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
    return Finding("among nearest neighbours", share, read, rough=True)
