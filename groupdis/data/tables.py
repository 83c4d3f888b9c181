"""The columns of a CSV file, as text. Every row is read, or an error names its line."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from groupdis.data.decoding import SUFFIXES

_NAMES_AN_IMAGE = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
_MOST_TITLE_LINES = 20


class Table(NamedTuple):
    columns: dict[str, list[str]]  # by heading, in lower case
    paths: list[str]
    path_column: str
    delimiter: str


def read_table(file: Path, path_columns: Sequence[str]) -> Table:
    """The paths are in the first of `path_columns` that the file has."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error}); save it as 'CSV UTF-8'") from None
    above, delimiter, path_column = _headings(file, text, path_columns)
    (_, header), *rows = _rows(file, text.split("\n", above)[-1], delimiter, above)
    if not rows:
        raise ValueError(f"{file} lists no images")
    names = [name.casefold() for name in header]
    for name in names:
        if name and names.count(name) > 1:
            raise ValueError(f"{file} has more than one column called {name!r}")
    width = max(i for i, name in enumerate(names) if name) + 1
    if short := [line for line, cells in rows if len(cells) < width]:
        warnings.warn(
            f"{file}, line {short[0]}: there are fewer cells than headings, so the last columns "
            f"count as empty ({len(short):,} such lines in all)",
            stacklevel=1,
        )
    for line, cells in rows:
        if any(cells[width:]):
            raise ValueError(f"{file}, line {line}: {len(cells)} cells under {width} headings")
        cells += [""] * (width - len(cells))
        if not cells[names.index(path_column)]:
            raise ValueError(f"{file}, line {line}: the path is empty")
    columns = {name: [cells[i] for _, cells in rows] for i, name in enumerate(names) if name}
    paths = [path.replace("\\", "/") for path in columns.pop(path_column)]
    return Table(columns, paths, path_column, delimiter)


def _headings(file: Path, text: str, path_columns: Sequence[str]) -> tuple[int, str, str]:
    """Return how many lines, such as a title, stand above them, the delimiter and the paths'."""
    for above, line in enumerate(text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]):
        for delimiter in sorted(",;\t", key=line.count, reverse=True):
            cells = {cell.strip().strip('"').strip().casefold() for cell in line.split(delimiter)}
            for name in map(str.casefold, path_columns):
                if name in cells:
                    return above, delimiter, name
        if _NAMES_AN_IMAGE.search(line):  # that is a row, and no title
            break
    first = text.strip().partition("\n")[0][:80]
    raise ValueError(
        f"{file} has no column called {path_columns[0]!r}; it starts with {first!r}. "
        "--path-column (path_column= in Python) names another."
    )


def _holds_rows(row: list[str], delimiter: str) -> bool:
    """Say whether a cell of several lines names an image or, where none is, has a row's cells."""
    long = [cell for cell in row if "\n" in cell]
    if any(map(_NAMES_AN_IMAGE.search, row)):
        return any(map(_NAMES_AN_IMAGE.search, long))
    return any(cell.count(delimiter) >= len(row) - 1 for cell in long)


def _rows(file: Path, text: str, delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for row in reader:
            # Two stray quotes make one well-formed cell of all the rows between them.
            spans = above + reader.line_num > line
            if spans and _holds_rows(row, delimiter):
                raise csv.Error(
                    f"a cell runs on to line {above + reader.line_num}, over other rows"
                )
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{file}, line {line}: {error}. Is a quote left open? "
            'Inside a quoted cell, a quote is written as "".'
        ) from None
