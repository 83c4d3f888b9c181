"""From users' images to a run, and from a run to codes: what the command line does, in Python."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import groupdis
from groupdis import recipes
from groupdis._files import replacing
from groupdis.data import ImageSet, as_image_set, load_images
from groupdis.data.factors import Circular
from groupdis.data.groups import require_usable
from groupdis.models import Model
from groupdis.training import Trainer, load, runs


def prepare(
    images: ImageSet, model: str = "aae", arguments: dict[str, Any] | None = None, **settings: Any
) -> tuple[Trainer, ImageSet, ImageSet]:
    """Return a trainer for `images`, the part that it trains on, and the part held out."""
    presets = {"aae": "default"} | {n: n for n in recipes.GROUP_PRESETS if n != "default"}
    if model not in (*presets, "context"):
        raise ValueError(f"model must be one of {[*presets, 'context']}, got {model!r}")
    if model != "context":
        require_usable(images.require_groups(), images.origin)
    training, validation = images.split()
    if model == "context":
        trainer = recipes.context_vae(training, model=arguments, **settings)
    else:
        trainer = recipes.grouped(training, preset=presets[model], model=arguments, **settings)
    if images.circular:  # for later evaluations
        trainer.notes["circular"] = images.circular
    return trainer, training, validation


def train(
    data: Any,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    *,
    out: Path | str | None = None,
    model: str = "aae",
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    circular: Circular = None,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Train on anything that `load_images` takes, and return the model.

    With `out`, the run and its report are saved there. `circular` is as in `load_images`.

    Further keywords are the model's
    `instance_dims`, `group_dims`, `latent`, `beta` or other `arguments`, and a recipe's settings.
    """
    if not isinstance(data, ImageSet):
        data = load_images(
            data,
            groups,
            factors,
            size=image_size,
            channels=channels,
            circular=circular,
            progress=progress,
        )
    elif groups is not None or factors or image_size or channels or circular:
        raise ValueError(
            "an ImageSet is already prepared: give groups, factors and size to load_images"
        )
    if resume and out is not None:
        saved = runs.read_config(Path(out))["settings"]
        settings = {name: saved[name] for name in ("steps", "seed")} | settings
    sizes = {
        n: settings.pop(n)
        for n in ("instance_dims", "group_dims", "latent", "beta")
        if n in settings
    }
    trainer, training, validation = prepare(
        data, model, settings.pop("arguments", {}) | sizes, **settings
    )
    trained = trainer.fit(out, resume, progress)
    if out is not None and report and trainer.ranks.leads:
        found = groupdis.evaluate(trained, training, validation, progress)
        groupdis.evaluation.write_report(out, found, trained, validation or training)
    return trained


def encode(model: Model | Path | str, data: Any, progress: bool = True) -> dict[str, np.ndarray]:
    """Return each code by name, with `paths`, and `groups` if the data has any.

    `model` may be a run's folder, which warns if the run failed a verdict. The images are prepared
    as they were for training.
    """
    opened: Model = model if isinstance(model, Model) else load(model)
    if not isinstance(model, Model):
        runs.warn_of_failed_verdicts(model)
    images = as_image_set(data, opened.image_shape, progress)
    arrays = {name: codes.numpy() for name, codes in opened.encode_all(images, progress).items()}
    arrays["paths"] = np.array(images.paths)
    return arrays | ({"groups": np.array(names)} if (names := images.group_labels) else {})


def write_codes(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Save the result of `encode` as .npz or, by the suffix, as .csv."""
    with replacing(path) as file:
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
