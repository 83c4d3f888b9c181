"""Identifies the C++ sources. The build reads this file too, so it imports nothing of ours."""

import hashlib
from pathlib import Path


def source_hash(csrc: Path) -> str:
    """Return a short digest of the names and contents of the sources under `csrc`."""
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("[!.]*")):
        if path.suffix in {".h", ".cpp", ".cu"}:
            digest.update(path.relative_to(csrc).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
