"""Draws an instance code toward those that training saw.

Where all groups share a few ways to vary, such as poses, their codes lie on one thin set. The
images of a new group miss that set a little, all in the same way, which gives the group away.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from groupdis.maps.chain import CodeMap, Fitting
from groupdis.ops._backend import use_kernel

_ANCHORS = 2048
_WIDTH = 2.2  # of the kernel, in typical standard deviations of the posteriors
_OWN = 3  # of a code's nearest anchors, this many might be the same image drawn again
_MOST_LOST = 0.4  # of the variance that instance codes cause in decoded pictures
_JUDGED, _JUDGED_VALUES = 512, 1 << 22  # the most pictures, and values in them


class Snap(CodeMap):
    """One step of mean shift (Fukunaga and Hostetler 1975), among codes of training images."""

    anchors: Tensor
    scale: Tensor

    def __init__(self, instance_dims: int) -> None:
        super().__init__()
        self.register_buffer("anchors", torch.zeros(_ANCHORS, instance_dims))
        self.register_buffer("scale", torch.ones(instance_dims))

    def forward(self, latent: Tensor) -> Tensor:
        instance, group = latent.tensor_split([len(self.scale)], dim=1)
        return torch.cat([self._mean(instance, self.anchors), group], dim=1)

    def suits(self, job: Fitting) -> tuple[bool, str]:
        """Codes that fill many dimensions are too far apart to stand in for each other."""
        if job.signal_and_noise is None:
            return False, "the posteriors have no noise"
        self._fit_scale(job)
        own, dims = job.draw(_ANCHORS)[0][: job.images], len(self.scale)
        instance, group = own.tensor_split([dims], dim=1)
        gaps = torch.cdist(instance * self.scale, instance * self.scale)
        nearest = gaps.topk(min(_OWN, len(own) - 1), largest=False).indices
        moved = self._mean(instance, instance, gaps.zero_().scatter_(1, nearest, -torch.inf))
        count = max(2, min(_JUDGED, _JUDGED_VALUES // job.decode(own[:1]).numel()))
        exact, snapped, other = (
            job.decode(torch.cat([codes, group], dim=1)[:count])
            for codes in (instance, moved, instance.flip(0))
        )
        lost = float(2 * (snapped - exact).square().mean() / (other - exact).square().mean())
        return lost < _MOST_LOST, f"it loses {lost:.0%} of what the instance code draws"

    def fit(self, job: Fitting) -> str:
        self._fit_scale(job)
        codes = job.draw(_ANCHORS)[0][:, : len(self.scale)]
        self.anchors.copy_(codes[torch.arange(_ANCHORS) % len(codes)])
        return ""

    def _fit_scale(self, job: Fitting) -> None:
        """One width serves all dimensions, since a new group misses as far in the sharp ones."""
        assert job.signal_and_noise is not None
        signal, noise = (x[: len(self.scale)] for x in job.signal_and_noise)
        typical = (F.normalize(signal, p=1, dim=0) @ noise.log()).exp()
        self.scale.copy_(typical.rsqrt() / _WIDTH)

    def _mean(self, codes: Tensor, anchors: Tensor, barred: Tensor | float = 0) -> Tensor:
        """It is attention, whose scores are minus half the squared distances up to a constant."""
        queries, keys = codes * self.scale, anchors * self.scale
        offsets = barred - keys.square().sum(1)[None] / 2
        query, key, value, mask = (x[None, None] for x in (queries, keys, anchors, offsets))
        # The fused kernel has neither a second derivative nor a forward mode.
        fused = use_kernel(codes) and not codes.requires_grad
        with nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, mask, scale=1)[0, 0]
