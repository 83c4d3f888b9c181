"""The scores and reports in a run's folder. They describe one set of weights, and go with it."""

import itertools
import json
import warnings
from contextlib import suppress
from pathlib import Path

from groupdis import _files
from groupdis._files import METRICS, REPORT, PathLike, as_path

FIGURES = [
    *("prepared", "losses", "reconstructions", "swap_grid", "prior_instances", "prior_groups"),
    *("interpolation", "transitions", "embedding_1", "embedding_2", "embedding_3"),
    *("leak_group_in_instance", "leak_instance_in_group"),
]
_LATER = "evaluation-"  # and a number: the folders of further reports


def report_files(folder: Path) -> list[Path]:
    """Return all that a report may consist of. Its page comes last, as it vouches for the rest."""
    return [*(folder / f"{name}.png" for name in FIGURES), folder / METRICS, folder / REPORT]


def read_metrics(run: Path) -> dict:
    """They can all be made again, so a missing, damaged or foreign file counts as empty."""
    with suppress(ValueError):
        if _files.is_ours(run / METRICS):
            return json.loads((run / METRICS).read_bytes())
    return {}


def new_report_folder(run: Path) -> Path:
    """Return `run` if it has no report and is not being trained, or else a free folder in it."""
    with suppress(BlockingIOError, FileExistsError), _files.locked(run):
        _files.require_ours(report_files(run))
        if not (run / REPORT).exists():
            return run
    folders = (run / f"{_LATER}{i}" for i in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def warn_of_failed_verdicts(run: PathLike) -> None:
    """Warn of each direction that any evaluation in the run's folder failed for these weights."""
    run, failed = as_path(run), {}
    losses = read_metrics(run).get("losses")
    for folder in [run, *sorted(run.glob(f"{_LATER}*/"))]:
        metrics = read_metrics(folder)
        verdicts = metrics.get("verdicts")
        # An evaluation that was made while the run trained has fewer losses than the run.
        if isinstance(verdicts, dict) and metrics.get("losses") == losses:
            for direction, found in verdicts.items():
                if isinstance(found, dict) and found.get("result") == "fail":
                    failed[direction] = f"{found.get('reason', '')} See {folder / REPORT}"
    for reason in failed.values():
        warnings.warn(f"{run} failed its evaluation. {reason}", stacklevel=3)


def write_losses(run: Path, losses: dict[str, list[float]]) -> None:
    """Every report in the run describes earlier weights, so it goes."""
    _files.write_files({run / METRICS: _files.signed_json({"losses": losses})})
    for folder in [run, *run.glob(f"{_LATER}*/")]:
        for path in report_files(folder):
            if path != run / METRICS and _files.is_ours(path):
                path.unlink()
        with suppress(OSError):  # it stays if anything else is in it
            folder.rmdir()
