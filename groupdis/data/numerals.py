"""Numbers as spreadsheets write them: 1,234.5 and 1.234,5, 12%, (3.50) and 4 €."""

import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

MARKS = ".", ","
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<gap>[{other}'\N{{RIGHT SINGLE QUOTATION MARK}} ])"
        rf"(\d{{2,3}}(?P=gap))*\d{{3}}|\d*)([{mark}](?P<part>\d*))?(?P<power>[eE][-+]?\d+)?"
    )
    for mark, other in (MARKS, MARKS[::-1])
}


def as_number(text: str, mark: str = ".") -> float:
    """Return NaN unless `text` is a number with this decimal mark."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    # A unit says nothing of the value, but for a percentage.
    text = "".join(c for c in text if c != "°" and unicodedata.category(c) != "Sc").strip()
    scale = 1.0
    if text.startswith("(") and text.endswith(")"):  # an accountant's minus
        text, scale = text[1:-1].strip(), -1.0
    if text.endswith("%"):
        text, scale = text[:-1].strip(), scale / 100
    if text.startswith(("-", "+")):
        text, scale = text[1:].strip(), -scale if text[0] == "-" else scale
    found = _DIGITS[mark].fullmatch(text)
    if not found or not (found["whole"] or found["part"]):
        return math.nan
    whole = re.sub(r"\D", "", found["whole"])
    return scale * float(f"{whole or 0}.{found['part'] or 0}{found['power'] or ''}")


def as_numbers(texts: Iterable[str], mark: str) -> np.ndarray:
    return np.array([as_number(text, mark) for text in texts], np.float64)


def marks_shown(texts: Iterable[str]) -> dict[str, str]:
    """Return each decimal mark that some text can only be read with, and such a text."""
    shown: dict[str, str] = {}
    for text in texts:
        if any(mark in text for mark in MARKS):
            fitting = [mark for mark in MARKS if not math.isnan(as_number(text, mark))]
            if len(fitting) == 1:
                shown.setdefault(fitting[0], text)
    return shown


def read_numbers(name: str, texts: list[str], usual_mark: str | None = None) -> np.ndarray:
    """Read a column's distinct texts with the one decimal mark that they allow.

    Where both would do, as in 1,234, it is `usual_mark`: that of the rest of the table.
    """
    shown = marks_shown(texts)
    if len(shown) > 1:
        raise ValueError(
            f"the column {name!r} has both a decimal point, in {shown['.']!r}, and a decimal "
            f"comma, in {shown[',']!r}. Use one, or {advice(name, 'classes')}."
        )
    mark = next(iter(shown), usual_mark)
    numbers = as_numbers(texts, mark or ".")
    doubtful = [t for t, n in zip(texts, numbers, strict=True) if "," in t and not math.isnan(n)]
    if mark is None and doubtful:
        raise ValueError(
            f"in the column {name!r}, the comma in {doubtful[0]!r} may mark decimals or thousands. "
            f"Save numbers without thousands separators and with a decimal point, or "
            f"{advice(name, 'classes')}."
        )
    return numbers


def advice(name: str, kind: str) -> str:
    return f"declare it by --factor {name}={kind} (kinds= in Python)"
