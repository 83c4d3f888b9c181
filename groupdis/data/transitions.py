"""Sources of (x1, x2, action) triples, and of plain images for the baselines."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from groupdis._boundary import boundary
from groupdis.data.actions import Action, Affine, affine_maps, then
from groupdis.data.source import (
    ImageBatch,
    Images,
    Plan,
    Source,
    TransitionBatch,
    labels_for,
    positive,
)


class Jitter(NamedTuple):
    """The limits of a random warp."""

    angle: float = 20.0  # degrees
    shear: float = 17.0  # degrees
    scale: tuple[float, float] = (0.75, 1.25)  # of each axis on its own
    translate: float = 0.11  # as a share of the width and of the height

    def draw(self, shape: Sequence[int], size: Sequence[int], generator: torch.Generator) -> Tensor:
        """Return maps (*shape, 2, 3) for images of `size`, which is (height, width)."""
        turn, shear, right, down = 2 * torch.rand(4, *shape, generator=generator) - 1
        shift = right * self.translate * size[1], down * self.translate * size[0]
        maps = affine_maps(turn * self.angle, shift, 1.0, (shear * self.shear, 0.0))
        log_scale = torch.empty(*shape, 2, 1).uniform_(
            *map(math.log, self.scale), generator=generator
        )
        return maps / log_scale.exp()


class PlainImages(Source):
    """Random batches of uint8 `images` (N, C, H, W)."""

    changes_images = False

    @boundary
    def __init__(self, images: Images, batch_size: int = 128) -> None:
        super().__init__(images)
        positive(batch_size=batch_size)
        self.batch_size = batch_size

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        index = torch.randint(len(self), (steps, self.batch_size), generator=generator)
        return Plan(index, index)

    def batch(self, images: Tensor, labels: Tensor) -> ImageBatch:
        return ImageBatch(images)


class TransitionSource(Source):
    """With `views`, a batch also holds a randomly warped second view of each x1."""

    def __init__(
        self, images: Images, num_actions: int, batch_size: int, views: Jitter | None
    ) -> None:
        super().__init__(images)
        positive(batch_size=batch_size, **{"the number of actions": num_actions})
        self.num_actions, self.batch_size, self.views = num_actions, batch_size, views

    @property
    def images_per_label(self) -> int:  # type: ignore[override]
        return 3 if self.views else 2

    def batch(self, images: Tensor, labels: Tensor) -> TransitionBatch:
        return TransitionBatch(images, labels)

    def _maps(self, jitter: Jitter | None, steps: int, generator: torch.Generator) -> Tensor:
        if jitter is None:
            return affine_maps().expand(steps, self.batch_size, 2, 3)
        return jitter.draw((steps, self.batch_size), self.images.shape[2:], generator)

    def _plan(
        self, index: list[Tensor], maps: list[Tensor], actions: Tensor, generator: torch.Generator
    ) -> Plan:
        if self.views:
            index, maps = (
                [*index, index[0]],
                [*maps, self._maps(self.views, len(actions), generator)],
            )
        return Plan(torch.cat(index, dim=1), actions, torch.cat(maps, dim=1))


class AugmentedImages(TransitionSource):
    """x1 is one of the uint8 `images`, warped by `jitter` if given, and x2 a random action on x1.

    An action is an `Affine`, which the batch kernel applies, or any function that takes a batch of
    float32 images in [0, 1], on the training device, and returns one of the same shape.
    """

    @boundary
    def __init__(
        self,
        images: Images,
        actions: Sequence[Action],
        batch_size: int = 64,
        jitter: Jitter | None = None,
        views: Jitter | None = None,
    ) -> None:
        super().__init__(images, len(actions), batch_size, views)
        for number, action in enumerate(actions):
            if not callable(action):
                raise TypeError(f"action {number} must be an Affine or a function, got {action!r}")
        self.jitter = jitter
        self.maps = torch.stack(
            [affine_maps(*a) if isinstance(a, Affine) else affine_maps() for a in actions]
        )
        self.functions = {i: a for i, a in enumerate(actions) if not isinstance(a, Affine)}
        if self.functions:
            self.finish = self._apply_functions

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        index = torch.randint(len(self), (steps, self.batch_size), generator=generator)
        actions = torch.randint(self.num_actions, index.shape, generator=generator)
        first = self._maps(self.jitter, steps, generator)
        return self._plan(
            [index, index], [first, then(first, self.maps[actions])], actions, generator
        )

    def _apply_functions(self, images: Tensor, actions: Tensor) -> None:
        for number, function in self.functions.items():
            rows = (actions == number).nonzero()[:, 0]
            if len(rows):
                rows = rows.to(images.device, non_blocking=True)
                before = images[rows].float()
                after = function(before)
                if not isinstance(after, Tensor) or after.shape != before.shape:
                    given = (
                        tuple(after.shape) if isinstance(after, Tensor) else type(after).__name__
                    )
                    raise ValueError(
                        f"action {number} turned images of shape {tuple(before.shape)} into {given}"
                    )
                # Outside [0, 1] the Bernoulli loss has no lower bound.
                images[rows + len(actions)] = after.detach().clamp(0, 1).to(images.dtype)


class RecordedTransitions(TransitionSource):
    """Triples that were observed: action number actions[i] turned before[i] into after[i]."""

    @boundary
    def __init__(
        self,
        before: Tensor,
        after: Tensor,
        actions: Tensor,
        batch_size: int = 64,
        views: Jitter | None = None,
    ) -> None:
        if before.shape != after.shape or before.dtype != after.dtype:
            raise ValueError(
                f"before and after must be alike, got {tuple(before.shape)} {before.dtype} "
                f"and {tuple(after.shape)} {after.dtype}"
            )
        self.actions = labels_for(len(before), "actions", actions)
        if (self.actions < 0).any():
            raise ValueError(f"actions are numbered from 0, got {self.actions.min()}")
        count = int(self.actions.max()) + 1 if len(before) else 0
        super().__init__(torch.cat([before, after]), count, batch_size, views)

    def plan(self, steps: int, generator: torch.Generator) -> Plan:
        index = torch.randint(len(self.actions), (steps, self.batch_size), generator=generator)
        unmoved = [self._maps(None, steps, generator)] * 2
        return self._plan(
            [index, index + len(self.actions)], unmoved, self.actions[index], generator
        )
