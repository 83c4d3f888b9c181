"""Sources whose batches are `groups_per_batch` groups of `members` images each."""

import torch
from torch import Tensor

from groupdis.data.source import GroupBatch, Plan, Source, labels_for, positive


def random_colors(*shape: int, generator: torch.Generator | None = None) -> Tensor:
    """Draw RGB colours (*shape, 3) uniformly from [0.2, 1]^3."""
    return 0.2 + 0.8 * torch.rand(*shape, 3, generator=generator)


def _distinct(sizes: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each size, draw `count` numbers below it, repeating one only if there are too few.

    This is Floyd's algorithm, whose time does not depend on the sizes.
    """
    pool = sizes.clamp(min=count)
    chosen = torch.empty(*sizes.shape, count, dtype=torch.long)
    uniform = torch.rand(count, *sizes.shape, generator=generator, dtype=torch.float64)
    for i in range(count):
        top = pool - count + i
        drawn = (uniform[i] * (top + 1)).long()
        chosen[..., i] = torch.where((chosen[..., :i] == drawn[..., None]).any(-1), top, drawn)
    return chosen % sizes[..., None]


class GroupSource(Source):
    def __init__(self, images: Tensor, groups_per_batch: int, members: int) -> None:
        super().__init__(images)
        positive(groups_per_batch=groups_per_batch, members=members)
        self.groups_per_batch, self.members = groups_per_batch, members

    def _labels(self, steps: int) -> Tensor:
        return torch.arange(self.groups_per_batch).repeat_interleave(self.members).repeat(steps, 1)

    def batch(self, images: Tensor, labels: Tensor) -> GroupBatch:
        return GroupBatch(images, labels, self.groups_per_batch)


class GroupedImages(GroupSource):
    """uint8 `images` (N, C, H, W) with any integer id per image in `groups`.

    Every group is equally likely, and appears at most once in a batch. One with fewer than
    `members` images repeats them.
    """

    def __init__(
        self, images: Tensor, groups: Tensor, groups_per_batch: int = 8, members: int = 8
    ) -> None:
        super().__init__(images, groups_per_batch, members)
        ids, self.order = labels_for(images, "groups", groups).sort(stable=True)
        self.sizes = ids.unique_consecutive(return_counts=True)[1]
        if len(self.sizes) < 2:
            raise ValueError("all images are in one group, so there is nothing to tell apart")
        if self.sizes.max() < 2:
            raise ValueError("every group has one image, so nothing shows what a group shares")
        self.starts = self.sizes.cumsum(0) - self.sizes
        self.groups_per_batch = min(groups_per_batch, len(self.sizes))

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        groups = _distinct(torch.full((steps,), len(self.sizes)), self.groups_per_batch, generator)
        positions = self.starts[groups, None] + _distinct(
            self.sizes[groups], self.members, generator
        )
        return Plan(self.order[positions.flatten(1)], self._labels(steps))


class ColoredImages(GroupSource):
    """Grey uint8 `images` (N, 1, H, W). A group is random images in one freshly drawn colour."""

    def __init__(self, images: Tensor, groups_per_batch: int = 8, members: int = 8) -> None:
        super().__init__(images, groups_per_batch, members)
        if images.shape[1] != 1:
            raise ValueError(f"images to colour must have 1 channel, got {images.shape[1]}")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return 3, *super().image_shape[1:]

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        labels = self._labels(steps)
        index = torch.randint(len(self.images), labels.shape, generator=generator)
        colors = random_colors(steps, self.groups_per_batch, generator=generator)
        return Plan(index, labels, colors=colors.repeat_interleave(self.members, dim=1))
