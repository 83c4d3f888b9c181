"""Layers as a library product and one fused pass for bias, activation and dropout.

The arithmetic is in csrc/math/layers.h.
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

# The kernel takes the slope for negative inputs, or a negative number for SiLU.
_SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": reference.LEAKY_SLOPE, "silu": -1.0}
ACTIVATIONS = tuple(_SLOPES)

_IDENTITY, _DENSE, _HALVING = _products.Identity(), _products.Dense(), _products.Convolution(False)


def bias_activation(
    x: Tensor, bias: Tensor, activation: str = "relu", dropout: float = 0.0
) -> Tensor:
    """Return dropout(activation(x + bias)) for `x` of shape (N, C) or (N, C, H, W)."""
    op = "bias_activation"
    _checks.floating(op, "x", x)
    if x.ndim not in (2, 4):
        raise ValueError(f"{op}: x must have shape (N, C) or (N, C, H, W), got {tuple(x.shape)}")
    _check_activation(op, x, bias, x.shape[1], activation, dropout)
    if bias.dtype is not x.dtype:
        x, bias = _checks.common_dtype(op, "x bias", x, bias)
    if not use_kernel(x):
        return reference.bias_activation(x, bias, activation, dropout)
    return _layer(x, None, bias, activation, dropout, _IDENTITY)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none", dropout: float = 0.0
) -> Tensor:
    """Return dropout(activation(x @ weight.T + bias)) for `x` (N, in) and `weight` (out, in)."""
    op = "linear"
    _checks.matrix(op, "x", x)
    _checks.floating(op, "weight", weight)
    if weight.ndim != 2 or weight.shape[1] != x.shape[1]:
        raise ValueError(
            f"{op}: weight must have shape (out, {x.shape[1]}), got {tuple(weight.shape)}"
        )
    _check_activation(op, x, bias, weight.shape[0], activation, dropout)
    x, weight, bias = _operands(op, x, weight, bias)
    if not use_kernel(x):
        return reference.linear(x, weight, bias, activation, dropout)
    return _layer(x, weight, bias, activation, dropout, _DENSE)


def halving_conv(x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none") -> Tensor:
    """A convolution of stride 2 and padding 1 with `weight` (out, in, 4, 4), and its activation."""
    x, weight, bias = _conv_operands("halving_conv", x, weight, bias, activation, 1)
    if not use_kernel(x):
        return reference.halving_conv(x, weight, bias, activation)
    return _layer(_products.channels_last(x), weight, bias, activation, 0.0, _HALVING)


def doubling_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    activation: str = "none",
    extra: tuple[int, int] = (0, 0),
) -> Tensor:
    """The transpose of `halving_conv`, with `weight` (in, out, 4, 4).

    Height and width are doubled, and then grow by `extra`, which is 0 or 1 for each.
    """
    x, weight, bias = _conv_operands("doubling_conv", x, weight, bias, activation, 0)
    if extra[0] not in (0, 1) or extra[1] not in (0, 1):
        raise ValueError(f"doubling_conv: extra must hold zeros and ones, got {extra}")
    if not use_kernel(x):
        return reference.doubling_conv(x, weight, bias, activation, extra)
    product = _products.Convolution(True, extra)
    return _layer(_products.channels_last(x), weight, bias, activation, 0.0, product)


def _check_activation(
    op: str, x: Tensor, bias: Tensor, channels: int, activation: str, dropout: float
) -> None:
    _checks.floating(op, "bias", bias)
    _checks.same_device(op, "bias", bias, x)
    if bias.shape != (channels,):
        raise ValueError(f"{op}: bias must have shape ({channels},), got {tuple(bias.shape)}")
    _checks.choice(op, "activation", activation, ACTIVATIONS)
    if not 0 <= dropout < 1:
        raise ValueError(f"{op}: dropout must lie in [0, 1), got {dropout}")


def _conv_operands(
    op: str, x: Tensor, weight: Tensor, bias: Tensor, activation: str, input_axis: int
) -> Any:
    _checks.floating(op, "x", x)
    _checks.floating(op, "weight", weight)
    if x.ndim != 4 or weight.shape[2:] != (4, 4) or weight.shape[input_axis] != x.shape[1]:
        raise ValueError(
            f"{op}: x must have shape (N, C, H, W) and weight "
            f"{'(out, C, 4, 4)' if input_axis else '(C, out, 4, 4)'}, "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    _check_activation(op, x, bias, weight.shape[1 - input_axis], activation, 0.0)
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
    x: Tensor, weight: Tensor | None, bias: Tensor, activation: str, dropout: float, product: Any
) -> Tensor:
    key, slope = draw_key(x) if dropout else None, _SLOPES[activation]
    if torch.is_grad_enabled():
        return _Layer.apply(x, weight, bias, slope, dropout, key, product)
    out = product.forward(x, weight)
    _activate_(out, None, bias, slope, dropout, key)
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
        saved = product.forward(x, weight)
        # SiLU's gradient needs its input. The others' need their output, so they work in place.
        out = torch.empty_like(saved) if slope < 0 else saved
        _activate_(out, saved if slope < 0 else None, bias, slope, dropout, key)
        ctx.save_for_backward(None if weight is None else x, weight, bias, saved, key)
        ctx.slope, ctx.dropout, ctx.product = slope, dropout, product
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        first_order_only("linear, bias_activation or a convolution")
        x, weight, bias, saved, key = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad, of_bias = _activate_backward(
            _products.channels_last(grad), saved, bias, ctx.slope, ctx.dropout, key, for_bias
        )
        of_x, of_weight = ctx.product.backward(grad, x, weight, for_x, for_weight)
        return of_x, of_weight, of_bias if for_bias else None, None, None, None, None
