"""The evaluation of any arrays of codes. docs/evaluation.md defines each figure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from groupdis.data.factors import UNKNOWN, as_factor, as_groups, as_numpy, is_known
from groupdis.data.imageset import fellows, held_out, loose_apart, ranks_in_group, sample_rows
from groupdis.evaluation import metrics, probes
from groupdis.evaluation.probes import Labelled
from groupdis.evaluation.verdicts import OTHER, Reading, Verdict, verdict

MOST_FITTED, MOST_TESTED, MOST_RANKED = 60_000, 10_000, 4_000
_MOST_CLASSES, _FEWEST_TESTED, _ENOUGH_TESTED = 100, 8, 30
DIRECTIONS = {"group_in_instance": "group", "instance_in_group": "instance"}


@dataclass
class Evaluation:
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by the keys of DIRECTIONS
    readings: list[Reading] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        """`scores` gains FACTOR_from_CODE: the MLP's score, or for a leak the highest of all."""
        read = {
            f"{r.factor}_from_{code}": r.best(code) if code == OTHER[r.home] else by_probe["mlp"]
            for r in self.readings
            for code, by_probe in r.scores.items()
        }
        return {
            "verdicts": {name: found._asdict() for name, found in self.verdicts.items()},
            "scores": read | self.scores,
            "probes": [reading._asdict() for reading in self.readings],
            "notes": self.notes,
        }


class _Task(NamedTuple):
    name: str
    home: str
    targets: Tensor
    ids: Tensor | None  # the groups, unless they are the targets
    fit: Tensor
    test: Tensor


def score_codes(
    instance: Any,
    group: Any = None,
    *,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    test: Any = None,
    shared: Collection[str] | None = None,
    group_title: str = "group",
    progress: bool = False,
) -> Evaluation:
    """Evaluate codes (N, D), one row per image. Without `group`, `instance` is the only code.

    `groups` has an id per image, and `factors` maps names to known values. Probes are scored on the
    rows marked in `test`, by default a held-out tenth, and fitted on the rest. `shared` names the
    factors that belong in the group code: by default, those that a group's members agree on.
    """
    named = {"z": instance} if group is None else {"instance": instance, "group": group}
    codes = {name: _as_codes(name, values) for name, values in named.items()}
    ids = None if groups is None else loose_apart(as_groups(groups)[0])
    known = {name: as_factor(name, values) for name, values in (factors or {}).items()}
    if ids is not None and group_title in known:
        raise ValueError(f"a factor cannot be called {group_title!r}, as the groups are")
    count = len(instance)
    tested = held_out(count, ids) if test is None else torch.as_tensor(test).cpu()
    for name, values in [*codes.items(), ("groups", ids), ("test", tested), *known.items()]:
        if values is not None and len(values) != count:
            raise ValueError(f"there are {count:,} codes but {len(values):,} rows of {name!r}")
    if tested.dtype is not torch.bool:
        raise TypeError(f"test must hold a bool for each row, got {tested.dtype}")
    if isinstance(shared, str):
        shared = [shared]
    if shared is None:
        shared = [name for name in known if ids is not None and _agreed(known[name], ids)]
    elif missing := set(shared) - set(known):
        raise ValueError(f"shared names {sorted(missing)}, but the factors are {list(known)}")

    found = Evaluation()
    # Many factors share the time that two would take.
    fit, test = (
        _sampled(rows, ids, max(2_000, 2 * most // max(2, len(known))))
        for rows, most in [(~tested, MOST_FITTED), (tested, MOST_TESTED)]
    )
    tasks = [
        _Task(name, "group" if name in shared else "instance", values, ids, fit, test)
        for name, values in known.items()
    ]
    if ids is not None:
        tasks.append(_group_task(group_title, ids, fit, test))
        if len(tasks[-1].test) < _ENOUGH_TESTED:
            tasks[-1] = _group_task(group_title, ids, fit[:0], torch.cat([fit, test]))
            found.notes.append(f"Few images were held out, so “{group_title}” was probed on all.")
    for task in tqdm(tasks, "probing", delay=1, disable=not progress):
        reading = _read(codes, task)
        if isinstance(reading, str):
            found.notes.append(f"“{task.name}” was not probed: {reading}.")
        else:
            found.readings.append(reading)

    if ids is not None:
        found.scores |= _group_scores(codes, ids, _sampled(tested, ids, MOST_RANKED))
    probed = [known[reading.factor] for reading in found.readings if reading.factor in known]
    if probed:
        rows = sample_rows(count, None, max(1_000, 20_000 // max(4, len(probed))))
        joint, probed = torch.cat(list(codes.values()), dim=1)[rows], [v[rows] for v in probed]
        found.scores |= {"mig": metrics.mig(joint, probed)} | metrics.dci(joint, probed)
    of_group = [reading for reading in found.readings if reading.factor == group_title]
    faults = _faults(codes, of_group) if count >= _FEWEST_TESTED else []
    read = {reading.factor for reading in found.readings}
    for direction, home in DIRECTIONS.items():
        skipped = [task.name for task in tasks if task.home == home and task.name not in read]
        found.verdicts[direction] = (
            Verdict("not measured", "There is only one code.")
            if group is None
            else verdict(home, found.readings, skipped, faults)
        )
    return found


def _as_codes(name: str, values: Any) -> Tensor:
    codes = torch.from_numpy(as_numpy(values).astype("float32"))
    if codes.ndim != 2 or not codes.numel():
        raise ValueError(f"the {name} codes must have shape (N, D), got {tuple(codes.shape)}")
    if not codes.isfinite().all():
        raise ValueError(f"some {name} codes are NaN or infinite")
    return codes


def _sampled(marked: Tensor, ids: Tensor | None, most: int) -> Tensor:
    rows = marked.nonzero()[:, 0]
    if len(rows) <= most:
        return rows
    return rows[sample_rows(len(rows), None if ids is None else ids[rows], most)]


def _agreed(factor: Tensor, ids: Tensor) -> bool:
    """Say whether fellows differ at most a fiftieth as often as any two images do."""
    known = is_known(factor)
    if known.sum() < 2:
        return False
    factor, ids = factor[known].reshape(int(known.sum()), -1), ids[known]
    fellow, anyone = fellows(ids), fellows(torch.zeros_like(ids))
    paired = fellow != torch.arange(len(ids))
    differ = [(factor != factor[other])[paired].any(1).sum() for other in (fellow, anyone)]
    return bool(paired.any() and 50 * differ[0] <= differ[1])


def _group_task(name: str, ids: Tensor, fit: Tensor, test: Tensor) -> _Task:
    """Ask for the group, among the largest that are tested."""
    if len(test) and not torch.isin(ids[test], ids[fit]).all():  # split within the unseen groups
        ranks, sizes = ranks_in_group(ids[test])
        later = ranks < (sizes + 1) // 3
        fit, test = test[~later], test[later]
    names, sizes = ids[test].unique(return_counts=True)
    chosen = torch.isin(ids, names[sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES]])
    return _Task(name, "group", ids.where(chosen, UNKNOWN), None, fit, test)


def _read(codes: dict[str, Tensor], task: _Task) -> Reading | str:
    """Run every probe on every code, or say why that cannot be done."""
    name, home, targets, ids, fit, test = task
    fit, test = (rows[is_known(targets)[rows]] for rows in (fit, test))
    numeric, samples = targets.is_floating_point(), len(test)
    if ids is not None and home == "group" and not torch.isin(ids[test], ids[fit]).any():
        samples = len(ids[test].unique())  # members of an unseen group all give the same answer
    if min(len(fit), samples) < _FEWEST_TESTED:
        return f"it needs {_FEWEST_TESTED} held-out images or groups, and has {samples}"
    if not all(metrics.varying(targets[rows]).any() for rows in (fit, test)):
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
    return Reading(name, home, "R²" if numeric else "accuracy", floor, samples, scores)


def _guess_from_group(targets: Tensor, ids: Tensor) -> float:
    """Score guessing each image from its fellows' values. A group code may tell that much."""
    numeric = targets.is_floating_point()
    classes, numbers = targets.unique(return_inverse=True)
    values = targets if numeric else torch.nn.functional.one_hot(numbers).float()
    _, ids, sizes = ids.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, ids, values)
    guess = (sums[ids] - values + values.mean(0)) / sizes[ids, None]
    return probes.score(targets, guess if numeric else classes[guess.argmax(1)])


def _group_scores(codes: dict[str, Tensor], ids: Tensor, rows: Tensor) -> dict[str, float]:
    ids = ids[rows]
    scores: dict[str, float] = {}
    sizes = ids.unique(return_counts=True)[1]
    if not 1 < len(sizes) < len(ids):
        return {}
    for name, values in codes.items():
        top, precision = metrics.retrieval(values[rows], ids)
        scores |= {f"retrieval_{name}": top, f"retrieval_map_{name}": precision}
        if metrics.varying(values[rows]).any():
            scores[f"within_group_share_{name}"] = metrics.within_group_share(values[rows], ids)
    sizes = sizes[sizes > 1]
    scores["retrieval_chance"] = ((sizes * (sizes - 1)).sum() / sizes.sum() / (len(ids) - 1)).item()
    return scores


def _faults(codes: dict[str, Tensor], of_group: list[Reading]) -> list[str]:
    constant = [name for name, values in codes.items() if not metrics.varying(values).any()]
    return [f"The {name} code is constant, so it holds nothing." for name in constant] or [
        f"The group code tells groups apart no better than luck ({reading.best('group'):.3f})."
        for reading in of_group
        if "group" in codes and reading.samples >= 100
        if reading.best("group") <= reading.chance + reading.margin
    ]
