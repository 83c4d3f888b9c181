"""PyTorch's layers, with their parameters and initialisation, run on the fused ops."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from groupdis import ops


def _match(x: Tensor, weight: Tensor) -> Tensor:
    """While the trainer keeps weights in 16 bits, inputs follow them."""
    return x.to(weight.dtype) if weight.itemsize == 2 else x


class Dense(nn.Linear):
    """Linear, activation and dropout, for inputs of shape (N, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, activation: str = "none", dropout: float = 0.0
    ) -> None:
        super().__init__(in_features, out_features)
        self.activation, self.dropout = activation, dropout

    def forward(self, x: Tensor) -> Tensor:
        return through([self], x)


def through(layers: Iterable[Dense], x: Tensor, drop: bool = True, frozen: bool = False) -> Tensor:
    """`drop=False` turns dropout off as eval() does. `frozen` spares the weights' gradients."""
    arguments = [
        (
            layer.weight.detach() if frozen else layer.weight,
            layer.bias.detach() if frozen else layer.bias,
            layer.activation,
            layer.dropout if drop and layer.training else 0.0,
        )
        for layer in layers
    ]
    return ops.mlp(_match(x, arguments[0][0]), arguments)


class HalvingConv(nn.Conv2d):
    bias: nn.Parameter

    def __init__(self, in_channels: int, out_channels: int, activation: str = "none") -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1)
        self.weight.data = self.weight.data.to(memory_format=torch.channels_last)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return ops.halving_conv(_match(x, weight), weight, self.bias, self.activation)


class DoublingConv(nn.ConvTranspose2d):
    """`extra` adds a row or a column, to give back an odd size that `HalvingConv` rounded down."""

    bias: nn.Parameter

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        activation: str = "none",
        extra: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1, output_padding=extra)
        self.weight.data = self.weight.data.to(memory_format=torch.channels_last)
        self.activation, self.extra = activation, extra

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        weight = self.weight
        return ops.doubling_conv(_match(x, weight), weight, self.bias, self.activation, self.extra)
