"""From users' images to a run, and from a run to codes: what the command line does, in Python."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import groupdis
from groupdis import recipes
from groupdis._boundary import boundary, is_path
from groupdis._files import PathLike, as_path, replacing
from groupdis._progress import remark
from groupdis.data import ImageSet, as_image_set, load_images
from groupdis.data.folders import require_apart
from groupdis.data.groups import require_usable
from groupdis.models import Model
from groupdis.training import Trainer, load, results, runs
from groupdis.training.trainer import claimed

# The keywords of `load_images` that `train` passes on as they are.
_READING = "channels fit bits background path_column group_column kinds circular"
_SIZES = ("instance_dims", "group_dims", "latent", "beta")


def prepare(
    data: Any,
    model: str,
    arguments: dict[str, Any],
    settings: dict[str, Any],
    reading: dict[str, Any],
    out: Path | None = None,
    resume: bool = False,
    progress: bool = True,
) -> tuple[Trainer, ImageSet, ImageSet, list[str]]:
    """Return a trainer, the images that it trains on, those held out, and lines that describe all.

    `reading` holds keywords for `load_images`. All that can be refused is, before pixels are read.
    """
    presets = {"aae": "default"} | {n: n for n in recipes.GROUP_PRESETS if n != "default"}
    if model not in (*presets, "context"):
        raise ValueError(f"model must be one of {[*presets, 'context']}, got {model!r}")

    def plan(images: ImageSet) -> recipes.Recipe:
        if model == "context":
            return recipes.plan_context(images.split()[0], model=arguments, **settings)
        require_usable(images.require_groups(), images.origin)
        return recipes.plan_grouped(images.split()[0], None, presets[model], arguments, **settings)

    if isinstance(data, ImageSet):
        if given := [name for name, value in reading.items() if value is not None]:
            raise ValueError(f"an ImageSet is already prepared: give {given[0]} to load_images")
    else:
        like = None
        if out and resume:
            preparation, columns = runs.how_read(out, runs.read_config(out))
            like = SimpleNamespace(preparation=preparation, columns=columns)
        elif out and is_path(data):
            require_apart(out, as_path(data))
        data = load_images(
            data,
            **reading,
            like=like,
            on_plan=lambda images: plan(images).require_room(),
            progress=progress,
        )
    trainer, (training, validation) = plan(data).trainer(), data.split()
    own = ", as the data says" * (data.held is not None and data.held.sum() == len(validation) > 0)
    lines = [
        f"Read {data.describe()}. Held out: {validation.describe(briefly=True)}{own}.",
        *data.details(),
        f"Network: {trainer.model.describe()}.",
    ]
    return trainer, training, validation, lines


@boundary
def train(
    data: Any,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    *,
    out: PathLike | None = None,
    model: str = "aae",
    image_size: int | Sequence[int] | None = None,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Train on anything that `load_images` takes, and return the model.

    With `out`, the run and its report are saved there. Further keywords are those of `load_images`
    from `channels` to `circular`; the model's `instance_dims`, `group_dims`, `latent`, `beta` or
    other `arguments`; and a recipe's settings.
    """
    run = None if out is None else as_path(out)
    reading = {"groups": groups, "factors": factors or None, "size": image_size}
    reading |= {name: settings.pop(name) for name in _READING.split() if name in settings}
    arguments = settings.pop("arguments", {}) | {
        n: settings.pop(n) for n in _SIZES if n in settings
    }
    with claimed(run, resume):
        if run and resume:
            saved = runs.read_config(run)["settings"]
            settings = {name: saved[name] for name in ("steps", "seed")} | settings
        trainer, training, validation, lines = prepare(
            data, model, arguments, settings, reading, run, resume, progress
        )
        if progress:
            remark("\n".join(lines))
        trained = trainer.fit(run, resume, progress)
        if run and report and trainer.ranks.leads:
            found = groupdis.evaluate(trained, training, validation, progress)
            groupdis.evaluation.write_report(run, found, trained, validation or training)
    return trained


@boundary
def encode(
    model: Model | PathLike,
    data: Any,
    progress: bool = True,
    *,
    path_column: str | None = None,
    group_column: str | int | None = None,
) -> dict[str, np.ndarray]:
    """Return each code by name, with `paths`, and `groups` if the data has any.

    `model` may be a run's folder, which warns if the run failed a verdict. The images are prepared
    as they were for training. `path_column` and `group_column` are those of `load_images`.
    """
    opened: Model = model if isinstance(model, Model) else load(model)
    if not isinstance(model, Model):
        results.warn_of_failed_verdicts(model)
    images = as_image_set(
        data, opened, progress, labelled=False, path_column=path_column, group_column=group_column
    )
    arrays = {name: codes.numpy() for name, codes in opened.encode_all(images, progress).items()}
    arrays["paths"] = np.array(images.paths)
    return arrays | ({"groups": np.array(names)} if (names := images.group_labels) else {})


def write_codes(path: Path, arrays: dict[str, np.ndarray], overwrite: bool = False) -> None:
    """Save the result of `encode` as .npz or, by the suffix, as .csv."""
    with replacing(path, overwrite) as file:
        if path.suffix.lower() != ".csv":
            np.savez(file, **arrays)  # type: ignore[arg-type]
            return
        text = {"path": [_as_text(name, "./") for name in arrays["paths"].tolist()]}
        if "groups" in arrays:
            text["group"] = [_as_text(name, "'") for name in arrays["groups"].tolist()]
        codes = {name: array for name, array in arrays.items() if array.ndim == 2}
        lines = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        table = csv.writer(lines, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow([*text, *(f"{n}_{i}" for n, a in codes.items() for i in range(a.shape[1]))])
        for *names, values in zip(*text.values(), np.hstack(list(codes.values())), strict=True):
            table.writerow([*names, *values.tolist()])
        lines.detach()


def _as_text(name: str, guard: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return guard + name if re.match(r"\s*[=+\-@]|[\t\r]", name) else name
