"""From files, Pillow's images and arrays to the values that they hold, with no choice made yet."""

import io
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from groupdis._files import WRITER
from groupdis.data import metadata

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".pgm", ".ppm", ".pbm", ".pnm", ".bmp"}
SUFFIXES |= {".gif", ".tif", ".tiff", ".webp"}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PHOTOMETRIC, _ORIENTATION = 262, 274  # TIFF's tags
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_USUAL_CHANNELS = (1, 3, 4)


class Picture(NamedTuple):
    """One image, or a run of an array's images. Integers wider than a byte still need a scale."""

    values: np.ndarray  # integers (..., C, H, W)
    size: tuple[int, int]  # height and width as stored; a large JPEG is decoded smaller
    alpha: np.ndarray | None = None  # uint8 (H, W), unless all is opaque
    orientation: int = 1
    inverted: bool = False  # zero is white
    frames: bool = False  # the file has more than this one
    ours: bool = False  # groupdis drew it


def from_file(path: str, needed: int, by_pillow: bool = False) -> Picture:
    """A large JPEG is reduced while it is decoded, but to no less than twice `needed` a side.

    Pillow keeps 8 bits of a colour, and overlooks some of a TIFF's tags. Unless `by_pillow` asks
    for that, such files go to other decoders.
    """
    try:
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")  # about metadata, and about sizes that we refuse
            is_tiff = file.peek(4)[:4] in _TIFF_STARTS
            if is_tiff and not by_pillow and (picture := _from_tiff(file)):
                return picture
            try:
                return _decoded(Image.open(file, formats=_FORMATS), path, needed, by_pillow)
            except Image.DecompressionBombError:
                raise
            except Exception:  # it may be only the metadata
                content, exif = metadata.stripped(Path(path).read_bytes())
                image = Image.open(io.BytesIO(content), formats=_FORMATS)
                image.info["exif"] = exif
                return _decoded(image, path, needed, by_pillow)
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"{path} is damaged, or not a PNG, JPEG, PGM, BMP, GIF, TIFF or WebP image "
            "of a supported kind"
        ) from None
    except Exception as error:  # each decoder has errors of its own
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ValueError(f"cannot read the image {path}: {reason}") from None


def _require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decoded(image: Any, path: str, needed: int, by_pillow: bool) -> Picture:
    size = image.height, image.width
    _require_size(*size)
    if (deep := None if by_pillow else _deep_colours(image, path)) is not None:
        return deep._replace(orientation=metadata.orientation(image))
    image.draft(None, (2 * needed, 2 * needed))
    picture = from_pillow(image, by_pillow)
    # A camera's MPO is a JPEG with a preview attached.
    frames = image.format != "MPO" and getattr(image, "is_animated", False)
    signer = image.info.get("Software") or image.info.get("comment")
    picture = picture._replace(frames=frames, ours=signer in (WRITER, WRITER.encode()))
    return picture._replace(size=size) if image.format in ("JPEG", "MPO") else picture


def _deep_colours(image: Any, path: str) -> Picture | None:
    """Decode a PNG or PPM file whose several channels have 16 bits each."""
    if image.format not in ("PNG", "PPM") or image.mode not in ("RGB", "RGBA"):
        return None
    decoder, _, offset, arguments = image.tile[0]
    if image.format == "PNG" and ";16" in arguments:
        from imagecodecs import png_decode

        values = png_decode(metadata.stripped(Path(path).read_bytes())[0]).transpose(2, 0, 1)
        return _with_alpha(values[:-1], values[-1]) if len(values) % 2 == 0 else from_array(values)
    if decoder == "ppm" and arguments[-1] == 65535:
        values = np.fromfile(path, ">u2", image.height * image.width * 3, offset=offset)
        return from_array(values.reshape(image.height, image.width, 3).transpose(2, 0, 1))
    return None


def _from_tiff(file: Any) -> Picture | None:
    """Read the first page as its tags say. Palettes, inks and few bits are left to Pillow."""
    from tifffile import EXTRASAMPLE, TiffFile

    with TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        kind, depth = page.tags.valueof(_PHOTOMETRIC, _BLACK_IS_ZERO), np.min(page.bitspersample)
        if kind not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or depth < 8:
            return None
        _require_size(page.imagelength, page.imagewidth)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0].transpose(0, 3, 1, 2)
        values, extra = planes.reshape(-1, *planes.shape[2:]), page.extrasamples
        number, frames = page.tags.valueof(_ORIENTATION, 1), len(tiff.pages) > 1
    if values.dtype.kind not in "iu":
        values = as_integers(values)
    elif depth < 8 * values.itemsize:  # packed, so the file states its own scale
        lowest = -(2 ** (int(depth) - 1)) if values.dtype.kind == "i" else 0
        values = rescaled(values, lowest, int(depth))
    picture = Picture(values, values.shape[1:])
    if len(values) in (2, 4) and len(extra) == 1 and extra[0] != EXTRASAMPLE.UNSPECIFIED:
        colours, alpha = values[:-1], values[-1]
        if extra[0] == EXTRASAMPLE.ASSOCALPHA:  # the colours are multiplied by it
            full = np.iinfo(values.dtype).max
            colours = np.rint(colours * (full / alpha.clip(1))).clip(max=full).astype(values.dtype)
        picture = _with_alpha(colours, alpha)
    return picture._replace(orientation=number, inverted=kind == _WHITE_IS_ZERO, frames=frames)


def _with_alpha(values: np.ndarray, alpha: np.ndarray) -> Picture:
    alpha = rescaled(alpha, 0, int(np.iinfo(alpha.dtype).max).bit_length())
    return Picture(values, alpha.shape, None if alpha.min() == 255 else alpha)


def from_pillow(image: Image.Image, by_pillow: bool = False) -> Picture:
    image.load()  # which turns a TIFF upright, and drops its tag
    number = metadata.orientation(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)[None]
        # Pillow inverts such a TIFF only if it has bytes.
        inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        values = as_integers(values) if image.mode == "F" else values
        values = values.astype(np.uint16) if image.format == "PPM" else values
        if by_pillow:
            return Picture(values, values.shape[1:], None, number)
        clear = values[0] == image.info.get("transparency", np.nan)
        alpha = np.where(clear, 0, 255).astype(np.uint8) if clear.any() else None
        return Picture(values, values.shape[1:], alpha, number, inverted)
    if image.has_transparency_data:
        values = np.asarray(image.convert("RGBA")).transpose(2, 0, 1)
        return _with_alpha(values[:3], values[3])._replace(orientation=number)
    mode = "L" if image.mode in ("1", "L") else "RGB"
    values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    return Picture(values.transpose(2, 0, 1), values.shape[:2], None, number)


def from_array(values: np.ndarray) -> Picture:
    """`values` is (..., C, H, W)."""
    return Picture(as_integers(values), (values.shape[-2], values.shape[-1]))


def as_integers(values: np.ndarray) -> np.ndarray:
    """Floats become bytes. Their range is checked, and never guessed."""
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return values
    if values.dtype.kind not in "fb":
        raise ValueError(f"pixels must be uint8, uint16 or floats in [0, 1], got {values.dtype}")
    low, high = values.min(), values.max()
    if np.isnan(low):
        raise ValueError("some pixels are NaN")
    require_unit_bounds(low, high)
    return np.rint(values.astype(np.float32) * 255).astype(np.uint8)


def require_unit_bounds(low: float, high: float) -> None:
    if not -1e-3 <= low <= high <= 1 + 1e-3:  # resampling may overshoot by a rounding
        raise ValueError(f"float pixels must lie in [0, 1], got values from {low:g} to {high:g}")


def rescaled(values: np.ndarray, lowest: int, bits: int) -> np.ndarray:
    """Map the 2^bits levels from `lowest` up onto bytes, and clip the rest."""
    if values.dtype == np.uint8 and (lowest, bits) == (0, 8):
        return values
    levels = (values.astype(np.float64) - lowest) * (255 / (2**bits - 1))
    return np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)


def channels_first(arrays: np.ndarray) -> np.ndarray:
    """View (N, H, W), (N, C, H, W) or (N, H, W, C) as (N, C, H, W)."""
    if arrays.ndim not in (3, 4) or not arrays.size:
        raise ValueError(
            "images must have shape (N, H, W), (N, C, H, W) or (N, H, W, C), and not be empty, "
            f"got {arrays.shape}"
        )
    if arrays.ndim == 3:
        return arrays[:, None]
    _, first, middle, last = arrays.shape
    if first in _USUAL_CHANNELS or last in _USUAL_CHANNELS:
        are_last = first not in _USUAL_CHANNELS
    else:  # the pictures are square, or else have fewer channels than pixels a side
        are_last = middle != last and (first == middle or last < first)
    return arrays.transpose(0, 3, 1, 2) if are_last else arrays
