"""What the trainer asks of a data set.

A source only plans: which images go into each batch, and with which warps, colours and labels. The
plan is made on the CPU from a seed, so batches do not depend on the device, on prefetching, or on
where a run was resumed.
"""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from groupdis.data.decoding import require_unit_bounds
from groupdis.data.imageset import ImageSet
from groupdis.data.vectors import as_vectors

Images = Tensor | ImageSet


class GroupBatch(NamedTuple):
    images: Tensor  # (N, C, H, W) in [0, 1], or vectors (N, D)
    groups: Tensor  # (N,)
    num_groups: int | None = None
    features: Tensor | None = None  # what a frozen encoder makes of the images, if that is known


class TransitionBatch(NamedTuple):
    images: Tensor  # N of x1, then their N of x2, then N second views of x1 if there are any
    actions: Tensor  # (N,)


class ImageBatch(NamedTuple):
    images: Tensor
    features: Tensor | None = None


Batch = GroupBatch | TransitionBatch | ImageBatch


class Plan(NamedTuple):
    """Labels, and the index, maps and colours for `ops.gather_images`, step by step."""

    rows: Tensor
    labels: Tensor
    maps: Tensor | None = None
    colors: Tensor | None = None


class Source(ABC):
    """`images` is an `ImageSet`, uint8 (N, C, H, W) or float vectors (N, D).

    A plan's rows are positions in it.
    """

    batch_size: int  # labels in a batch, over all ranks
    images_per_label = 1
    changes_images = True  # its batches may hold other images than the stored ones
    repeats_edge = False  # where a warp reads outside an image, in place of zeros
    features: Tensor | None = None  # of each stored image, which the trainer may put into a copy
    # If set, it is given each built batch with its labels on the CPU, and may change the images.
    finish: Callable[[Tensor, Tensor], None] | None = None

    def __init__(self, images: Images) -> None:
        self.image_set = images if isinstance(images, ImageSet) else None
        if isinstance(images, ImageSet):
            self.stored_rows = images.rows
            images = images.stored
        elif isinstance(images, Tensor) and images.ndim == 2 and images.is_floating_point():
            images, self.stored_rows = as_vectors(images), torch.arange(len(images))
        elif not isinstance(images, Tensor) or images.dtype is not torch.uint8:
            given = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(
                f"images must be a uint8 tensor, got {given}. "
                "groupdis.load_images takes floats, arrays, files and Datasets."
            )
        else:
            self.stored_rows = torch.arange(len(images) if images.ndim else 0)
        if (
            images.ndim != (2 if images.is_floating_point() else 4)
            or not images.numel()
            or not len(self)
        ):
            raise ValueError(
                f"images must have shape (N, C, H, W) and not be empty, got {tuple(images.shape)}"
            )
        self.images = images.contiguous()

    def __len__(self) -> int:
        return len(self.stored_rows)

    def shared_by(self, ranks: int) -> Self:
        """Return this source with a batch that splits evenly among `ranks`."""
        shared = copy.copy(self)
        shared.batch_size += -self.batch_size % ranks
        return shared

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of an image in a batch."""
        return tuple(self.images.shape[1:])

    @abstractmethod
    def plan(self, steps: int, generator: torch.Generator) -> Plan: ...

    @abstractmethod
    def batch(self, images: Tensor, labels: Tensor) -> Batch: ...

    def fingerprint(self) -> str:
        """Return a digest of the images and of how they are batched, to tell if they changed."""
        digest = hashlib.sha256(self.images.cpu().numpy().data)
        digest.update(type(self).__name__.encode())
        for _, value in sorted(vars(self).items()):
            if (
                isinstance(value, Tensor)
                and value is not self.images
                and value is not self.features
            ):
                digest.update(value.cpu().contiguous().numpy().tobytes())
            elif isinstance(value, int | float | tuple):
                digest.update(repr(value).encode())
        return digest.hexdigest()[:16]


def require_unit_range(images: Tensor) -> None:
    """Raise unless these floats lie in [0, 1], as those do that a `Feed` has just built."""
    if torch.compiler.is_compiling() or not images.numel():
        return
    if hasattr(images, "built_version") and images.built_version == images._version:
        return
    if images.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a graph cannot wait for a result
    require_unit_bounds(*(bound.item() for bound in images.detach().aminmax()))


def positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, got {count}")


def labels_for(count: int, name: str, labels: Tensor) -> Tensor:
    """Check that there is one integer per image, and return them as int64 on the CPU."""
    labels = torch.as_tensor(labels)
    if labels.shape != (count,) or labels.is_floating_point():
        raise ValueError(
            f"{name} must hold one integer per image, {count} in all, "
            f"got shape {tuple(labels.shape)} and dtype {labels.dtype}"
        )
    return labels.long().cpu()
