"""Layers as a library product and one fused pass for bias, activation and dropout.

`slope` is the leaky ReLU's: 0 gives ReLU and 1 no activation. See csrc/math/layers.h.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from groupdis import reference
from groupdis.ops import _checks, _products
from groupdis.ops._backend import draw_key, first_order_only, use_kernel
from groupdis.ops._native import kernels

_activate_ = kernels.bias_activation_.default
_activate_backward = kernels.bias_activation_backward.default


def bias_activation(x: Tensor, bias: Tensor, slope: float = 0.0, dropout: float = 0.0) -> Tensor:
    """Return dropout(leaky_relu(x + bias)) for `x` of shape (N, C) or (N, C, H, W)."""
    op = "bias_activation"
    _checks.floating(op, "x", x)
    if x.ndim not in (2, 4):
        raise ValueError(f"{op}: x must have shape (N, C) or (N, C, H, W), got {tuple(x.shape)}")
    _check_activation(op, x, bias, x.shape[1], slope, dropout)
    if bias.dtype is not x.dtype:
        x, bias = _checks.common_dtype(op, "x bias", x, bias)
    if not use_kernel(x):
        return reference.bias_activation(x, bias, slope, dropout)
    return _layer(x, None, bias, slope, dropout, _products.Identity)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, slope: float = 1.0, dropout: float = 0.0
) -> Tensor:
    """Return dropout(leaky_relu(x @ weight.T + bias)) for `x` (N, in) and `weight` (out, in)."""
    op = "linear"
    _checks.matrix(op, "x", x)
    _checks.floating(op, "weight", weight)
    if weight.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"{op}: weight must have shape (out, {x.shape[1]}), got {tuple(weight.shape)}"
        )
    _check_activation(op, x, bias, weight.shape[0], slope, dropout)
    x, weight, bias = _operands(op, x, weight, bias)
    if not use_kernel(x):
        return reference.linear(x, weight, bias, slope, dropout)
    return _layer(x, weight, bias, slope, dropout, _products.Dense)


def halving_conv(x: Tensor, weight: Tensor, bias: Tensor, slope: float = 1.0) -> Tensor:
    """A 4 x 4 convolution of stride 2 and padding 1, then leaky ReLU. `weight` is (out, in, 4, 4)."""
    x, weight, bias = _conv_operands("halving_conv", x, weight, bias, slope, 1)
    if not use_kernel(x):
        return reference.halving_conv(x, weight, bias, slope)
    return _layer(_products.channels_last(x), weight, bias, slope, 0.0, _products.Halving)


def doubling_conv(x: Tensor, weight: Tensor, bias: Tensor, slope: float = 1.0) -> Tensor:
    """The transpose of `halving_conv`, which doubles height and width. `weight` is (in, out, 4, 4)."""
    x, weight, bias = _conv_operands("doubling_conv", x, weight, bias, slope, 0)
    if not use_kernel(x):
        return reference.doubling_conv(x, weight, bias, slope)
    return _layer(_products.channels_last(x), weight, bias, slope, 0.0, _products.Doubling)


def _check_activation(
    op: str, x: Tensor, bias: Tensor, channels: int, slope: float, dropout: float
) -> None:
    _checks.floating(op, "bias", bias)
    _checks.same_device(op, "bias", bias, x)
    if bias.shape != (channels,):
        raise ValueError(f"{op}: bias must have shape ({channels},), got {tuple(bias.shape)}")
    if not 0 <= slope <= 1:
        raise ValueError(f"{op}: slope must lie in [0, 1], got {slope}")
    if not 0 <= dropout < 1:
        raise ValueError(f"{op}: dropout must lie in [0, 1), got {dropout}")


def _conv_operands(
    op: str, x: Tensor, weight: Tensor, bias: Tensor, slope: float, input_axis: int
) -> Any:
    _checks.floating(op, "x", x)
    _checks.floating(op, "weight", weight)
    if x.ndim != 4 or weight.shape[2:] != (4, 4) or weight.shape[input_axis] != x.shape[1]:
        raise ValueError(
            f"{op}: x must have shape (N, C, H, W) and weight "
            f"{'(out, C, 4, 4)' if input_axis else '(C, out, 4, 4)'}, "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    _check_activation(op, x, bias, weight.shape[1 - input_axis], slope, 0.0)
    return _operands(op, x, weight, bias)


def _operands(op: str, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    """Cast as autocast does for PyTorch's own layers."""
    _checks.same_device(op, "weight", weight, x)
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
        return x.to(dtype), weight.to(dtype), bias.to(dtype)
    if x.dtype is weight.dtype is bias.dtype:
        return x, weight, bias
    return _checks.common_dtype(op, "x weight bias", x, weight, bias)


def _layer(
    x: Tensor, weight: Tensor | None, bias: Tensor, slope: float, dropout: float, product: Any
) -> Tensor:
    key = draw_key(x) if dropout else None
    run = _Layer.apply if torch.is_grad_enabled() else _forward
    return run(x, weight, bias, slope, dropout, key, product)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor,
    slope: float,
    dropout: float,
    key: Tensor | None,
    product: Any,
) -> Tensor:
    out = product.forward(x, weight)
    if out.dtype is not x.dtype:  # autocast rounded a product that was widened
        out = out.to(x.dtype)
    _activate_(out, bias, slope, dropout, key)
    return out


class _Layer(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor,
        slope: float,
        dropout: float,
        key: Tensor | None,
        product: Any,
    ) -> Tensor:
        out = _forward(x, weight, bias, slope, dropout, key, product)
        ctx.save_for_backward(None if weight is None else x, weight, out, key)
        ctx.settings = slope, dropout, product
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        first_order_only("linear, bias_activation or a convolution")
        x, weight, out, key = ctx.saved_tensors
        slope, dropout, product = ctx.settings
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad, of_bias = _activate_backward(
            _products.channels_last(grad), out, slope, dropout, key, for_bias
        )
        of_x, of_weight = product.backward(grad, x, weight, for_x, for_weight)
        return of_x, of_weight, of_bias if for_bias else None, None, None, None, None
