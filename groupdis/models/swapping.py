"""Fits a model's swapper, on pairs of fellows: each must be drawn from the other."""

import copy
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from groupdis import ops
from groupdis._progress import progress_bar
from groupdis.data import Feed, GroupBatch
from groupdis.data.groups import GroupSource
from groupdis.data.imageset import fellows
from groupdis.nn.optimizer import descend
from groupdis.nn.recording import is_plainly_ours

if TYPE_CHECKING:
    from groupdis.models.grouped import GroupModel

_GROUPS, _MEMBERS, _STEPS = 8, 4, 3000  # the most, for small images
_BATCH_VALUES = 1 << 17
_OWN_SHARE = 0.06  # of the pairs are an image with itself
_TRUE_SHARE = 0.25  # of the images keep their group code as it is


def most_in_a_batch(image_shape: Sequence[int]) -> tuple[int, int]:
    """Return the groups and members. Large images get fewer groups, which saves time."""
    return min(_GROUPS, max(3, _BATCH_VALUES // (_MEMBERS * prod(image_shape)))), _MEMBERS


def fit_swapper(
    model: "GroupModel", source: GroupSource, steps: int, progress: bool, dtype: torch.dtype
) -> None:
    """The decoder draws the groups that it knows far better than new ones. So that the swapper
    learns to make up for that, most group codes are moved part of the way to a stranger's.
    """
    swapper, source = model.swapper, copy.copy(source)
    assert swapper is not None
    groups, members = most_in_a_batch(source.image_shape)
    steps = min(steps, round(_STEPS * (groups / _GROUPS) ** 0.5))
    source.groups_per_batch = min(groups, source.groups_per_batch)
    source.members = min(members, source.members)
    feed = Feed(source, model.device, seed=int(torch.randint(1 << 62, ())))
    batch = feed.load(0)
    assert isinstance(batch, GroupBatch)
    own = torch.arange(source.batch_size, device=model.device)
    fellow = fellows(batch.groups.cpu()).to(model.device)

    def loss() -> Tensor:
        with torch.no_grad():
            head = model.head(model.ready(batch), drop=False)
            instance, group = model.maps(head[:, : sum(model.dims)]).split(model.dims, dim=1)
            chance, share = torch.rand(2, len(own), device=own.device)
            other = torch.where(chance < _OWN_SHARE, own, fellow)
            share = ((share[:, None] - _TRUE_SHARE) / (1 - _TRUE_SHARE)).clamp(min=0)
            group = group.lerp(group.roll(source.members, 0), share)
            instances = instance, instance[other]
            seen, wanted = (model.to_images(torch.cat([x, group], dim=1)) for x in instances)
        made = swapper(batch.images, seen, wanted, torch.cat(instances, dim=1))
        return ops.likeness_loss(made, batch.images[other])

    # A user's encoder or hook may do what a replay cannot repeat.
    plan: list[Tensor] | None = [] if all(map(is_plainly_ours, model.modules())) else None
    swapper.reset()
    with swapper.learning("the swapper"):
        made = descend(swapper, loss, steps, 3e-3, 0.1, dtype=dtype, plan=plan)
        for step in progress_bar(progress, "learning to swap", steps, "step", iterable=made):
            feed.load(step)
    swapper.use(True)
