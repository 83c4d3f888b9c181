"""What the probes read of each factor from each code: the readable figures beside the verdicts."""

from typing import NamedTuple

import torch
from torch import Tensor

from groupdis.data.factors import UNKNOWN, is_known
from groupdis.data.imageset import ranks_in_group
from groupdis.evaluation import features, probes
from groupdis.evaluation.leaks import OTHER
from groupdis.evaluation.probes import Labelled

_MOST_CLASSES, _FEWEST_TESTED = 100, 8


class Reading(NamedTuple):
    factor: str
    home: str  # the code that should hold it
    measure: str  # "balanced accuracy" or "R²"
    chance: float
    samples: int  # independent test cases
    scores: dict[str, dict[str, float]]  # by code, then by probe

    def probe(self, code: str) -> str:
        """The probe that counts: the MLP for what a code should keep, and the best for a leak."""
        by_probe = self.scores[code]
        return max(by_probe, key=by_probe.__getitem__) if code == OTHER[self.home] else "mlp"

    def figure(self, code: str) -> float:
        return self.scores[code][self.probe(code)]


class Task(NamedTuple):
    name: str
    home: str
    targets: Tensor
    ids: Tensor | None  # the groups, unless they are the targets
    fit: Tensor
    test: Tensor


def group_task(name: str, ids: Tensor, fit: Tensor, test: Tensor) -> Task:
    """Ask for the group, among the largest that are tested."""
    if (new := ~torch.isin(ids[test], ids[fit])).any():  # split within the unseen groups
        test = test[new] if len(ids[test[new]].unique()) > 1 else test
        ranks, sizes = ranks_in_group(ids[test])
        later = ranks < (sizes + 1) // 3
        fit, test = test[~later], test[later]
    names, sizes = ids[test].unique(return_counts=True)
    chosen = torch.isin(ids, names[sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES]])
    return Task(name, "group", ids.where(chosen, UNKNOWN), None, fit, test)


def read(codes: dict[str, Tensor], task: Task) -> Reading | str:
    """Run every probe on every code, or say why that cannot be done."""
    name, home, targets, ids, fit, test = task
    fit, test = (rows[is_known(targets)[rows]] for rows in (fit, test))
    numeric, samples = targets.is_floating_point(), len(test)
    if ids is not None and home == "group" and not torch.isin(ids[test], ids[fit]).any():
        samples = len(ids[test].unique())  # members of an unseen group all give the same answer
    if min(len(fit), samples) < _FEWEST_TESTED:
        return f"it needs {_FEWEST_TESTED} held-out images or groups, and has {samples}"
    if not all(features.varying(targets[rows]).any() for rows in (fit, test)):
        return "it takes only one value"
    if not numeric and torch.isin(targets[test], targets[fit]).float().mean() < 0.5:
        return "most of its test values never occur in the other images"
    if not numeric and len(targets[fit].unique()) > _MOST_CLASSES:
        return f"it has more than {_MOST_CLASSES} classes"
    floor = probes.chance(targets[test])
    if ids is not None and home == "instance":
        floor = max(floor, _guess_from_group(targets[test], ids[test]))
    scores = {
        code: {
            kind: probe(*(Labelled(values[rows], targets[rows]) for rows in (fit, test)))
            for kind, probe in probes.PROBES.items()
        }
        for code, values in codes.items()
    }
    return Reading(name, home, "R²" if numeric else "balanced accuracy", floor, samples, scores)


def _guess_from_group(targets: Tensor, ids: Tensor) -> float:
    """Score guessing each image from its fellows' values. A group code may tell that much."""
    numeric = targets.is_floating_point()
    classes, numbers = targets.unique(return_inverse=True)
    values = targets if numeric else torch.nn.functional.one_hot(numbers).float()
    _, ids, sizes = ids.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, ids, values)
    guess = (sums[ids] - values + values.mean(0)) / sizes[ids, None]
    return probes.score(targets, guess if numeric else classes[(guess / values.mean(0)).argmax(1)])
