"""How much a code depends on a target: the squared maximal correlation, with an interval.

That is the share of the variance of a function of the code that the target explains, for the worst
function. It is 0 only under independence. Several searches each look among some of the functions,
and the strongest finding is the effect. docs/evaluation.md explains the choices.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from groupdis.evaluation import features
from groupdis.evaluation.folds import FOLDS, Folds, numbered
from groupdis.evaluation.searches import FEWEST_ROWS, Code, Finding, Target, search, search_apart
from groupdis.evaluation.shares import Share

# The least that 2,000 images in groups of two can rule out: three standard errors of the
# correlation within 1,000 pairs. Nothing about any model goes into it.
TOLERANCE = 0.1
CLEAR_LEAK = 3 * TOLERANCE  # a pass needs data on which a leak of this size would not have passed
CONFIDENCE = 0.95  # of each end of the interval

_FALSE_ALARMS = 0.05  # how often luck may make any of the further searches count
_MARGIN = 2.5  # standard deviations of bad luck, in spite of which a clear leak must show
# On fewer images the estimates have longer tails, and more images are easy to ask for. So a pass
# takes a wider margin, and groups that are large enough to show a leak of their own.
_FEW_IMAGES, _WIDE_MARGIN = 1_000, 3.5
_SPARE = 2  # times the least data on which a clear leak would show, so that a pass is likely
_FEW_CLASSES = 32  # that get an indicator each; more are told apart as cells


class Sketch(NamedTuple):
    """What to draw of a finding: a held-out score of each image, against the target."""

    target: Tensor
    score: Tensor
    groups: Tensor
    apart: bool  # the pattern differs by group


class Dependence(NamedTuple):
    effect: float
    low: float
    high: float
    images: int
    needed: float  # about how many images would put the interval on one side of the tolerance
    form: str = ""  # where the effect was found
    each_group: bool = True  # whether a clear leak that differs in each group would have been found
    sketch: Sketch | None = None
    significant: bool = False  # whether any search found more than luck would give all of them


class Searcher:
    """Measures how one code (N, D) depends on targets; within `groups`, if they are given.

    Without `apart`, `measure` leaves leaks that differ in each group to `clears_each_group`.
    """

    def __init__(self, code: Tensor, groups: Tensor | None = None, apart: bool = True) -> None:
        self.code, self.groups, self.apart = code, groups, apart
        self._last: tuple[Tensor, Code] | None = None  # most targets are known for the same rows

    def measure(self, target: Target, known: Tensor | None = None) -> Dependence | None:
        """Use the rows marked in `known`. Return None if the target does not vary among them."""
        prepared = self._prepared(target, known)
        return prepared and _measured(*prepared, self.apart)

    def clears_each_group(self, target: Target, known: Tensor | None = None) -> bool | None:
        """Look only for a leak that differs in each group, and return None on any sign of one.

        Otherwise say whether a clear one would have shown.
        """
        if (prepared := self._prepared(target, known)) is None:
            return None
        code, target = prepared
        clear = _odds_times(1 / _balancing_gain(target.values), CLEAR_LEAK)
        findings = list(search_apart(code, target))
        if any(_significant(one, len(findings)) or _suspect(one, clear) for one in findings):
            return None
        return _shows_apart(findings, clear, _MARGIN)

    def _prepared(self, target: Target, known: Tensor | None) -> tuple[Code, Target] | None:
        rows = torch.arange(len(self.code)) if known is None else known.nonzero()[:, 0]
        classes = not target.values.is_floating_point()
        groups = (
            torch.zeros(len(self.code), dtype=torch.long) if self.groups is None else self.groups
        )
        rows = _accompanied(rows, groups)
        if classes and self.groups is None:
            rows = _accompanied(rows, target.values)
        if not len(rows) or not _varies(target.values[rows], groups[rows]):
            return None
        as_cells = (
            classes and self.groups is None and len(target.values[rows].unique()) > _FEW_CLASSES
        )
        if as_cells:
            code = Code(self.code[rows], Folds(target.values[rows], within=False))
        elif self._last is not None and torch.equal(self._last[0], rows):
            code = self._last[1]
        else:
            code = Code(self.code[rows], Folds(groups[rows], within=True))
            self._last = rows, code
        return code, target._replace(values=target.values[rows][code.folds.order])


def _accompanied(rows: Tensor, labels: Tensor) -> Tensor:
    """Leave out rows that have a label to themselves."""
    numbers = numbered(labels[rows])
    return rows[numbers.bincount()[numbers] > 1]


def _varies(values: Tensor, groups: Tensor) -> bool:
    order = groups.argsort()
    values, groups = values[order].reshape(len(order), -1), groups[order]
    return bool(((values[1:] != values[:-1]).any(1) & (groups[1:] == groups[:-1])).any())


def _measured(code: Code, target: Target, apart: bool) -> Dependence:
    images, rows = len(target.values), int(code.folds.compared.sum())
    dimensions = code.white.shape[1]
    if not dimensions and rows >= FEWEST_ROWS:  # it does not vary, so it depends on nothing
        return Dependence(0.0, 0.0, 0.0, images, images)
    gain = _balancing_gain(target.values)
    tolerance, clear = _odds_times(1 / gain, TOLERANCE), _odds_times(1 / gain, CLEAR_LEAK)
    findings = list(search(code, target, apart)) if rows >= FEWEST_ROWS else []
    # A null is no narrower than that of one function in each fold, unless it is degenerate.
    least = (2 * FOLDS) ** 0.5 / rows
    first = findings[0].share if findings else Share(0.0, 0.0, rows)
    first = first._replace(noise=max(first.noise, least), luck=max(first.luck, least))
    margin = _WIDE_MARGIN if images < _FEW_IMAGES else _MARGIN
    power = _Power(first, dimensions, tolerance, code.folds.within, margin)
    growth = power.growth_to_find(clear)
    if not findings:
        return Dependence(0.0, 0.0, 1.0, images, images * _SPARE * growth)

    best, low, high = _strongest(findings, tolerance, clear)
    if low > 0:  # there is a leak, whose direction may have been found only in part
        high = max(high, power.least_showing(first.bound(CONFIDENCE)))
    value = min(max(best.share.value, low), high)
    needed = _growth_to_settle(value, low, high, tolerance)
    ruled_out = _stands_out(clear, first, margin) and any(
        f.complete and f.share.value < f.share.estimate(clear, -margin) for f in findings
    )
    if growth > 1 and not ruled_out:  # a clear leak could have been missed
        high = max(high, _least(clear, power.finds))
        needed = needed if low > 0 and value > tolerance else max(needed, _SPARE * growth)
    if best.confounded and best.share.bound(1 - CONFIDENCE) > tolerance:
        needed = math.inf
    each_group = not code.grouped or _shows_apart(findings, clear, margin)
    if images < _FEW_IMAGES and not each_group and high < clear:
        high, needed = clear, max(needed, _FEW_IMAGES / images)
    return Dependence(
        _odds_times(gain, value),
        _odds_times(gain, low),
        _odds_times(gain, high),
        images,
        images * needed,
        best.form + ", differently in each group" * best.apart,
        each_group,
        _sketch(code, target, best),
        any(_significant(finding, len(findings)) for finding in findings),
    )


def _significant(finding: Finding, searches: int) -> bool:
    return finding.share.bound(_FALSE_ALARMS / searches / finding.tries) > 0


def _suspect(finding: Finding, clear: float) -> bool:
    """Say whether the finding makes a clear leak likelier than none."""
    return not finding.rough and finding.share.evidence(clear) > math.log(finding.tries)


def _shows_apart(findings: list[Finding], clear: float, margin: float) -> bool:
    """Say whether a clear leak that differs in each group would have shown in some finding."""
    return any(f.apart and not f.rough and _stands_out(clear, f.share, margin) for f in findings)


def _strongest(
    findings: list[Finding], tolerance: float, clear: float
) -> tuple[Finding, float, float]:
    """Return the finding that decides, and the interval.

    The first search always counts. Each of the others does once it is significant among all that
    were tried. Short of that, it still bars a pass if it is suspect.
    """
    counted: list[tuple[Finding, float, float]] = []
    for finding in findings:
        share, tries = finding.share, finding.tries
        significant = _significant(finding, len(findings))
        if significant or _suspect(finding, clear) or not counted:
            proved = (significant or not counted) and not finding.confounded
            low = share.bound((1 - CONFIDENCE) / tries) if proved else 0.0
            counted.append((finding, low, share.bound(CONFIDENCE)))
    surest, low, _ = max(counted, key=lambda entry: entry[1])
    largest, _, high = max(counted, key=lambda entry: entry[2])
    return surest if low > tolerance else largest, low, high


def _growth_to_settle(value: float, low: float, high: float, tolerance: float) -> float:
    """Return by what factor the data must grow for the interval to leave the tolerance.

    It narrows with the root of the number of images. An estimate that may be luck is taken to be.
    """
    truth = value if low > 0 else 0.0
    width = value - low if truth > tolerance else high - value
    # Half as much again makes it likely, and no amount settles an effect at the very tolerance.
    return (1.5 * width / max(abs(truth - tolerance), tolerance / 4)) ** 2


def _balancing_gain(values: Tensor) -> float:
    """How much the variance between classes would grow if all were equally common.

    It is the correction of an unbalanced analysis of variance: 1 / 4p(1 - p) for two classes.
    """
    if values.is_floating_point():
        return 1.0
    shares = values.unique(return_counts=True)[1] / len(values)
    return (1 - 1 / len(shares)) / (1 - shares.square().sum().item())


def _odds_times(factor: float, share: float) -> float:
    """Return the share once its explained variance is multiplied by `factor`."""
    return factor * share / (1 + (factor - 1) * share)


def _stands_out(leak: float, noisy: Share, margin: float) -> bool:
    """Say whether a search with this much noise could be relied on to count such a leak."""
    return noisy.estimate(leak, -margin).item() > margin * noisy.luck


class _Power(NamedTuple):
    """What the search for the worst direction can be relied on to find."""

    share: Share
    dimensions: int
    tolerance: float
    pooled: bool  # it is fitted on pairs of rows across folds too, though measured within them
    margin: float

    def shown(self, leak: float) -> float:
        """Return how much the search is expected to find of a leak in an arbitrary direction.

        The squared cosine between that direction and the one found is that of the top singular
        vector of a spiked random matrix, with the noise of the permutations.
        """
        fitted = 1 - 1 / FOLDS
        drowned = self.dimensions * self.share.noise**2 / (2 * fitted * leak**2)
        drowned /= FOLDS - 1 if self.pooled else 1
        blurred = self.dimensions * (1 - leak) / (fitted * self.share.rows * leak)
        return leak * max(0.0, 1 - drowned) / (1 + blurred)

    def least_showing(self, found: float) -> float:
        """Return the least leak of which `found` would be shown."""
        return _least(max(found, 1e-3), lambda leak: self.shown(leak) >= found)

    def finds(self, leak: float) -> bool:
        """Say whether a leak in an arbitrary direction would be kept from passing."""
        found = self.share.estimate(self.shown(leak), -self.margin).item()
        high = self.share._replace(value=found).bound(CONFIDENCE)
        return _stands_out(leak, self.share, self.margin) and high > self.tolerance

    def growth_to_find(self, leak: float) -> float:
        """Return by what factor the data must grow, in groups of the same sizes, to find `leak`."""
        growth, (_, noise, rows, luck) = 1.0, self.share
        while growth < 1e6:
            grown = Share(0.0, noise / growth**0.5, rows * growth, luck / growth**0.5)
            if self._replace(share=grown).finds(leak):
                break
            growth *= 1.1
        return growth


def _least(leak: float, enough: Callable[[float], bool]) -> float:
    """Return the least leak, from `leak` up, that is `enough`."""
    while leak < 1 and not enough(leak):
        leak = min(1.0, 1.02 * leak)
    return leak


def _sketch(code: Code, target: Target, finding: Finding) -> Sketch:
    values, score = target.values, finding.score
    if values.is_floating_point() and values.shape[1] > 1:  # show the column that matters most
        functions = features.waves(code.centre(values), 2)
        ties = torch.einsum("n,nck->ck", code.centre(score.nan_to_num()[:, None])[:, 0], functions)
        values = values[:, ties.square().sum(1).argmax()]
    shown = score.isfinite()
    score = code.centre(score.where(shown, score.nanmean())[:, None])[:, 0]
    values = values.rad2deg() if target.circular else values
    return Sketch(values.reshape(-1)[shown], score[shown], code.folds.groups[shown], finding.apart)
