"""All that we take from a picture's metadata is its orientation, and none of it may stop a read."""

import struct

import numpy as np
from PIL import ExifTags, Image

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_EXIF, _ADOBE, _COMMENT, _SCAN = 0xE1, 0xEE, 0xFE, 0xDA  # of JPEG's markers


def orientation(image: Image.Image) -> int:
    """Return EXIF's number for how the picture lies: 1 if it is upright, or the tag unreadable."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises whatever the junk leads to
        return 1


def turned(values: np.ndarray, number: int) -> np.ndarray:
    """View values (..., H, W), which lie as EXIF's `number` says, upright."""
    values = values.swapaxes(-1, -2) if number in (5, 6, 7, 8) else values
    return values[
        ..., :: -1 if number in (3, 4, 7, 8) else 1, :: -1 if number in (2, 3, 6, 7) else 1
    ]


def stripped(content: bytes) -> tuple[bytes, bytes]:
    """Return a PNG or JPEG file with only what its pixels need, and its EXIF block."""
    exif = b""
    if content.startswith(_PNG):
        kept, at = [_PNG], len(_PNG)
        while at + 8 <= len(content):
            length, kind = struct.unpack_from(">I4s", content, at)
            if kind[:1].isupper() or kind == b"tRNS":  # a capital marks a chunk as critical
                kept.append(content[at : at + 12 + length])
            exif = content[at + 8 : at + 8 + length] if kind == b"eXIf" else exif
            at += 12 + length
        return b"".join(kept), exif
    if not content.startswith(_JPEG):
        return content, exif
    kept, at = [_JPEG], len(_JPEG)
    while at + 4 <= len(content) and content[at] == 0xFF and content[at + 1] != _SCAN:
        marker, length = struct.unpack_from(">xBH", content, at)
        segment = content[at : at + 2 + length]
        # Adobe's segment names the colour space.
        if marker == _ADOBE or not (0xE0 <= marker <= 0xEF or marker == _COMMENT):
            kept.append(segment)
        exif = exif or (segment[4:] if marker == _EXIF and segment[4:8] == b"Exif" else b"")
        at += 2 + length
    return b"".join([*kept, content[at:]]), exif
