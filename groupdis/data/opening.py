"""Finds the images in whatever a user gives, and what is known of each."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from groupdis._boundary import is_path
from groupdis._files import as_path
from groupdis.data import numerals, readers
from groupdis.data.cache import Cache
from groupdis.data.decoding import SUFFIXES
from groupdis.data.folders import canonical, list_folder
from groupdis.data.tables import read_table
from groupdis.data.vectors import ARRAY_NAMES, as_vectors

Key = str | int
SPLIT = "split"  # the column that says which images are for training


class Opened(NamedTuple):
    reader: readers.Reader | Tensor  # vectors need no reading
    columns: dict[Any, Any]  # a value for each image, the groups among them
    cache: Cache | None = None
    paths: list[str] | None = None
    group_column: Key = "group"  # unless the user names another
    decimal_mark: str | None = None
    of_items: bool = False  # a Dataset's further labels are no factors


def open_data(data: Any, path_columns: Sequence[str] = (), splits: bool = True) -> Opened:
    """Paths are in the first of `path_columns` that a table has, or else in its usual one."""
    if hasattr(data, "to_numpy"):  # a data frame of vectors, or a column of paths
        data = data.to_numpy()
    if isinstance(data, Tensor | np.ndarray) and not _names_files(data):
        return Opened(as_vectors(data) if data.ndim == 2 else readers.Arrays(data), {})
    if isinstance(data, Path) and data.suffix.lower() in SUFFIXES and not data.is_dir():
        data = [data]
    if isinstance(data, Iterator):
        data = list(data)
    if _names_files(data):
        paths = list(map(os.fspath, data))
        return Opened(readers.Files([str(as_path(path)) for path in paths]), {}, paths=paths)
    if _is_plain_image_folder(data):
        files, groups = map(list, zip(*data.samples, strict=True))
        return Opened(readers.Files(files), {1: groups}, paths=files, group_column=1)
    if not isinstance(data, Path):
        items = readers.Items(data)
        if (vectors := items.vectors()) is None:
            return Opened(items, {})
        return with_labels(Opened(items, {}))._replace(reader=as_vectors(vectors))
    if not data.exists():
        raise FileNotFoundError(f"{data} does not exist")
    if data.is_dir():
        paths, names, parts = list_folder(data, splits)
        columns = {key: values for key, values in [("group", names), (SPLIT, parts)] if values}
        return _files(data, data, paths, columns)
    if data.suffix.lower() in (".csv", ".tsv"):
        return _table(data, path_columns)
    if data.suffix.lower() != ".npz":
        raise ValueError(f"{data} is not a folder, a .csv file, an .npz file or an image")
    return _archive(data, path_columns)


def _names_files(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return data.ndim == 1 and len(data) > 0 and is_path(data[0])
    return isinstance(data, list | tuple) and len(data) > 0 and is_path(data[0])


def _is_plain_image_folder(data: Any) -> bool:
    """Its loader would drop transparency and all but 8 bits, so we read its files ourselves."""
    module = sys.modules.get("torchvision.datasets.folder")
    if module is None or type(data) is not module.ImageFolder:
        return False
    return data.loader is module.default_loader and not (data.transform or data.target_transform)


def _files(origin: Path, root: Path, paths: list[str], columns: dict) -> Opened:
    files = [os.path.join(root, as_path(p) if p.startswith("~/") else p) for p in paths]
    return Opened(readers.Files(files), columns, Cache(origin, files), paths)


def _table(file: Path, path_columns: Sequence[str]) -> Opened:
    table = read_table(file, path_columns or ["path"])
    columns = {
        name: [canonical(cell).replace("\xa0", " ") for cell in cells]
        for name, cells in table.columns.items()
    }
    marks = list(numerals.marks_shown({cell for cells in columns.values() for cell in cells}))
    # Spreadsheets write semicolons where the comma is the decimal mark.
    marks = marks or [","] * (table.delimiter == ";" and _has_commas(columns))
    opened = _files(file, file.parent, table.paths, columns)
    return opened._replace(decimal_mark=marks[0] if len(marks) == 1 else None)


def _has_commas(columns: dict[str, list[str]]) -> bool:
    cells = {cell for cells in columns.values() for cell in cells if "," in cell}
    return bool(np.isfinite(numerals.as_numbers(cells, ",")).any())


def _archive(path: Path, path_columns: Sequence[str]) -> Opened:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if (main := next((name for name in ARRAY_NAMES if name in archive), None)) is None:
            raise ValueError(f"there is no array 'images' or 'vectors', only {archive.files}")
        flat = len(readers.Npz.header(path, main)[0]) == 2
        reader, columns = as_vectors(archive[main]) if flat else readers.Npz(path, main), {}
        for name in (name for name in archive if name != main):
            try:
                array = archive[name]
            except ValueError:  # only a pickle could restore it
                message = f"{name!r} holds Python objects; save numbers, or text by .astype(str)"
                if name == "groups":
                    raise ValueError(message) from None
                warnings.warn(f"in {path}, left out: {message}", stacklevel=1)
                continue
            if name == "groups" or (array.ndim in (1, 2) and len(array) == len(reader)):
                columns[name] = array
    named = next((name for name in [*path_columns, "paths"] if name in columns), None)
    if path_columns and "path" not in path_columns and named not in path_columns:
        raise ValueError(f"there is no array {path_columns[0]!r} of paths, only {list(columns)}")
    paths = None if named is None else columns.pop(named).astype(str).tolist()
    return Opened(reader, columns, Cache(path, [str(path)]), paths, group_column="groups")


def with_labels(opened: Opened) -> Opened:
    """Add the labels that a Dataset's items were seen to have, once all have been read."""
    reader = opened.reader
    assert isinstance(reader, readers.Items)
    columns = {
        key: [values.get(position) for position in range(reader.count)]
        for key, values in reader.labels.items()
    }
    positions = [key for key in reader.extras if isinstance(key, int)]
    if len(positions) > 1:  # even a part that is no single value may hold the group
        columns = {key: [None] * reader.count for key in sorted(positions)} | columns
    return opened._replace(
        columns=columns,
        of_items=True,
        group_column=positions[0] if len(positions) == 1 else "group",
    )
