"""What all models with an instance code and a group code share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupdis.data import Source
from groupdis.data.groups import GroupSource
from groupdis.models.base import Model, as_codes


class Codes(NamedTuple):
    instance: Tensor
    group: Tensor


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

    def encode_group(self, images: Tensor) -> Tensor:
        """Return one group code (1, group_dims) from several members of a group."""
        if not len(images):
            raise ValueError("encode_group needs at least one image")
        return self._pooled(images)

    def decode(self, instance: Tensor, group: Tensor) -> Tensor:
        """Return images in [0, 1]. A single row of either code is paired with all of the other."""
        instance = as_codes("instance", instance, self.dims[0])
        group = as_codes("group", group, self.dims[1])
        if instance.shape[0] != group.shape[0]:
            if 1 not in (len(instance), len(group)):
                raise ValueError(f"got {len(instance)} instance codes but {len(group)} group codes")
            count = len(instance) if len(group) == 1 else len(group)
            instance, group = instance.expand(count, -1), group.expand(count, -1)
        return self._decoded(torch.cat([instance, group], dim=1))

    def swap(self, instance_images: Tensor, group_images: Tensor) -> Tensor:
        """Redraw each of the first images as the group of the second, paired as in `decode`."""
        return self.decode(self.encode(instance_images).instance, self.encode(group_images).group)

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
