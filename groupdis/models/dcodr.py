"""DCoDR (Kahana and Hoshen 2022): contrast within each group, where the group is of no help."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis import losses, ops, reference
from groupdis.data import GroupBatch
from groupdis.models.base import Phase, phase
from groupdis.models.grouped import GroupModel
from groupdis.models.objective import Losses

_TEMPERATURE = 0.1


class DCoDR(GroupModel):
    """With x_i and x'_i the instance codes of two random views of image i,

        contrast = mean over i of -log softmax_j(cos(x_i, x'_j) / temperature)[i]

    where j runs only over i's own group. The paper's generator is told the group's label. Ours gets
    the fellows' mean group code, which `label` trains to tell the groups apart, so that it serves
    groups that it has never seen.
    """

    changes_images = True

    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int = 16,
        group_dims: int = 16,
        **parts: Any,
    ) -> None:
        super().__init__(image_shape, instance_dims, group_dims, outputs=1, **parts)
        self.start_quietly(logvar=0)
        self.reconstruction = losses.ReconstructionLoss(self.likelihood)
        self.label = losses.GroupContrast()
        self.declare_losses(reconstruction=1, contrast=100, label=20)

    def phases(self) -> list[Phase]:
        return [self._losses]

    @phase
    def _losses(self, batch: GroupBatch) -> Losses:
        images, groups = batch.images, batch.groups
        latent = self.encoder(torch.cat([images, _view(images), _view(images)]))
        (instance, group), *views = (part.split(self.dims, 1) for part in latent.chunk(3))
        first, second = (F.normalize(code) for code, _ in views)
        strangers = groups[:, None] != groups
        scores = (first @ second.T / _TEMPERATURE).masked_fill(strangers, -torch.inf)
        pooled = ops.group_mean(group, groups, batch.num_groups, leave_out=True)
        logits = self.decoder(torch.cat([instance, pooled], dim=1))
        all_groups, _, *codes = losses.whole_groups(groups, batch.num_groups, group, pooled)
        return {
            "label": self.label(codes[0], all_groups, codes[1]),
            "reconstruction": self.reconstruction(logits, images),
            "contrast": -(scores.log_softmax(1) + scores.log_softmax(0)).diagonal().mean() / 2,
        }


def _view(images: Tensor) -> Tensor:
    """Shift, zoom and dim an image a little. A standardised vector gets noise."""
    if images.ndim == 2:
        return images + 0.3 * torch.randn_like(images)
    count, channels, height, width = images.shape
    zoom, right, down = torch.rand(3, count, device=images.device) - 0.5
    scale, zero = 1 + 0.2 * zoom, 0 * zoom
    maps = torch.stack([scale, zero, 0.1 * width * right, zero, scale, 0.1 * height * down], dim=1)
    gains = 1 - 0.4 * torch.rand(count, channels, 1, 1, device=images.device)
    return reference.warp(images, maps.view(-1, 2, 3)) * gains.to(images.dtype)
