"""Brings vectors of any range to a scale that a network can work in, and back."""

import torch
from torch import Tensor, nn

_FARTHEST = 30  # standard deviations. A column that hardly varied in training may do so later.


class Scaler(nn.Module):
    """Gives each column mean 0 and variance 1. A constant one comes back as it was."""

    mean: Tensor
    std: Tensor
    fitted: Tensor

    def __init__(self, dims: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dims))
        self.register_buffer("std", torch.ones(dims))
        self.register_buffer("fitted", torch.tensor(False))

    def fit(self, vectors: Tensor) -> None:
        std, mean = torch.std_mean(vectors.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std)
        self.fitted.fill_(True)

    def forward(self, vectors: Tensor) -> Tensor:
        unit = self.std.where(self.std > 0, torch.inf)
        return ((vectors - self.mean) / unit).clamp(-_FARTHEST, _FARTHEST)

    def inverse(self, scaled: Tensor) -> Tensor:
        return torch.addcmul(self.mean, scaled.to(self.std.dtype), self.std)
