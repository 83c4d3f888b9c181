"""From a run to the codes of users' data, and their files."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from groupdis._boundary import boundary
from groupdis._files import WRITER, PathLike, replacing
from groupdis.data import as_image_set
from groupdis.models import Model
from groupdis.training import load, results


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
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = WRITER.encode()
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
