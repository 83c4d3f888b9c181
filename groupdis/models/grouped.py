"""What all models with an instance code and a group code share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupdis.data import Source
from groupdis.data.groups import GroupSource
from groupdis.models.base import Model, as_codes, as_tensor
from groupdis.nn.swapper import Swapper

_DONORS_IN_A_RUN = 256


class Codes(NamedTuple):
    instance: Tensor
    group: Tensor


def _paired(instance: Tensor, group: Tensor, what: str) -> tuple[Tensor, Tensor]:
    if instance.shape[0] == group.shape[0]:
        return instance, group
    if 1 not in (len(instance), len(group)):
        raise ValueError(f"got {len(instance)} instance {what} but {len(group)} group {what}")
    count = len(instance) if len(group) == 1 else len(group)
    return instance.expand(count, *instance.shape[1:]), group.expand(count, *group.shape[1:])


class GroupModel(Model):
    """Its latent is [instance, group]. The other arguments are those of `Model`."""

    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int,
        group_dims: int,
        arguments: dict[str, Any] | None = None,
        outputs: int = 2,
        **parts: Any,
    ) -> None:
        sizes = {"instance_dims": instance_dims, "group_dims": group_dims}
        code_dims = {"instance": instance_dims, "group": group_dims}
        super().__init__(image_shape, code_dims, sizes | (arguments or {}), outputs, **parts)
        self.dims = self.code_dims["instance"], self.code_dims["group"]
        self.swapper: Swapper | None = None

    def encode_group(self, images: Tensor) -> Tensor:
        """Return one group code (1, group_dims) from several members of a group."""
        if not len(images):
            raise ValueError("encode_group needs at least one image")
        return self._pooled(images)

    def decode(self, instance: Tensor, group: Tensor) -> Tensor:
        """Return images in [0, 1]. A single row of either code is paired with all of the other."""
        instance = as_codes("instance", instance, self.dims[0])
        group = as_codes("group", group, self.dims[1])
        return self._decoded(torch.cat(_paired(instance, group, "codes"), dim=1))

    @torch.no_grad()
    def swap(self, instance_images: Tensor, group_images: Tensor) -> Tensor:
        """Redraw each of the first images as the group of the second, paired as in `decode`.

        `group_images` (N, K, C, H, W) gives K donors of one group for each swap.
        """
        posers, donors = self._checked(instance_images), as_tensor("group_images", group_images)
        if donors.ndim != len(self.image_shape) + 2:
            donors = self._checked(donors)[:, None]
        elif not donors.shape[1]:
            raise ValueError("each swap needs at least one image of the group")
        self._checked(donors[:, 0])
        posers, donors = _paired(posers, donors, "images")

        def redrawn(rows: Tensor) -> Tensor:
            some = donors[rows.to(donors.device)]
            some = self._floats(some.flatten(0, 1)).unflatten(0, some.shape[:2])
            return self.to_swaps(self._floats(posers[rows.to(posers.device)]), some)

        most = max(1, _DONORS_IN_A_RUN // donors.shape[1])
        return self._in_runs(redrawn, torch.arange(len(posers)), most)

    def to_swaps(self, posers: Tensor, donors: Tensor) -> Tensor:
        """The core of `swap`, without checks: from floats (N, ...) and (N, K, ...)."""
        each, donors = (-1, donors.shape[1]), donors.flatten(0, 1)
        instance = self.to_latent(posers)[:, : self.dims[0]]
        theirs, groups = self.to_latent(donors).split(self.dims, dim=1)
        group = groups.unflatten(0, each).mean(1)
        wanted = self.to_images(torch.cat([instance, group], dim=1))
        if self.swapper is None or not self.swapper.in_use:
            return wanted
        instance, group, wanted = (
            x[:, None].expand(*each, *x.shape[1:]).flatten(0, 1) for x in (instance, group, wanted)
        )
        seen = self.to_images(torch.cat([theirs, group], dim=1))
        made = self.swapper(donors, seen, wanted, torch.cat([theirs, instance], dim=1))
        # A donor counts the more, the less of it has to change.
        weights = 1 / ((seen - wanted).square().mean((1, 2, 3), keepdim=True) + 1e-6)
        weights, made = weights.unflatten(0, each), made.clamp(0, 1).unflatten(0, each)
        return ((made * weights).sum(1) / weights.sum(1)).to(wanted.dtype)

    def begin(self, source: Source) -> None:
        super().begin(source)
        if not isinstance(source, GroupSource):
            raise TypeError(
                f"{type(self).__name__} needs grouped images, got {type(source).__name__}"
            )

    def _split(self, latent: Tensor) -> Codes:
        return Codes(*map(Tensor.contiguous, latent.split_with_sizes(self.dims, 1)))

    def _pooled(self, images: Tensor) -> Tensor:
        return self.encode(images).group.mean(0, keepdim=True)
