"""InfoNCE (van den Oord et al. 2018): each code must pick out its partner among the batch."""

import torch
from torch import Tensor, nn

from groupdis import ops


class GroupContrast(nn.Module):
    """Keeps the group code from collapsing. With m_j the mean code of image j's fellows,

        mean over i of  -log softmax_j(-|x_i - m_j|^2)[i]

    where j runs over i and the images of other groups, and each other group counts once.
    """

    def forward(self, codes: Tensor, groups: Tensor, means: Tensor | None = None) -> Tensor:
        """`means` spares computing the m_j again."""
        means = ops.group_mean(codes, groups, leave_out=True) if means is None else means
        return ops.pair_loss(codes, means, groups, "distance").loss


class ViewContrast(nn.Module):
    """Makes a code the same for two views of an image, as SimCLR does (Chen et al. 2020):

        mean over the 2N codes i of  -log softmax_j(cos(x_i, x_j) / temperature)[i's other view]

    where j runs over all codes but i.
    """

    def __init__(self, temperature: float = 0.2) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        images = torch.arange(len(first), device=first.device).repeat(2)
        codes, others = torch.cat([first, second]), torch.cat([second, first])
        scale = 1 / self.temperature
        return ops.pair_loss(codes, others, images, "cosine", scale, balanced=False).loss
