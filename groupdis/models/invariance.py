"""Losses that make part of a code the same for two views of an image, and different otherwise."""

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.models.base import Losses
from groupdis.nn import Dense

_TEMPERATURE = 0.2
_CLUSTERINGS, _CLUSTERS = 4, 20


class Invariance(nn.Module):
    def __init__(self, dims: int) -> None:
        super().__init__()
        self.dims = dims
        self.clusters = Dense(dims, _CLUSTERINGS * _CLUSTERS)

    def forward(self, first: Tensor, second: Tensor) -> Losses:
        count = len(first)
        codes = torch.cat([first[:, : self.dims], second[:, : self.dims]])

        # Among all other codes, pick the other view of the same image by its direction.
        images = torch.arange(count, device=codes.device).repeat(2)
        others, scale = codes.roll(count, 0), 1 / _TEMPERATURE
        contrast = ops.pair_loss(codes, others, images, "cosine", scale, balanced=False).loss

        # Mutual information between the views' soft clusters. The clusters are linear in the code,
        # so whatever kinds of image there are become linearly separable.
        logits = 3 * self.clusters(codes).to(codes.dtype)
        one, other = logits.view(2, count, _CLUSTERINGS, _CLUSTERS).softmax(3).transpose(1, 2)
        joint = (one.mT @ other).to(codes.dtype)
        joint = (joint + joint.mT) / (2 * count) + 1e-8
        marginal = joint.sum(2)
        information = (joint * joint.log()).sum() - 2 * (marginal * marginal.log()).sum()
        return {"contrast": contrast, "clustering": -information / _CLUSTERINGS}
