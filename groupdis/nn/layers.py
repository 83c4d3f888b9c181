"""PyTorch's layers, with their parameters and initialisation, run on the fused ops."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from groupdis import ops
from groupdis.ops.layers import DenseLayer


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def may_fuse(layers: Iterable[nn.Module], kind: type[nn.Module]) -> bool:
    """Say whether one op may stand in for calling `layers`: all are `kind`, without hooks."""
    for layer in layers:
        if type(layer).forward is not kind.forward or "forward" in vars(layer) or is_hooked(layer):
            return False
    return True


def matched(x: Tensor, weight: Tensor) -> Tensor:
    """While the trainer keeps weights in 16 bits, inputs follow them. Ops round float32 as read."""
    return x.to(weight.dtype) if x.dtype is not torch.float32 and weight.itemsize == 2 else x


class Dense(nn.Linear):
    """Linear, activation and dropout, for inputs of shape (N, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, activation: str = "none", dropout: float = 0.0
    ) -> None:
        super().__init__(in_features, out_features)
        self.activation, self.dropout = activation, dropout

    def arguments(self, drop: bool = True, frozen: bool = False) -> DenseLayer:
        """`drop=False` turns dropout off as eval() does. `frozen` spares the weights' gradients."""
        dropout = self.dropout if drop and self.training else 0.0
        if frozen:
            return self.weight.detach(), self.bias.detach(), self.activation, dropout
        return self.weight, self.bias, self.activation, dropout

    def forward(self, x: Tensor, drop: bool = True, frozen: bool = False) -> Tensor:
        arguments = self.arguments(drop, frozen)
        return ops.linear(matched(x, arguments[0]), *arguments)


class HalvingConv(nn.Conv2d):
    bias: nn.Parameter

    def __init__(self, in_channels: int, out_channels: int, activation: str = "none") -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1)
        self.weight.data = self.weight.data.to(memory_format=torch.channels_last)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return ops.halving_conv(matched(x, weight), weight, self.bias, self.activation)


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
        return ops.doubling_conv(matched(x, weight), weight, self.bias, self.activation, self.extra)
