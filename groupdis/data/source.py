"""What the trainer asks of a data set.

A source only plans: which images go into each batch, and with which warps, colours and labels. The
plan is made on the CPU from a seed, so batches do not depend on the device, on prefetching, or on
where a run was resumed.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class GroupBatch(NamedTuple):
    images: Tensor  # (N, C, H, W) in [0, 1]
    groups: Tensor  # (N,)
    num_groups: int | None = None


class TransitionBatch(NamedTuple):
    images: Tensor  # N of x1, then their N of x2, then N second views of x1 if there are any
    actions: Tensor  # (N,)


class ImageBatch(NamedTuple):
    images: Tensor


Batch = GroupBatch | TransitionBatch | ImageBatch


class Plan(NamedTuple):
    """Labels, and the index, maps and colours for `ops.gather_images`, step by step."""

    rows: Tensor
    labels: Tensor
    maps: Tensor | None = None
    colors: Tensor | None = None


class Source(ABC):
    # If set, it is given each built batch with its labels on the CPU, and may change the images.
    finish: Callable[[Tensor, Tensor], None] | None = None

    def __init__(self, images: Tensor) -> None:
        if not isinstance(images, Tensor) or images.dtype is not torch.uint8:
            given = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(
                f"images must be a uint8 tensor, got {given}. "
                "For floats in [0, 1], pass images.mul(255).round().byte()."
            )
        if images.ndim != 4 or not images.numel():
            raise ValueError(
                f"images must have shape (N, C, H, W) and not be empty, got {tuple(images.shape)}"
            )
        self.images = images.contiguous()

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of an image in a batch."""
        _, channels, height, width = self.images.shape
        return channels, height, width

    @abstractmethod
    def plan(self, steps: int, generator: torch.Generator) -> Plan: ...

    @abstractmethod
    def batch(self, images: Tensor, labels: Tensor) -> Batch: ...

    def fingerprint(self) -> str:
        """Return a digest of the images and of how they are batched, to tell if they changed."""
        digest = hashlib.sha256(self.images.cpu().numpy().data)
        digest.update(type(self).__name__.encode())
        for _, value in sorted(vars(self).items()):
            if isinstance(value, Tensor) and value is not self.images:
                digest.update(value.cpu().contiguous().numpy().tobytes())
            elif isinstance(value, int | float | tuple):
                digest.update(repr(value).encode())
        return digest.hexdigest()[:16]


def positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, got {count}")


def labels_for(images: Tensor, name: str, labels: Tensor) -> Tensor:
    """Check that there is one integer per image, and return them as int64 on the CPU."""
    labels = torch.as_tensor(labels)
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"{name} must hold one integer per image, {len(images)} in all, "
            f"got shape {tuple(labels.shape)} and dtype {labels.dtype}"
        )
    return labels.long().cpu()
