"""How a data set's pictures become the uint8 images (C, H, W) that a model sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from PIL import Image, ImageOps

from groupdis.data import metadata
from groupdis.data.decoding import Picture, rescaled

Shape = tuple[int, int, int]  # channels, height, width

FITS = ("auto", "crop", "pad")
BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}
MOST_LOST = Fraction(1, 3)  # of an image: to a crop, to the background, or beyond the scale
MOST_PIXELS = 1024 * 1024


@dataclass(frozen=True)
class Preparation:
    """Chosen once for a data set, saved with its run, and then applied to every image for it."""

    channels: int
    height: int
    width: int
    fit: str = "auto"  # for other proportions. "auto" crops unless over a third would be lost.
    bits: int | None = None  # that integers wider than a byte use; None is all that they have
    signed: bool = False  # signed integers have black below zero
    background: str = "white"  # behind what is transparent
    upright: bool = True  # a picture is turned as its orientation tag says
    format_1: bool = False  # Pillow decodes every file, and an array's fourth channel is alpha

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n >= 1 for n in self.shape):
            raise ValueError(f"channels and size must be whole numbers from 1 up, got {self.shape}")
        if self.fit not in FITS:
            raise ValueError(f"fit must be one of {FITS}, got {self.fit!r}")
        if self.background not in BACKGROUNDS:
            raise ValueError(f"background must be one of {[*BACKGROUNDS]}, got {self.background!r}")
        if self.bits not in (None, *range(1, 65)):
            raise ValueError(f"bits must be a whole number from 1 to 64, got {self.bits!r}")

    @classmethod
    def of_shape(cls, shape: Sequence[int]) -> "Preparation":
        channels, height, width = shape
        return cls(channels, height, width)

    @classmethod
    def of_format_1(cls, shape: Sequence[int]) -> "Preparation":
        return replace(cls.of_shape(shape), fit="crop", bits=16, format_1=True)

    @property
    def shape(self) -> Shape:
        return self.channels, self.height, self.width

    def describe_shape(self) -> str:
        kind = {1: "grey", 3: "colour"}.get(self.channels, f"{self.channels} channels")
        return f"{kind} of height {self.height} and width {self.width}"

    def describe(self) -> str:
        fit = {"crop": "cropped", "pad": "padded"}.get(
            self.fit, "cropped, or padded if over a third would be lost"
        )
        parts = [self.describe_shape(), f"other proportions are {fit}"]
        parts += [f"wide integers span {self.describe_scale()}"] if self.bits else []
        parts += [f"what is transparent lies on {self.background}"]
        return "; ".join(
            [*parts, f"orientation tags are {'applied' if self.upright else 'ignored'}"]
        )

    def describe_scale(self) -> str:
        assert self.bits is not None
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return f"{self.bits} bits, from {lowest} to {lowest + 2**self.bits - 1}"

    def fit_for(self, height: int, width: int) -> str | None:
        """Return "crop" or "pad" for an upright picture of this size, or None if it fits."""
        scale = min(self.height / height, self.width / width)
        if scaled(height, width, scale) == (self.height, self.width):
            return None
        narrow, wide = sorted([height * self.width, width * self.height])
        if self.fit != "auto":
            return self.fit
        return "pad" if wide - narrow > MOST_LOST * wide else "crop"

    def size_of(self, picture: Picture) -> tuple[int, int]:
        height, width = picture.size
        return (
            (width, height)
            if self.upright and picture.orientation in (5, 6, 7, 8)
            else (height, width)
        )

    def apply(self, picture: Picture) -> np.ndarray:
        """Return uint8 (..., C, H, W)."""
        values, alpha = self._as_bytes(picture), picture.alpha
        if values.shape[-3:] == self.shape and alpha is None and picture.orientation == 1:
            return values
        if values.ndim == 4:
            return np.stack([self.apply(Picture(one, picture.size)) for one in values])
        if self.format_1 and len(values) == 4:
            values, alpha = values[:3], values[3]
        if len(values) != self.channels and not {len(values), self.channels} <= {1, 3}:
            raise ValueError(
                f"its {len(values)} channels cannot be made into {self.channels}: "
                "only grey and RGB are converted"
            )
        if alpha is not None:
            values = self._on_background(values, alpha)
        if self.upright:
            values = metadata.turned(values, picture.orientation)
        fit = self.fit_for(*self.size_of(picture))
        if len(values) not in (1, 3):
            return np.stack([self._fitted(Image.fromarray(plane), fit) for plane in values])
        image = Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
        fitted = self._fitted(image, fit, "L" if self.channels == 1 else "RGB")
        return np.atleast_3d(fitted).transpose(2, 0, 1)

    def _as_bytes(self, picture: Picture) -> np.ndarray:
        values = picture.values
        if values.dtype != np.uint8:
            bits = min(self.bits or 64, 8 * values.itemsize)
            signed = values.dtype.kind == "i" and (self.signed or self.bits is None)
            values = rescaled(values, -(2 ** (bits - 1)) if signed else 0, bits)
        return 255 - values if picture.inverted else values

    def _on_background(self, values: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        front = Image.fromarray(np.dstack([*np.broadcast_to(values, (3, *alpha.shape)), alpha]))
        back = Image.new("RGBA", front.size, (BACKGROUNDS[self.background],) * 3)
        return np.asarray(Image.alpha_composite(back, front)).transpose(2, 0, 1)[:3]

    def _fitted(self, image: Image.Image, fit: str | None, mode: str = "L") -> np.ndarray:
        size = self.width, self.height
        if fit != "pad":
            # Format 1 cropped even where the proportions differ only by rounding.
            whole = fit is None and not self.format_1
            resize = Image.Image.resize if whole else ImageOps.fit
            image = image if image.size == size else resize(image, size, Image.Resampling.BICUBIC)
            return np.asarray(image.convert(mode))
        scale = min(self.height / image.height, self.width / image.width)
        height, width = scaled(image.height, image.width, scale)
        inner = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC).convert(mode))
        # The median of its own edge sets the picture off less than any fixed colour would.
        edge = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
        padded = np.empty((self.height, self.width, *inner.shape[2:]), np.uint8)
        padded[:] = np.median(edge, axis=0)
        top, left = (self.height - height) // 2, (self.width - width) // 2
        padded[top : top + height, left : left + width] = inner
        return padded


def scaled(height: int, width: int, scale: float) -> tuple[int, int]:
    return max(1, round(height * scale)), max(1, round(width * scale))
