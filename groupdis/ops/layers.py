"""Layers as a library product and one fused pass for bias, activation and dropout.

The arithmetic is in csrc/math/layers.h.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from groupdis import reference
from groupdis.ops import _checks, _products
from groupdis.ops._backend import apply, draw_key, first_order_only, use_kernel
from groupdis.ops._native import kernels

_activate_ = kernels.bias_activation_.default
_activate_backward = kernels.bias_activation_backward.default

# The kernel takes the slope for negative inputs, or a negative number for SiLU.
_SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": reference.LEAKY_SLOPE, "silu": -1.0}
ACTIVATIONS = tuple(_SLOPES)

Step = tuple[Any, str, float]  # a product from _products, an activation, a dropout rate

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
    return _run(x, [(_IDENTITY, activation, dropout)], None, bias)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none", dropout: float = 0.0
) -> Tensor:
    """Return dropout(activation(x @ weight.T + bias)) for `x` (N, in) and `weight` (out, in)."""
    return mlp(x, [(weight, bias, activation, dropout)])


def mlp(x: Tensor, layers: Sequence[tuple[Tensor, Tensor, str, float]]) -> Tensor:
    """Apply `linear` with each of `layers` as its other arguments, as one node for autograd."""
    op = "linear"
    _checks.matrix(op, "x", x)
    width, steps = x.shape[1], []
    parameters: list[Tensor] = []
    for weight, bias, activation, dropout in layers:
        _checks.floating(op, "weight", weight)
        if weight.ndim != 2 or weight.shape[1] != width:
            raise ValueError(
                f"{op}: weight must have shape (out, {width}), got {tuple(weight.shape)}"
            )
        width = weight.shape[0]
        _check_activation(op, x, bias, width, activation, dropout)
        x, weight, bias = _operands(op, x, weight, bias)
        steps.append((_DENSE, activation, dropout))
        parameters += weight, bias
    if use_kernel(x):
        return _run(x, steps, *parameters)
    for i, (_, activation, dropout) in enumerate(steps):
        x = reference.linear(x, parameters[2 * i], parameters[2 * i + 1], activation, dropout)
    return x


def halving_conv(x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none") -> Tensor:
    """A convolution of stride 2 and padding 1 with `weight` (out, in, 4, 4), and its activation."""
    x, weight, bias = _conv_operands("halving_conv", x, weight, bias, activation, 1)
    if not use_kernel(x):
        return reference.halving_conv(x, weight, bias, activation)
    return _run(_products.channels_last(x), [(_HALVING, activation, 0.0)], weight, bias)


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
    return _run(_products.channels_last(x), [(product, activation, 0.0)], weight, bias)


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


def _run(x: Tensor, steps: list[Step], *parameters: Any) -> Tensor:
    """`parameters` holds a weight and a bias for each step."""
    if torch.is_grad_enabled():
        return apply(_Layers, x, steps, *parameters)
    return _forward(x, steps, parameters, None)


def _forward(x: Tensor, steps: list[Step], parameters: tuple, tape: list | None) -> Tensor:
    for i, (product, activation, dropout) in enumerate(steps):
        weight, bias = parameters[2 * i : 2 * i + 2]
        key = draw_key(x) if dropout else None
        saved = product.forward(x, weight)
        # SiLU's gradient needs its input. The others' need their output, so they work in place.
        in_place = tape is None or activation != "silu"
        out = saved if in_place else torch.empty_like(saved)
        _activate_(out, None if in_place else saved, bias, _SLOPES[activation], dropout, key)
        if tape is not None:
            # Without an activation none is needed, so the caller may change the output in place.
            needed = None if activation == "none" else saved
            tape += None if weight is None else x, weight, bias, needed, key
        x = out
    return x


class _Layers(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: list[Step], *parameters: Any) -> Tensor:
        tape: list[Tensor | None] = []
        out = _forward(x, steps, parameters, tape)
        ctx.save_for_backward(*tape)
        ctx.steps = steps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        first_order_only("linear, bias_activation or a convolution")
        tape, needs = list(ctx.saved_tensors), ctx.needs_input_grad
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # so that each layer's are freed once it is done
        grad = _products.channels_last(grad)
        grads: tuple = ()
        for i in reversed(range(len(ctx.steps))):
            product, activation, dropout = ctx.steps[i]
            key, saved, bias, weight, x = (tape.pop() for _ in range(5))
            for_weight, for_bias = needs[2 * i + 2 : 2 * i + 4]
            changes = activation != "none" or dropout > 0
            if changes or for_bias:
                saved = grad if saved is None else saved
                changed, of_bias = _activate_backward(
                    grad, saved, bias, _SLOPES[activation], dropout, key, for_bias
                )
                grad = changed if changes else grad
            saved = changed = None
            grad, of_weight = product.backward(grad, x, weight, i > 0 or needs[0], for_weight)
            grads = of_weight, of_bias if for_bias else None, *grads
        return grad, None, *grads
