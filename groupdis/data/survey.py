"""What a data set's pictures are like, and the preparation that follows from it."""

import json
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from groupdis.data.decoding import Picture, rescaled
from groupdis.data.preparation import BACKGROUNDS, MOST_LOST, MOST_PIXELS, Preparation, scaled

LONGEST_DEFAULT_SIDE, _SHORTEST_REDUCED_SIDE = 64, 8
_DEPTHS = (8, 10, 12, 14, 16, 24, 32, 64)  # that cameras and scanners have
_FAINTEST = 24  # levels between a drawing and a background, under which it does not show
_DARK = 4  # unused bits of a scale, with which an image is nearly black
_GLANCE = 128  # pixels a side that a share is estimated from

# ("size", height, width), ("channels", count), ("color",), ("turned",), ("frames",), ("ours",),
# ("transparent",) and ("vanishes", background). Integers wider than a byte add ("negative",), and
# (kind, bits, signed) for the magnitude of the "peak", the "body" without its hot pixels, and the
# "bulk", which is two thirds of the values.
Fact = tuple[Any, ...]


class Survey:
    """Counts the images of which each fact is true, and remembers the first by name."""

    def __init__(self) -> None:
        self.counts: Counter[Fact] = Counter()
        self.first: dict[Fact, str] = {}

    def add(self, picture: Picture, name: str, preparation: Preparation) -> None:
        for fact in self._facts(picture, preparation):
            self.counts[fact] += prod(picture.values.shape[:-3])
            self.first.setdefault(fact, name)

    def merge(self, later: "Survey") -> None:
        self.counts.update(later.counts)
        for fact, name in later.first.items():
            self.first.setdefault(fact, name)

    def dumps(self) -> bytes:
        return json.dumps([[fact, n, self.first[fact]] for fact, n in self.counts.items()]).encode()

    @classmethod
    def loads(cls, text: bytes) -> "Survey":
        survey = cls()
        for fact, count, name in json.loads(text):
            survey.counts[tuple(fact)], survey.first[tuple(fact)] = count, name
        return survey

    def _facts(self, picture: Picture, preparation: Preparation) -> Iterator[Fact]:
        values = picture.values
        yield "size", *preparation.size_of(picture)
        yield "channels", values.shape[-3]
        if picture.orientation != 1:
            yield ("turned",)
        if picture.frames:
            yield ("frames",)
        if picture.ours:
            yield ("ours",)
        in_doubt = values.shape[-3] == 3 and ("color",) not in self.counts
        if in_doubt and (values[..., 1:, :, :] != values[..., :1, :, :]).any():
            yield ("color",)
        if values.dtype == np.uint8 and picture.alpha is None:
            return
        down, across = (slice(None, None, 1 + side // _GLANCE) for side in values.shape[-2:])
        glance = values[..., down, across]
        if values.dtype != np.uint8:
            low, signed = int(values.min()), values.dtype.kind == "i"
            peak = max(int(values.max()), ~low).bit_length()
            bulk = np.quantile(
                np.maximum(glance, ~glance) if signed else glance, 1 - float(MOST_LOST)
            )
            yield from [("peak", peak, signed), ("bulk", int(bulk).bit_length(), signed)]
            yield "body", _without_hot_pixels(values, low, peak), signed
            yield from [("negative",)] * (low < 0)
            glance = rescaled(glance, 0, _depth(peak))
        if picture.alpha is not None:
            yield ("transparent",)
            ink = picture.alpha[down, across]
            for name, level in BACKGROUNDS.items():
                hidden = (np.abs(glance.astype(np.int16) - level) < _FAINTEST).all(0)
                if int(ink[hidden].sum()) > MOST_LOST * int(ink.sum()):
                    yield "vanishes", name

    def _of(self, kind: str) -> list[Fact]:
        return [fact for fact in self.counts if fact[0] == kind]

    def _widest(self, kind: str, with_sign: bool) -> tuple[int, str]:
        """Return the most bits that any image needs, and its name."""
        needs = ((f[1] + (f[2] and with_sign), self.first[f]) for f in self._of(kind))
        return max(needs, default=(0, ""))

    def default_size(self) -> tuple[int, int]:
        """The median size, reduced to 64 a side unless that would leave only a sliver."""
        sizes = [fact[1:] for fact in self._of("size") for _ in range(self.counts[fact])]
        height, width = (statistics.median_low(side) for side in zip(*sizes, strict=True))
        scale = max(
            LONGEST_DEFAULT_SIDE / max(height, width), _SHORTEST_REDUCED_SIDE / min(height, width)
        )
        return scaled(height, width, min(1, scale, (MOST_PIXELS / height / width) ** 0.5))

    def choose(self, size: tuple[int, int], wishes: dict[str, Any]) -> Preparation:
        """Return the preparation that suits these images, but for the fields in `wishes`."""
        unusual = [fact[1] for fact in self._of("channels") if fact[1] not in (1, 3)]
        signed = ("negative",) in self.counts
        peak, body = (self._widest(kind, signed)[0] for kind in ("peak", "body"))
        chosen = Preparation(
            unusual[0] if unusual else 3 if ("color",) in self.counts else 1,
            *size,
            bits=_depth(body if body <= peak - _DARK else peak) if self._of("peak") else None,
            signed=signed,
            background=min(BACKGROUNDS, key=lambda name: self.counts["vanishes", name]),
        )
        return replace(chosen, **wishes)

    def effect(self, preparation: Preparation) -> tuple:
        """Two preparations that have the same effect make the same images of this data."""
        wide = bool(self._of("peak"))
        return (
            preparation.shape,
            [preparation.fit_for(*fact[1:]) for fact in self._of("size")],
            wide and (preparation.bits or 16, preparation.signed, preparation.format_1),
            ("transparent",) in self.counts and preparation.background,
            ("turned",) in self.counts and preparation.upright,
        )

    def remarks(self, preparation: Preparation) -> list[str]:
        """Say what `preparation` did to these images, beyond resizing them."""
        fits: Counter[str | None] = Counter()
        for fact in self._of("size"):
            fits[preparation.fit_for(*fact[1:])] += self.counts[fact]
        wide = sum(self.counts[fact] for fact in self._of("peak")) if preparation.bits else 0
        counts = {
            "cropped": fits["crop"],
            "padded": fits["pad"],
            "turned upright": self.counts["turned",] * preparation.upright,
            f"laid on {preparation.background}": self.counts["transparent",],
            f"scaled from {wide and preparation.describe_scale()}": wide,
        }
        return [f"{count:,} {what}" for what, count in counts.items() if count]

    def losses(self, preparation: Preparation) -> Iterator[str]:
        """Say what `preparation` loses of these images, or raise if that is too much."""
        if count := self.counts["frames",]:
            yield (
                f"{self.first['frames',]} has several frames, and only the first is used "
                f"({count:,} such in all)"
            )
        if count := self.counts["ours",]:
            yield f"{self.first['ours',]} is a picture that groupdis drew ({count:,} such in all)"
        if count := self.counts[fact := ("vanishes", preparation.background)]:
            yield (
                f"{self.first[fact]} hardly shows on a {preparation.background} background "
                f"({count:,} such in all)"
            )
        if not self._of("peak"):
            return
        bits, (peak, name) = preparation.bits or 16, self._widest("peak", preparation.signed)
        scale = replace(preparation, bits=bits).describe_scale()
        bulk, culprit = self._widest("bulk", preparation.signed)
        if preparation.bits and bulk > bits:
            raise ValueError(f"over a third of {culprit} lies beyond the scale of {scale}")
        if preparation.bits and peak > bits:
            yield f"the brightest values of {name} lie beyond the scale of {scale}, and are clipped"
        if preparation.bits and ("negative",) in self.counts and not preparation.signed:
            yield f"the values below zero in {self.first['negative',]} are clipped"
        counts = {fact: self.counts[fact] for fact in self._of("peak")}
        dark = sum(count for fact, count in counts.items() if fact[1] <= bits - _DARK)
        if 2 * dark > sum(counts.values()):
            yield (
                f"{dark:,} images come out nearly black on the scale of {scale}. The brightest, "
                f"{name}, uses {peak} bits. For a new run, --bits sets the scale."
            )


def _without_hot_pixels(values: np.ndarray, low: int, peak: int) -> int:
    """Return the bits needed but for the brightest value of each image, or of each 10,000."""
    hot = max(prod(values.shape[:-3]), values.size // 10_000)
    if values.size < 64 * hot:
        return peak
    rest = np.partition(values, values.size - hot - 1, axis=None)[values.size - hot - 1]
    return max(int(rest), ~low).bit_length()


def _depth(bits: int) -> int:
    return next(depth for depth in _DEPTHS if depth >= bits)
