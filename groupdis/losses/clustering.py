"""Sorts images into kinds that a warp does not change."""

import torch
from torch import Tensor, nn

from groupdis.nn import Dense


class ClusterAgreement(nn.Module):
    """Invariant information clustering (Ji et al. 2019):

        -I(c; c'),  where c and c' are the soft clusters of two views of an image

    averaged over several clusterings. The clusters are linear in the code, so whatever kinds of
    image there are become linearly separable.
    """

    def __init__(self, dims: int, clusterings: int = 4, clusters: int = 20) -> None:
        super().__init__()
        self.shape = clusterings, clusters
        self.clusters = Dense(dims, clusterings * clusters)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        logits = 3 * self.clusters(torch.cat([first, second])).to(first.dtype)
        one, other = logits.view(2, len(first), *self.shape).softmax(3).transpose(1, 2)
        joint = (one.mT @ other).to(first.dtype)
        joint = (joint + joint.mT) / (2 * len(first)) + 1e-8
        marginal = joint.sum(2)
        information = (joint * joint.log()).sum() - 2 * (marginal * marginal.log()).sum()
        return -information / self.shape[0]
