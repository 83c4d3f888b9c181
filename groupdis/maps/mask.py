"""Switches off the dimensions that carry no signal. Their faint rest is mostly leak."""

import torch
from torch import Tensor

from groupdis import ops
from groupdis.maps.chain import CodeMap, Fitting

_RATE = 0.02  # at which the running statistics follow a batch's
# A dimension stays on if its signal over its noise is this share of the best in its code, so that a
# code that is still faint as a whole keeps its better dimensions, or if it is simply this large.
_SHARE_OF_BEST, _ENOUGH = 0.1, 2.0


class Mask(CodeMap):
    """It watches the posteriors during training, and `fit` fixes what it has seen by then."""

    signal: Tensor
    noise: Tensor
    lively: Tensor
    kept: Tensor

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("signal", torch.zeros(sum(sizes)))  # variance of the posterior means
        self.register_buffer("noise", torch.ones(sum(sizes)))  # posterior variance
        self.register_buffer("lively", torch.ones(sum(sizes)))
        self.register_buffer("kept", torch.ones(sum(sizes)))

    def observe(self, mu: Tensor, logvar: Tensor) -> None:
        state = self.signal, self.noise, self.lively
        ops.track_signal_(*state, mu, logvar, self.sizes, _RATE, _SHARE_OF_BEST, _ENOUGH)

    def fit(self, job: Fitting) -> str:
        self.kept.copy_(self.lively)
        # The contrast may set groups apart along a dimension that the decoder has no use for.
        group = slice(self.sizes[0], None)
        self.kept[group].masked_fill_(
            self.signal[group] > _SHARE_OF_BEST * self.signal[group].max(), 1
        )
        counts = (f"{int(code.sum())} of {len(code)}" for code in self.kept.split(self.sizes))
        return f"keeps {' and '.join(counts)} dimensions"

    def forward(self, latent: Tensor) -> Tensor:
        return latent * self.kept

    def inverse(self, codes: Tensor) -> Tensor:
        return codes * self.kept
