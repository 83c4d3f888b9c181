"""Drops the directions of the group code in which an image and its fellow disagree.

Dimensions that repeat each other leave such directions: their difference is faint, but a linear
probe reads the single image from it.
"""

import torch
from torch import Tensor

from groupdis.maps.chain import CodeMap, Fitting

_SLACK = 0.25  # how much more of its variance than the best direction one may have within groups
_IMAGES = 10_000


class Narrowing(CodeMap):
    projection: Tensor
    offset: Tensor

    def __init__(self, instance_dims: int, group_dims: int) -> None:
        super().__init__()
        self.first = instance_dims
        self.register_buffer("projection", torch.eye(instance_dims + group_dims))
        self.register_buffer("offset", torch.zeros(instance_dims + group_dims))

    def forward(self, latent: Tensor) -> Tensor:
        return torch.addmm(self.offset, latent.to(self.offset.dtype), self.projection)

    def fit(self, job: Fitting) -> str:
        self.projection.copy_(torch.eye(len(self.offset)))
        self.offset.zero_()
        own, fellows = job.draw(_IMAGES)
        used = self.first + (own[:, self.first :].std(0) > 0).nonzero()[:, 0]
        if not len(used):
            return "finds the group code constant"
        own, fellows = own[:, used].cpu().double(), fellows[:, used].cpu().double()
        mean = own.mean(0)
        variances, axes = torch.linalg.eigh((own - mean).T @ (own - mean) / len(own))
        spreads = variances.clamp(min=1e-12 * variances.max()).sqrt()
        gaps = (own - fellows) @ (axes / spreads)
        shares, directions = torch.linalg.eigh(gaps.T @ gaps / (2 * len(own)))
        kept = directions[:, shares < shares[0] + _SLACK]
        projection = (axes / spreads) @ kept @ kept.T @ (axes * spreads).T
        self.projection[used[:, None], used] = projection.to(self.projection)
        self.offset[used] = (mean - mean @ projection).to(self.offset)
        return f"keeps {kept.shape[1]} of the group code's {len(used)} directions"
