"""From image files and arrays to uint8 pixels (C, H, W) of one shape, the same way every time."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

Shape = tuple[int, int, int]  # channels, height, width

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".pgm", ".ppm", ".pbm", ".pnm", ".bmp"}
SUFFIXES |= {".gif", ".tif", ".tiff", ".webp"}


def open_image(path: Path | str, needed: int) -> Image.Image:
    """Return the upright picture in mode L or RGB.

    A large JPEG is reduced while it is decoded, but to no less than twice `needed` pixels a side.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about metadata, and about sizes refused below
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                image.draft(None, (2 * needed, 2 * needed))
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
                picture = plain(image)
                # A camera's MPO is a JPEG with a preview attached.
                several = image.format != "MPO" and getattr(image, "is_animated", False)
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"{path} is damaged, or not a PNG, JPEG, PGM, BMP, GIF, TIFF or WebP image"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read the image {path}: {reason}") from None
    if several:
        warnings.warn(f"{path} has several frames, and only the first is used", stacklevel=1)
    return picture


def plain(image: Image.Image) -> Image.Image:
    """Return `image` in mode L or RGB. What is transparent lies on white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return Image.fromarray(as_bytes(np.asarray(image).astype(np.uint16)))
    if image.mode in ("I", "F"):
        return Image.fromarray(as_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Scale pixel values to uint8 by their type. Their range is checked, and never guessed."""
    kind, size = values.dtype.kind, values.dtype.itemsize
    if kind == "u" and size <= 2:
        return values if size == 1 else ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if kind not in "fb":
        raise ValueError(f"pixels must be uint8, uint16 or floats in [0, 1], got {values.dtype}")
    low, high = values.min(), values.max()
    if np.isnan(low):
        raise ValueError("some pixels are NaN")
    if low < -1e-3 or high > 1 + 1e-3:  # resampling may overshoot by a rounding
        raise ValueError(f"float pixels must lie in [0, 1], got values from {low:g} to {high:g}")
    return np.rint(values.astype(np.float32) * 255).astype(np.uint8)


def channels_first(arrays: np.ndarray) -> np.ndarray:
    """View (N, H, W), (N, C, H, W) or (N, H, W, C) as (N, C, H, W)."""
    shape = arrays.shape
    if arrays.ndim == 3:
        arrays = arrays[:, None]
    elif arrays.ndim == 4 and shape[1] not in (1, 3, 4):
        arrays = arrays.transpose(0, 3, 1, 2)
    if arrays.ndim != 4 or arrays.shape[1] not in (1, 3, 4) or not arrays.size:
        raise ValueError(
            "images must have shape (N, H, W), (N, C, H, W) or (N, H, W, C), with 1, 3 or 4 "
            f"channels, and not be empty, got {shape}"
        )
    return arrays


def from_array(pixels: np.ndarray) -> Image.Image:
    """Return uint8 (C, H, W) as `open_image` would return a file of it."""
    return plain(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)))


def has_color(image: Image.Image) -> bool:
    pixels = np.asarray(image)
    return pixels.ndim == 3 and bool((pixels[..., 1:] != pixels[..., :1]).any())


def fitted(image: Image.Image, shape: Shape) -> np.ndarray:
    """Return the largest centred part of `image` that has the proportions of `shape`, resized."""
    channels, height, width = shape
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"))
    return pixels[None] if channels == 1 else pixels.transpose(2, 0, 1)
