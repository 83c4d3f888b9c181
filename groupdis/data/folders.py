"""Which images a folder holds, with their groups and, if it has one, their split."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from groupdis import _files
from groupdis.data.decoding import SUFFIXES

_STRAY = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir", ".ipynb_checkpoints"}
_STRAY |= {_files.LOCK}
_TRAINING, _TEST = {"train", "training"}, {"test", "testing"}
_HELD_OUT = _TEST | {"val", "valid", "validation", "dev", "eval", "holdout", "heldout"}


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def is_training(part: str) -> bool:
    return bool(_words(part) & _TRAINING)


def is_held_out(part: str) -> bool:
    return bool(_words(part) & _HELD_OUT)


def list_folder(
    root: Path, splits: bool = True
) -> tuple[list[str], list[str] | None, list[str] | None]:
    """Return each image's path from `root`, its group or "", and its part of the split.

    The group is the subfolder that the image lies in, at whatever depth. If the subfolders have
    names like train and test, they are the split, and the groups are the folders below them.
    """
    skipped: list[str] = []
    paths = list(_walk(root, "", skipped, {root.resolve()}))
    if not paths:
        others = f", only {some(skipped)}" if skipped else ""
        raise ValueError(f"{root} has no PNG, JPEG, PGM, BMP, GIF, TIFF or WebP images{others}")
    if skipped:
        warnings.warn(
            f"in {root}, left out as hidden, a run or no image: {some(skipped)}", stacklevel=1
        )
    groups, parts = _first_folders(paths), None
    if splits and _is_split(root, set(groups)):
        parts, groups = groups, _first_folders(path.partition("/")[2] for path in paths)
    return paths, groups if any(groups) else None, parts


def _first_folders(paths: Iterable[str]) -> list[str]:
    return [canonical(path.partition("/")[0]) if "/" in path else "" for path in paths]


def _is_split(root: Path, folders: set[str]) -> bool:
    """One such name among others is a group: there are people called Val, and toy trains."""
    named = folders - {""}
    training, held = set(filter(is_training, named)), set(filter(is_held_out, named))
    if training and held and training | held == named and not training & held:
        return True  # such as seg_train and seg_test
    parts = {name for name in named if name.lower() in _TRAINING | _HELD_OUT}
    if not {name.lower() for name in parts} & (_TRAINING | _TEST):
        return False
    if len(parts) > 1 and (others := sorted(named - parts)):
        raise ValueError(
            f"in {root}, {some(sorted(parts))} look like a split, but {some(others)} like groups. "
            "Move the latter away or into a part of the split, or list the images in a CSV file."
        )
    return named == parts


def _walk(root: Path, prefix: str, skipped: list[str], above: set[Path]) -> Iterator[str]:
    with os.scandir(root / prefix) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    # The figures of a run or a report are no data.
    ours = any(entry.name in (_files.CONFIG, _files.REPORT) for entry in entries)
    ours = ours and _files.holds_results(root / prefix)
    if ours and prefix:
        skipped.append(prefix.rstrip("/"))
        return
    for entry in entries:
        name = entry.name.lower()
        if name in _STRAY or name.startswith("._") or (ours and _files.is_ours(Path(entry.path))):
            continue
        if name.startswith("."):
            skipped.append(prefix + entry.name)
        elif entry.is_dir():
            if (real := Path(entry.path).resolve()) not in above:  # a link may lead back up
                yield from _walk(root, f"{prefix}{entry.name}/", skipped, above | {real})
        elif os.path.splitext(name)[1] in SUFFIXES:
            yield prefix + entry.name
        else:
            skipped.append(prefix + entry.name)


def require_apart(out: Path, data: Path) -> None:
    """Results must not go into a group's folder, which would from then on be left out."""
    inside = data.is_dir() and out.is_dir() and data.resolve() in out.resolve().parents
    if inside and not _files.holds_results(out) and next(_walk(out, "", [], set()), None):
        raise ValueError(f"{out} holds images of {data}; choose another folder for the results")


def some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def canonical(name: str) -> str:
    """macOS spells an accent as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)
