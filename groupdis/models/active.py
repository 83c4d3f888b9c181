"""Which parts of the latent carry signal. The faint rest of the others is mostly leak."""

import torch
from torch import Tensor, nn

from groupdis import ops

_RATE = 0.02  # at which the running statistics follow a batch's
# A dimension stays on if its signal over its noise is this share of the best in its code, so that a
# code that is still faint as a whole keeps its better dimensions, or if it is simply this large.
_SHARE_OF_BEST, _ENOUGH = 0.1, 2.0
_SLACK = 0.25  # how much more of its variance than the best direction one may have within groups


class ActiveDimensions(nn.Module):
    """Switches off faint dimensions as training goes, and directions of the group code after it."""

    signal: Tensor
    noise: Tensor
    mask: Tensor
    projection: Tensor
    offset: Tensor

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("signal", torch.zeros(sum(sizes)))  # variance of the posterior means
        self.register_buffer("noise", torch.ones(sum(sizes)))  # posterior variance
        self.register_buffer("mask", torch.ones(sum(sizes)))
        self.register_buffer("projection", torch.eye(sum(sizes)))
        self.register_buffer("offset", torch.zeros(sum(sizes)))

    def forward(self, latent: Tensor) -> Tensor:
        return torch.addmm(self.offset, latent.to(self.offset.dtype), self.projection)

    def observe(self, mu: Tensor, logvar: Tensor) -> None:
        state = self.signal, self.noise, self.mask
        ops.track_signal_(*state, mu, logvar, self.sizes, _RATE, _SHARE_OF_BEST, _ENOUGH)

    def reset(self) -> None:
        """Keep every direction within the mask."""
        self.projection.copy_(self.mask.diag())
        self.offset.zero_()

    def narrow(self, own: Tensor, fellows: Tensor) -> None:
        """Drop the directions of the group code in which an image and its fellow disagree.

        Dimensions that repeat each other leave such directions: their difference is faint, but a
        linear probe reads the single image from it.
        """
        used = (own.std(0) > 0).nonzero()[:, 0]
        if not len(used):
            return
        own, fellows = own[:, used].cpu().double(), fellows[:, used].cpu().double()
        mean = own.mean(0)
        variances, axes = torch.linalg.eigh((own - mean).T @ (own - mean) / len(own))
        spreads = variances.clamp(min=1e-12 * variances.max()).sqrt()
        gaps = (own - fellows) @ (axes / spreads)
        shares, directions = torch.linalg.eigh(gaps.T @ gaps / (2 * len(own)))
        kept = directions[:, shares < shares[0] + _SLACK]
        projection = (axes / spreads) @ kept @ kept.T @ (axes * spreads).T
        at = used + self.sizes[0]
        self.projection[at[:, None], at] = projection.to(self.projection)
        self.offset[at] = (mean - mean @ projection).to(self.offset)
