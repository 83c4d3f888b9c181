"""Hashes and lists the C++ sources. The build reads this too, so it imports nothing of ours."""

import hashlib
from pathlib import Path


def source_hash(csrc: Path) -> str:
    """Return a short digest of the names and contents of the sources under `csrc`."""
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("[!.]*")):
        if path.suffix in {".h", ".cpp", ".cu"}:
            digest.update(path.relative_to(csrc).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def write_op_headers(csrc: Path, folder: Path) -> Path:
    """Write `folder`/op_headers.h, which includes each header that lies directly in csrc/ops.

    A file that is already right is left alone, so that it causes no rebuild.
    """
    names = sorted(path.name for path in csrc.glob("ops/[!.]*.h"))
    text = "".join(f'#include "ops/{name}"\n' for name in names)
    path = folder / "op_headers.h"
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path
