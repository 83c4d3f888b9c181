"""Which images a folder or a CSV file names, with their groups and factors."""

import csv
import io
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from groupdis.data.pixels import SUFFIXES

_STRAY = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir", ".ipynb_checkpoints"}


class Listing(NamedTuple):
    root: Path
    paths: list[str]  # from the root
    groups: list[str] | None  # "" for an image that has none
    columns: dict[str, list[str]]


def list_folder(root: Path) -> Listing:
    """An image's group is the subfolder of `root` that it lies in, at whatever depth."""
    skipped: list[str] = []
    paths = list(_walk(root, "", skipped, {root.resolve()}))
    if not paths:
        others = f", only {_some(skipped)}" if skipped else ""
        raise ValueError(f"{root} has no PNG, JPEG, PGM, BMP, GIF, TIFF or WebP images{others}")
    if skipped:
        warnings.warn(
            f"in {root}, left out as hidden, a run or no image: {_some(skipped)}", stacklevel=1
        )
    groups = [_canonical(path.partition("/")[0]) if "/" in path else "" for path in paths]
    return Listing(root, paths, groups if any(groups) else None, {})


def _walk(root: Path, prefix: str, skipped: list[str], above: set[Path]) -> Iterator[str]:
    with os.scandir(root / prefix) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        name = entry.name.lower()
        if name in _STRAY or name.startswith("._"):
            continue
        if name.startswith(".") or (entry.is_dir() and _is_ours(entry.path)):
            skipped.append(prefix + entry.name)
        elif entry.is_dir():
            if (real := Path(entry.path).resolve()) not in above:  # a link may lead back up
                yield from _walk(root, f"{prefix}{entry.name}/", skipped, above | {real})
        elif os.path.splitext(name)[1] in SUFFIXES:
            yield prefix + entry.name
        else:
            skipped.append(prefix + entry.name)


def _is_ours(folder: str) -> bool:
    """The figures of a run or a report are no data."""
    return os.path.exists(f"{folder}/metrics.json") and any(
        os.path.exists(f"{folder}/{name}") for name in ("report.html", "model.safetensors")
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _canonical(name: str) -> str:
    """macOS spells an accent as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def list_csv(file: Path) -> Listing:
    """Paths start from the file's folder. Columns besides `path` and `group` are factors."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error}); save it as 'CSV UTF-8'") from None
    try:
        delimiter, header, rows = _table(file, text)
    except csv.Error as error:
        raise ValueError(f"{file} is not a well-formed CSV file: {error}") from None
    if not rows:
        raise ValueError(f"{file} lists no images")
    names = [name.casefold() for name in header]
    for name in names:
        if name and names.count(name) > 1:
            raise ValueError(f"{file} has more than one column called {name!r}")
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise ValueError(f"{file}, line {line}: {len(cells)} cells under {len(names)} headings")
        cells += [""] * (len(names) - len(cells))
        if not cells[names.index("path")]:
            raise ValueError(f"{file}, line {line}: the path is empty")
    columns = {name: [cells[i] for _, cells in rows] for i, name in enumerate(names) if name}
    paths = [path.replace("\\", "/") for path in columns.pop("path")]
    groups = list(map(_canonical, columns.pop("group"))) if "group" in columns else None
    if delimiter == ";":  # which spreadsheets write where the comma is the decimal mark
        columns = {name: [c.replace(",", ".") for c in cells] for name, cells in columns.items()}
    return Listing(file.parent, paths, groups, columns)


def _table(file: Path, text: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """Return the delimiter, the headings, and the rows below them with their line numbers."""

    def rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return ((line, cells) for line, cells in stripped if any(cells))

    # A title may stand above the headings.
    for line, content in enumerate(text.split("\n", 20)[:20], start=1):
        for delimiter in sorted(",;\t", key=content.count, reverse=True):
            for _, header in rows(content, delimiter):
                if "path" in map(str.casefold, header):
                    return delimiter, header, [r for r in rows(text, delimiter) if r[0] > line]
    first = text.strip().partition("\n")[0][:80]
    raise ValueError(f"{file} has no column called 'path'; it starts with {first!r}")
