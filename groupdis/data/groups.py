"""Sources whose batches are `groups_per_batch` groups of `members` images each."""

import copy
from typing import Self

import torch
from torch import Tensor

from groupdis._boundary import boundary
from groupdis.data.source import GroupBatch, Images, Plan, Source, labels_for, positive


def random_colors(*shape: int, generator: torch.Generator | None = None) -> Tensor:
    """Draw RGB colours (*shape, 3) uniformly from [0.2, 1]^3."""
    return 0.2 + 0.8 * torch.rand(*shape, 3, generator=generator, dtype=torch.float32)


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


def require_usable(groups: Tensor, origin: str = "the data") -> Tensor:
    """Return the groups' sizes, in the order of their ids."""
    sizes = groups.unique(return_counts=True)[1]
    if len(sizes) < 2:
        raise ValueError(f"all of {origin} is in one group, so there is nothing to tell apart")
    if sizes.max() < 2:
        raise ValueError(
            f"every group in {origin} has one image, so nothing shows what a group shares"
        )
    return sizes


class GroupSource(Source):
    def __init__(self, images: Images, groups_per_batch: int, members: int) -> None:
        super().__init__(images)
        positive(groups_per_batch=groups_per_batch, members=members)
        self.groups_per_batch, self.members = groups_per_batch, members
        self.most_groups: int | None = None  # that a batch can hold

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self.groups_per_batch * self.members

    def shared_by(self, ranks: int) -> Self:
        """Each rank gets whole groups, and as many as every other rank."""
        shared = copy.copy(self)
        shared.groups_per_batch += -self.groups_per_batch % ranks
        if self.most_groups is not None and shared.groups_per_batch > self.most_groups:
            shared.groups_per_batch -= ranks
        if not shared.groups_per_batch:
            raise ValueError(f"{ranks} ranks need a group each, but there are {self.most_groups}")
        return shared

    def _labels(self, steps: int) -> Tensor:
        return torch.arange(self.groups_per_batch).repeat_interleave(self.members).repeat(steps, 1)

    def batch(self, images: Tensor, labels: Tensor) -> GroupBatch:
        return GroupBatch(images, labels, self.groups_per_batch)


class GroupedImages(GroupSource):
    """`images` with any integer id for each in `groups`.

    Every group is equally likely, and appears at most once in a batch. One with fewer than
    `members` images repeats them. Groups of one image would teach the group code to describe single
    images, so they fill at most an eighth of a batch. With `vary`, all members of a group are
    warped alike at random, which makes many groups out of few, and half the batches are mirrored.
    """

    repeats_edge = True  # a black border would show the warp, and so the group

    @boundary
    def __init__(
        self,
        images: Images,
        groups: Tensor,
        groups_per_batch: int = 8,
        members: int = 8,
        vary: bool = False,
    ) -> None:
        super().__init__(images, groups_per_batch, members)
        ids, self.order = labels_for(len(self), "groups", groups).sort(stable=True)
        sizes = require_usable(ids)
        lone_last = (sizes == 1).byte().argsort(stable=True)
        self.sizes, self.starts = sizes[lone_last], (sizes.cumsum(0) - sizes)[lone_last]
        lone, self.vary = int((sizes == 1).sum()), vary
        self.lone = lone if 8 * lone > len(sizes) else 0  # those that are drawn apart
        self.most_groups = len(sizes) - self.lone + bool(self.lone)
        self.groups_per_batch = min(groups_per_batch, self.most_groups)

    @property
    def changes_images(self) -> bool:  # type: ignore[override]
        return self.vary

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        def draw(among: int, count: int) -> Tensor:
            return _distinct(torch.full((steps,), among), count, generator)

        count, usual = self.groups_per_batch, len(self.sizes) - self.lone
        apart = min(self.lone, max(count // 8, count - usual))
        groups = torch.cat([draw(usual, count - apart), usual + draw(self.lone, apart)], dim=1)
        positions = self.starts[groups, None] + _distinct(
            self.sizes[groups], self.members, generator
        )
        plan = Plan(self.order[positions.flatten(1)], self._labels(steps))
        return self._varied(plan, generator) if self.vary else plan

    def _varied(self, plan: Plan, generator: torch.Generator) -> Plan:
        (height, width), shape = self.image_shape[1:], (len(plan.rows), self.groups_per_batch)
        reach = 0.03 * torch.tensor([[1, 1, width / 2], [1, 1, height / 2]])
        maps = torch.eye(2, 3) + reach * torch.randn(*shape, 2, 3, generator=generator)
        # Beside a plain group, a mirrored one would force the instance code to take b for d.
        maps[..., 0] *= 2 * torch.randint(2, (shape[0], 1, 1), generator=generator) - 1
        maps = maps.repeat_interleave(self.members, 1)
        return plan._replace(maps=maps) if min(height, width) > 1 else plan


class ColoredImages(GroupSource):
    """Grey uint8 `images` (N, 1, H, W). A group is random images in one freshly drawn colour."""

    @boundary
    def __init__(self, images: Images, groups_per_batch: int = 8, members: int = 8) -> None:
        super().__init__(images, groups_per_batch, members)
        if self.images.ndim != 4 or self.images.shape[1] != 1:
            raise ValueError(f"images to colour must have 1 channel, got {self.images.shape[1]}")

    @property
    def image_shape(self) -> tuple[int, ...]:
        return 3, *super().image_shape[1:]

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        labels = self._labels(steps)
        index = torch.randint(len(self), labels.shape, generator=generator)
        colors = random_colors(steps, self.groups_per_batch, generator=generator)
        return Plan(index, labels, colors=colors.repeat_interleave(self.members, dim=1))
