"""One way in for users' images, wherever they are held."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupdis._boundary import boundary, is_path
from groupdis._files import as_path
from groupdis.data import readers
from groupdis.data.columns import Columns
from groupdis.data.factors import Circular, as_factor, as_groups, as_numpy, as_periods, spelled
from groupdis.data.folders import is_held_out, is_training
from groupdis.data.imageset import ImageSet
from groupdis.data.opening import SPLIT, Key, Opened, open_data, with_labels
from groupdis.data.preparation import MOST_PIXELS, Preparation
from groupdis.data.storing import prepare_all


@boundary
def load_images(
    data: Any,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    *,
    like: Any = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    fit: str | None = None,
    bits: int | None = None,
    background: str | None = None,
    path_column: str | None = None,
    group_column: Key | None = None,
    kinds: Mapping[str, str] | None = None,
    circular: Circular = None,
    labelled: bool = True,
    on_plan: Callable[[ImageSet], object] | None = None,
    progress: bool = True,
) -> ImageSet:
    """Prepare a folder, a CSV or .npz file, an image file or a list of them, an array or a Dataset.

    `groups` has a name or number for each image, and `factors` maps names to values for each; both
    take the place of those in `data`. Floats (N, D) are vectors, which stay as they are.

    The `Preparation` is chosen to suit the data, or is that of `like`: a model, an `ImageSet` or a
    preparation. `size` (a side, or height and width), `channels`, `fit`, `bits` and `background`
    set its fields.

    `path_column` and `group_column` name a table's columns; the latter also an archive's array, or
    a key or position in a Dataset's items. `kinds` says which factors are "classes" or "numbers".
    `circular` names those that are angles in degrees, or maps their names to periods. What `like`
    was told of these holds for the columns that this data has too.

    Unless `labelled`, factors are not read, and groups only if it is plain which they are.
    `on_plan` is given the set before its pixels are read, if it has its labels by then.
    """
    wishes = {"channels": channels, "fit": fit, "bits": bits, "background": background}
    wishes = {name: wish for name, wish in wishes.items() if wish is not None} | _sides(size)
    given = like if like is None or isinstance(like, Preparation) else like.preparation
    if given is None and isinstance(like, ImageSet) and not like.holds_vectors:
        given = Preparation.of_shape(like.shape)
    earlier: Columns = getattr(like, "columns", Columns())
    file = as_path(data) if is_path(data) else None
    origin = str(file or "the data")

    def labels_of(opened: Opened) -> ImageSet:
        columns = dict(opened.columns)
        key = _group_key(opened, group_column, earlier, origin, labelled and groups is None)
        listed = columns.pop(key, None) if key is not None else None
        held = _held_out(columns) if earlier.splits else None
        if not labelled or opened.of_items:
            columns = {}
        columns |= {} if factors is None else dict(factors)
        columns = {_apart(name): values for name, values in columns.items()}
        listed, count = listed if groups is None else groups, len(opened.reader)
        for name, values in [("groups", listed), *columns.items()]:
            if values is not None and (length := len(np.atleast_1d(as_numpy(values)))) != count:
                raise ValueError(f"{origin} has {count:,} images but {length:,} of {name!r}")
        declared = _declared(kinds or {}, earlier.kinds, columns)
        known = {
            name: as_factor(name, values, declared.get(name), opened.decimal_mark)
            for name, values in columns.items()
        }
        periods = {name: period for name, period in earlier.circular.items() if name in known}
        said = Columns(
            path_column or earlier.path,
            earlier.group if group_column is None else group_column,
            declared,
            periods | as_periods(circular, known),
        )
        ids, names = (None, []) if listed is None else as_groups(listed)
        rows = torch.arange(count)
        return ImageSet(
            rows, rows, ids, known, names, opened.paths, origin, columns=said, held=held
        )

    def plan(preparation: Preparation) -> None:
        if on_plan and images is not None:
            absent = torch.empty(len(images), *preparation.shape, dtype=torch.uint8, device="meta")
            on_plan(replace(images, stored=absent, preparation=preparation))

    with _named(file):
        remembered = [earlier.path, "path"] if earlier.path else []
        opened = open_data(
            file or data, [path_column] if path_column else remembered, earlier.splits
        )
    images = None if isinstance(opened.reader, readers.Items) else labels_of(opened)
    if isinstance(opened.reader, Tensor):
        assert images is not None
        for name in wishes:
            raise ValueError(f"{origin} holds vectors, which have no {name} to set")
        return replace(images, stored=opened.reader)
    with _named(file):
        stored, preparation, survey = prepare_all(
            opened.reader, opened.cache, given, wishes, progress, plan
        )
    images = labels_of(with_labels(opened)) if images is None else images
    return replace(images, stored=stored, preparation=preparation, survey=survey)


def as_image_set(data: Any, model: Any, progress: bool = True, **reading: Any) -> ImageSet:
    """Return `data` prepared as the images were that `model` was trained on."""
    if not isinstance(data, ImageSet):
        data = load_images(data, like=model, progress=progress, **reading)
    if data.shape != model.image_shape:
        raise ValueError(
            f"the model takes {'vectors' if model.takes_vectors else 'images'} of shape "
            f"{model.image_shape}, got {data.describe()}"
        )
    own, wanted = data.preparation, model.preparation
    if data.survey and data.survey.effect(own) != data.survey.effect(wanted):
        raise ValueError(
            f"the model takes images prepared as {wanted.describe()}. "
            f"These were prepared as {own.describe()}. Give load_images like=model."
        )
    return data


def _sides(size: int | Sequence[int] | None) -> dict[str, Any]:
    if size is None:
        return {}
    sides = np.ravel(size).tolist()
    whole = all(isinstance(side, int) and side >= 1 for side in sides)
    if len(sides) not in (1, 2) or not whole or prod((sides * 2)[:2]) > MOST_PIXELS:
        raise ValueError(
            "the image size must be one or two whole numbers, for at most as many pixels as "
            f"1024 x 1024 has, got {size}"
        )
    return {"height": sides[0], "width": sides[-1]}


@contextmanager
def _named(file: Path | None) -> Iterator[None]:
    """An archive's reader does not know its file's name."""
    try:
        yield
    except (ValueError, *readers.ZIP_ERRORS) as error:
        if not file or file.suffix.lower() != ".npz" or str(file) in str(error):
            raise
        damaged = "" if isinstance(error, ValueError) else "it is damaged or no .npz file: "
        raise ValueError(f"{file}: {damaged}{error}") from None


def _group_key(
    opened: Opened, named: Key | None, earlier: Columns, origin: str, needed: bool
) -> Key | None:
    columns = opened.columns
    if named is not None:
        if (key := spelled(named, columns)) is None:
            raise ValueError(f"{origin} has no column {named!r} for groups, only {list(columns)}")
        return key
    usual = [name for name in (earlier.group, opened.group_column) if name is not None]
    key = next((key for name in usual if (key := spelled(name, columns)) is not None), None)
    positions = [key for key in columns if isinstance(key, int)]
    if key is None and positions and needed:
        raise ValueError(
            f"the Dataset's items have labels at the positions {positions}, and any may be the "
            f"group. Name it, as in group_column={positions[-1]}, or give groups=."
        )
    return key


def _held_out(columns: dict[Any, Any]) -> torch.Tensor | None:
    """Take the data's own split out of `columns`, if it has one."""
    parts = as_numpy(columns.get(SPLIT, [""])).astype(str)
    names = set(parts.ravel().tolist()) - {""}
    training = list(filter(is_training, names))
    if parts.ndim != 1 or not names or not (training or all(map(is_held_out, names))):
        return None
    del columns[SPLIT]
    return torch.tensor(~np.isin(parts, ["", *training]))


def _apart(name: str) -> str:
    """Reports call the groups "group", so a factor cannot have that name."""
    return "group (factor)" if name == "group" else str(name)


def _declared(
    kinds: Mapping[str, str], earlier: dict[str, str], columns: Mapping[str, Any]
) -> dict[str, str]:
    declared = {name: kind for name, kind in earlier.items() if name in columns}
    for name, kind in kinds.items():
        if (key := spelled(name, columns)) is None:
            raise ValueError(f"{name!r} cannot be {kind}: the factors are {list(columns)}")
        declared[key] = kind
    return declared
