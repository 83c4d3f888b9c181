"""The one way that groupdis writes: never over another's file, and whole or not at all."""

import base64
import io
import json
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

CONFIG, METRICS, REPORT = "config.json", "metrics.json", "report.html"
WRITER = "groupdis"
PARTIAL, LOCK = f".{WRITER}-partial", f".{WRITER}-lock"

PathLike = str | os.PathLike

# How each kind of file that we write begins.
_SIGNATURES = {
    ".json": rb'\A\{\s*("written_by": "groupdis"|"format": \d+,\s*"model": "\w+",\s*"arguments")',
    ".html": rb"\A<!doctype html>.{0,300}<title>groupdis report: ",
    ".png": rb"tEXtSoftware\x00groupdis",
    ".jpg": rb"\xff\xfe\x00.groupdis",
    ".csv": rb'\A"path",("group",)?("(instance|group|z)_\d+",?)+\r\n',
    ".onnx": rb"\A\x08.\x12\x08groupdis",
    ".safetensors": rb'"crc32":"[0-9a-f]{8}"',
}
_SIGNATURES[".jpeg"] = _SIGNATURES[".jpg"]
_SCORES_OF_FORMAT_1 = rb'\A\{\s*("losses": \{\s*"step"|"verdicts")'


def as_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))


def _matches(path: Path, signature: bytes | None) -> bool:
    if signature is None or not path.is_file():
        return False
    with path.open("rb") as file:
        return re.search(signature, file.read(1 << 16), re.DOTALL) is not None


def is_ours(path: Path) -> bool:
    """Say whether `path` is a file that groupdis wrote."""
    suffix = path.suffix.lower()
    if _matches(path, _SIGNATURES.get(suffix)):
        return True
    if suffix == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return archive.comment == WRITER.encode()
    # Runs of format 1 did not sign their scores and figures, but the files beside them tell.
    if path.name == METRICS:
        return _matches(path, _SCORES_OF_FORMAT_1) and holds_results(path.parent)
    page = path.with_name(REPORT)
    if suffix == ".png" and path.is_file() and is_ours(page):
        return b'base64,%s"' % base64.b64encode(path.read_bytes()) in page.read_bytes()
    return False


def holds_results(folder: Path) -> bool:
    """Say whether `folder` is a run or holds a report."""
    return is_ours(folder / CONFIG) or is_ours(folder / REPORT)


def require_ours(paths: Iterable[Path]) -> None:
    """Raise unless each of `paths` is free, empty or ours."""
    for path in paths:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or is_ours(path))):
            raise FileExistsError(
                f"{path} exists, and groupdis did not write it. Choose another place, or move it "
                "away. Every command but train also takes --overwrite (overwrite=True in Python)."
            )


@contextmanager
def replacing(path: Path, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Give a file that becomes `path` if the block ends well."""
    require_ours([] if overwrite else [path])
    target = path.resolve()  # a link stays one
    partial = target.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with partial.open("xb+") as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_files(contents: dict[Path, bytes], overwrite: bool = False) -> None:
    """Replace the files in their order, once all of them are on the disk."""
    with ExitStack() as stack:
        for path, content in reversed(contents.items()):
            file = stack.enter_context(replacing(path, overwrite))
            file.write(content)
            file.flush()


def signed_json(value: dict[str, Any]) -> bytes:
    return as_json({"written_by": WRITER} | value)


def as_json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, default=lambda array: array.tolist()) + "\n").encode()


def signed_picture(picture: Any, suffix: str = ".png", dpi: int = 90) -> bytes:
    """Encode a Pillow image as PNG or JPEG, or a Matplotlib figure as PNG."""
    from PIL.PngImagePlugin import PngInfo

    content = io.BytesIO()
    if hasattr(picture, "savefig"):
        picture.savefig(content, format="png", dpi=dpi, metadata={"Software": WRITER})
    elif suffix.lower() == ".png":
        (notes := PngInfo()).add_text("Software", WRITER)
        picture.save(content, "png", pnginfo=notes)
    else:
        picture.save(content, "jpeg", comment=WRITER)
    return content.getvalue()


def write_picture(path: Path, picture: Any, overwrite: bool = False, dpi: int = 100) -> None:
    write_files({path: signed_picture(picture, path.suffix, dpi)}, overwrite)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other threads and processes from writing a run, which need not exist yet.

    The holder may lock it again. The lock ends with its process, however that ends.
    """
    from filelock import FileLock, Timeout

    made = [path for path in (folder, *folder.parents) if not path.exists()]
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but a folder is needed")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"{folder} is in use: another process is writing to it") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            (folder / LOCK).unlink(missing_ok=True)
        lock.release()
        for path in made:
            with suppress(OSError):  # it stays if anything was written
                path.rmdir()
