"""Which dependences make a leak in each direction, and on which images they are measured."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupdis.data.factors import is_known
from groupdis.data.imageset import sample_rows
from groupdis.evaluation.dependence import TOLERANCE, Dependence, Searcher
from groupdis.evaluation.searches import FEWEST_ROWS, Target

OTHER = {"instance": "group", "group": "instance"}
MOST_JUDGED = 10_000
WHAT_VARIES = "what varies within groups"  # the instance code, which stands in for unknown factors
_FIRST_ROWS, _FIRST_VALUES = 2_500, 80_000
_MOST_RARE_CLASSES = 3


class Factor(NamedTuple):
    values: Tensor
    home: str  # the code that should hold it
    circular: bool = False  # the values are radians


class Leak(NamedTuple):
    """How much the code that should not hold `factor` depends on it."""

    factor: str
    home: str
    found: Dependence

    @property
    def result(self) -> str:
        if self.found.low > TOLERANCE:
            return "fail"
        return "pass" if self.found.high < TOLERANCE else "not measured"

    @property
    def subject(self) -> str:
        return self.factor if self.factor == WHAT_VARIES else f"“{self.factor}”"

    def as_json(self) -> dict[str, Any]:
        figures = {n: getattr(self.found, n) for n in ("effect", "low", "high", "images", "form")}
        return {"factor": self.factor, "code": OTHER[self.home], "result": self.result} | figures


def find_leaks(
    home: str,
    codes: Mapping[str, Tensor],
    ids: Tensor | None,
    factors: Mapping[str, Factor],
    group_title: str,
    rows: Tensor | None = None,
) -> tuple[list[Leak], list[str]]:
    """Measure what the other code holds of all that belongs in the code `home`, on `rows`.

    Also return the names of the factors that do not vary there, of which nothing can be said.
    """
    rows = judged_rows(torch.arange(len(codes[home])) if rows is None else rows, ids)
    # Time grows with rows and dimensions, so large codes get all the rows only if they need them.
    sample = judged_rows(rows, ids, max(_FIRST_ROWS, _FIRST_VALUES // codes[OTHER[home]].shape[1]))
    whole = _Inquiry(home, codes, ids, factors, group_title, rows)
    if len(sample) == len(rows):
        return whole.leaks()
    # A sample has too few images of each group to show a leak of that group's own.
    leaks, untested = _Inquiry(home, codes, ids, factors, group_title, sample, apart=False).leaks()
    if untested or any(leak.result == "not measured" for leak in leaks):
        return whole.leaks()
    confirmed = [whole.confirmed(leak) for leak in leaks]
    return whole.leaks() if None in confirmed else (list(filter(None, confirmed)), [])


class _Inquiry:
    """What the other code holds of all that belongs in the code `home`, on `rows`."""

    def __init__(
        self,
        home: str,
        codes: Mapping[str, Tensor],
        ids: Tensor | None,
        factors: Mapping[str, Factor],
        group_title: str,
        rows: Tensor,
        apart: bool = True,
    ) -> None:
        groups = None if ids is None else ids[rows]
        within = groups if home == "instance" else None
        self.home, self.searcher = home, Searcher(codes[OTHER[home]][rows], within, apart)
        self.factors = {
            name: Target(factor.values[rows], factor.circular)
            for name, factor in factors.items()
            if factor.home == home
        }
        self.targets = self.factors
        if home == "group" and groups is not None:
            self.targets = {group_title: Target(groups)} | self.factors
        self.stand_in = None if within is None else Target(codes["instance"][rows])

    def leaks(self) -> tuple[list[Leak], list[str]]:
        leaks, untested = [], []
        for name, target in self.targets.items():
            known = is_known(target.values)
            if (found := self.searcher.measure(target, known)) is None:
                untested.append(name)
                continue
            # Among common classes, a leak of a rare one would be diluted.
            for members in _rare_classes(target.values, known) if name in self.factors else ():
                one = self.searcher.measure(Target(members.long()), known)
                if one and one.significant and one.low > found.low and one.high > found.high:
                    found = one._replace(form=f"{one.form}, for one rare class")
            leaks.append(Leak(name, self.home, found))
        if self.stand_in is not None and not leaks:
            found = self.searcher.measure(self.stand_in)
            leaks += [] if found is None else [Leak(WHAT_VARIES, self.home, found)]
        return leaks, untested

    def confirmed(self, leak: Leak) -> Leak | None:
        """Extend a pass on a sample to leaks that differ in each group, or return None in doubt."""
        if leak.result == "fail" or leak.found.each_group:
            return leak
        target = self.targets.get(leak.factor, self.stand_in)
        assert target is not None
        cleared = self.searcher.clears_each_group(target, is_known(target.values))
        if cleared is None:
            return None
        return leak._replace(found=leak.found._replace(each_group=cleared))


def judged_rows(rows: Tensor, ids: Tensor | None, most: int = MOST_JUDGED) -> Tensor:
    """Return at most `most` of `rows`. If some must go, images without a fellow go first."""
    if ids is not None and len(rows) > most:
        _, groups, sizes = ids[rows].unique(return_inverse=True, return_counts=True)
        if (accompanied := sizes[groups] > 1).sum() >= FEWEST_ROWS:
            rows = rows[accompanied]
    if len(rows) <= most:
        return rows
    return rows[sample_rows(len(rows), None if ids is None else ids[rows], most)]


def _rare_classes(values: Tensor, known: Tensor) -> Iterator[Tensor]:
    """Mark each of the rarest classes that has under half of an equal share, yet enough images."""
    if values.is_floating_point():
        return
    classes, counts = values[known].unique(return_counts=True)
    rare = (counts >= FEWEST_ROWS) & (2 * len(classes) * counts < counts.sum()) & (len(classes) > 2)
    for name in classes[rare][counts[rare].argsort(stable=True)[:_MOST_RARE_CLASSES]]:
        yield values == name
