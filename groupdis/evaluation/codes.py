"""The evaluation of any arrays of codes. docs/evaluation.md defines each figure."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from groupdis._boundary import boundary
from groupdis._progress import progress_bar
from groupdis.data.factors import (
    Circular,
    as_factor,
    as_groups,
    as_numpy,
    as_periods,
    as_radians,
    is_known,
)
from groupdis.data.imageset import fellows, held_out, loose_apart, sample_rows
from groupdis.evaluation import features, metrics, readings
from groupdis.evaluation.dependence import TOLERANCE, Searcher
from groupdis.evaluation.leaks import MOST_JUDGED, Factor, Leak, find_leaks, judged_rows
from groupdis.evaluation.results import Evaluation
from groupdis.evaluation.searches import FEWEST_ROWS, Target
from groupdis.evaluation.verdicts import DIRECTIONS, Verdict, empty_code, verdict

MOST_FITTED, MOST_TESTED, MOST_RANKED = 60_000, MOST_JUDGED, 4_000
_MOST_TRAINING = 2_000  # images that are judged only for comparison
_TRAINING = "seen groups (training images)"


@boundary
def score_codes(
    instance: Any,
    group: Any = None,
    *,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    test: Any = None,
    shared: Collection[str] | None = None,
    circular: Circular = None,
    trained: Any = None,
    seen_groups: Collection[Any] = (),
    group_title: str = "group",
    progress: bool = False,
    device: torch.device | str = "cpu",
) -> Evaluation:
    """Evaluate codes (N, D), one row per image. Without `group`, `instance` is the only code.

    `groups` has an id per image, and `factors` maps names to known values. Probes are scored on the
    rows marked in `test`, by default a held-out tenth, and fitted on the rest. `shared` names the
    factors that belong in the group code: by default, those that a group's members agree on.
    `circular` names those that are angles in degrees, or maps their names to periods.

    The verdicts leave out the rows marked in `trained`: by default, those outside a given `test`.
    Their groups count as seen, and so do `seen_groups`. Unseen groups decide, if there are any.
    The probes run on `device`.
    """
    named = {"z": instance} if group is None else {"instance": instance, "group": group}
    codes = {name: _as_codes(name, values) for name, values in named.items()}
    numbers, names = (None, []) if groups is None else as_groups(groups)
    ids = None if numbers is None else loose_apart(numbers)
    known = {name: as_factor(name, values) for name, values in (factors or {}).items()}
    if ids is not None and group_title in known:
        raise ValueError(f"a factor cannot be called {group_title!r}, as the groups are")
    count = len(instance)
    for name, values in [*codes.items(), ("groups", ids), *known.items()]:
        if values is not None and len(values) != count:
            raise ValueError(f"there are {count:,} codes but {len(values):,} rows of {name!r}")
    tested = held_out(count, ids) if test is None else _as_marks("test", test, count)
    if trained is not None:
        trained = _as_marks("trained", trained, count)
    elif test is not None or len(seen_groups):
        trained = torch.zeros_like(tested) if test is None else ~tested
    described = _as_factors(known, ids, shared, circular)

    found = Evaluation()
    _probe(found, codes, ids, described, tested, group_title, progress, device)
    if ids is not None:
        rows = _sampled(tested, ids, MOST_RANKED)
        found.scores |= group_scores({name: x[rows] for name, x in codes.items()}, ids[rows])
    for name, values in codes.items():
        found.scores[f"dimensions_{name}"] = values.shape[1]
        found.scores[f"dimensions_in_use_{name}"] = features.rank(values)
    if group is None:
        found.verdicts = dict.fromkeys(
            DIRECTIONS, Verdict("not measured", "There is only one code.")
        )
        return found
    seen = {str(name) for name in as_numpy(list(seen_groups)).tolist()}
    seen_ids = torch.tensor([i for i, name in enumerate(names) if name in seen], dtype=torch.long)
    everything = {"all images": torch.arange(count)}
    populations = everything if trained is None else _populations(trained, ids, seen_ids)
    with threadpool_limits(1, "blas"):  # or NumPy's threads would spin while torch's work
        _judge(found, codes, ids, described, populations, group_title)
    return found


def _as_codes(name: str, values: Any) -> Tensor:
    codes = torch.from_numpy(as_numpy(values).astype("float32"))
    if codes.ndim != 2 or not codes.numel():
        raise ValueError(f"the {name} codes must have shape (N, D), got {tuple(codes.shape)}")
    if not codes.isfinite().all():
        raise ValueError(f"some {name} codes are NaN or infinite")
    return codes


def _as_marks(name: str, values: Any, count: int) -> Tensor:
    marks = torch.as_tensor(values).cpu()
    if marks.shape != (count,):
        raise ValueError(f"there are {count:,} codes but {name!r} has shape {tuple(marks.shape)}")
    if marks.dtype is not torch.bool:
        raise TypeError(f"{name} must hold a bool for each row, got {marks.dtype}")
    return marks


def _as_factors(
    known: dict[str, Tensor], ids: Tensor | None, shared: Collection[str] | None, circular: Circular
) -> dict[str, Factor]:
    periods = as_periods(circular, known)
    known = known | {name: as_radians(known[name], period) for name, period in periods.items()}
    if isinstance(shared, str):
        shared = [shared]
    if shared is None:
        shared = [name for name in known if ids is not None and _agreed(known[name], ids)]
    elif missing := set(shared) - set(known):
        raise ValueError(f"shared names {sorted(missing)}, but the factors are {list(known)}")
    return {
        name: Factor(values, "group" if name in shared else "instance", name in periods)
        for name, values in known.items()
    }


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


def _probe(
    found: Evaluation,
    codes: dict[str, Tensor],
    ids: Tensor | None,
    factors: dict[str, Factor],
    tested: Tensor,
    group_title: str,
    progress: bool,
    device: torch.device | str,
) -> None:
    """Add the probes' readings, and MIG and DCI of the factors that could be read."""
    # Many factors share the time that two would take.
    fit, test = (
        _sampled(rows, ids, max(2_000, 2 * most // max(2, len(factors))))
        for rows, most in [(~tested, MOST_FITTED), (tested, MOST_TESTED)]
    )
    tasks = [
        readings.Task(
            name, home, features.on_circle(values) if circular else values, ids, fit, test
        )
        for name, (values, home, circular) in factors.items()
    ]
    if ids is not None:
        tasks.append(readings.group_task(group_title, ids, fit, test))
    probed, on_device = [], {name: values.to(device) for name, values in codes.items()}
    for task in progress_bar(progress, "probing", len(tasks), "factor", iterable=tasks, delay=1):
        reading = readings.read(on_device, task)
        if isinstance(reading, str):
            found.notes.append(f"“{task.name}” was not probed: {reading}.")
        else:
            found.readings.append(reading)
            probed += [task.targets] if task.name in factors else []
    if probed:
        rows = sample_rows(len(tested), None, max(1_000, 20_000 // max(4, len(probed))))
        joint, probed = torch.cat(list(codes.values()), dim=1)[rows], [v[rows] for v in probed]
        found.scores |= {"mig": metrics.mig(joint, probed)} | metrics.dci(joint, probed)


def group_scores(codes: dict[str, Tensor], ids: Tensor) -> dict[str, float]:
    scores: dict[str, float] = {}
    sizes = ids.unique(return_counts=True)[1]
    if not 1 < len(sizes) < len(ids):
        return {}
    for name, values in codes.items():
        top, precision = metrics.retrieval(values, ids)
        scores |= {f"retrieval_{name}": top, f"retrieval_map_{name}": precision}
        if features.varying(values).any():
            scores[f"within_group_share_{name}"] = metrics.within_group_share(values, ids)
    sizes = sizes[sizes > 1]
    scores["retrieval_chance"] = ((sizes * (sizes - 1)).sum() / sizes.sum() / (len(ids) - 1)).item()
    return scores


def _populations(trained: Tensor, ids: Tensor | None, seen_ids: Tensor) -> dict[str, Tensor]:
    """Return the rows that are judged apart, by name, with those that decide first.

    A model can leak on new groups what it keeps apart on its own, and pooling would dilute that.
    """
    if ids is None:
        marks = {"held-out images": ~trained}
    else:
        seen = torch.isin(ids, torch.cat([ids[trained], seen_ids]))
        marks = {
            "unseen groups": ~seen & (ids >= 0),
            "seen groups (held-out images)": seen & ~trained,
        }
        if not any(marked.any() for marked in marks.values()):
            marks = {"held-out images": ~trained}
    populations = {name: marked.nonzero()[:, 0] for name, marked in marks.items() if marked.any()}
    if ids is not None and trained.any():
        populations[_TRAINING] = _sampled(trained, ids, _MOST_TRAINING)
    return populations


def _judge(
    found: Evaluation,
    codes: dict[str, Tensor],
    ids: Tensor | None,
    factors: dict[str, Factor],
    populations: dict[str, Tensor],
    group_title: str,
) -> None:
    """Add the leaks in each population, and the verdicts on the first."""
    found.judged = next((name for name in populations if name != _TRAINING), None)
    found.leaks = {name: [] for name in populations}
    fault = _fault(codes, ids, populations.get(found.judged or _TRAINING))
    for direction, home in DIRECTIONS.items():
        decided = Verdict("not measured", "No image was held out.", "Evaluate on new images.")
        elsewhere: list[tuple[str, Leak]] = []
        for name, rows in populations.items():
            leaks, untested = find_leaks(home, codes, ids, factors, group_title, rows)
            found.leaks[name] += leaks
            if name == found.judged:
                decided = verdict(home, leaks, untested, name)
            else:
                elsewhere += [(name, leak) for leak in leaks if leak.result == "fail"]
        if elsewhere and decided.result != "fail":
            name, leak = elsewhere[0]
            decided = decided._replace(reason=f"{decided.reason} On {name}, {leak.subject} leaks.")
        share = found.scores.get("within_group_share_group")
        if home == "instance" and decided.effect is not None and share is not None:
            scale = (
                f"For scale, the share of the group code's variance within groups is {share:.3f}."
            )
            decided = decided._replace(reason=f"{decided.reason} {scale}")
        found.verdicts[direction] = empty_code(fault) if fault else decided


def _fault(codes: dict[str, Tensor], ids: Tensor | None, rows: Tensor | None) -> str | None:
    """Say why a code is empty, if one is."""
    for name, values in codes.items():
        judged = values if rows is None or len(rows) < FEWEST_ROWS else values[rows]
        if len(judged) > 1 and not features.varying(judged).any():
            return f"The {name} code is constant, so it holds nothing."
    if ids is None or rows is None:
        return None
    rows = judged_rows(rows, ids)
    code, ids = codes["group"][rows], ids[rows]
    if not 1 < len(ids.unique()) < len(ids) or metrics.within_group_share(code, ids) < 0.5:
        return None  # no search is needed to see that it tells groups apart
    held = Searcher(code).measure(Target(ids))
    if held and held.high < TOLERANCE and not held.significant:
        return "The group code tells groups apart no better than luck."
    return None
