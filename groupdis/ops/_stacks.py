"""Whole stacks of layers on our own products, in one call each way.

See csrc/ops/stacks for the arguments.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis.ops._backend import apply, draw_key, first_order_only
from groupdis.ops._fakes import rows_like, wide_empty
from groupdis.ops._native import kernels

_dense = kernels.dense_layers.default
_dense_backward = kernels.dense_layers_backward.default
_convs = kernels.conv_layers.default
_convs_backward = kernels.conv_layers_backward.default


def dense(
    x: Tensor, parameters: list[Tensor], settings: list[float], wide: bool, contested: bool = False
) -> Any:
    if contested or torch.is_grad_enabled():
        return apply(_Dense, x, settings, wide, contested, *parameters)
    return _dense(x, parameters, settings, _keys(x, settings), wide, False, False)[0]


def convolutions(
    x: Tensor,
    parameters: list[Tensor],
    slopes: list[float],
    sizes: list[int],
    rows: bool,
    planar: bool,
) -> Tensor:
    if torch.is_grad_enabled():
        return apply(_Convolutions, x, slopes, sizes, rows, planar, *parameters)
    return _convs(x, parameters, slopes, sizes, rows, planar, False)[0]


def _keys(x: Tensor, settings: list[float]) -> list[Tensor]:
    return [draw_key(x) for dropout in settings[1::2] if dropout]


class _Dense(Function):
    """If `contested`, the result comes twice: to train the parameters, and to train `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, settings: list[float], wide: bool, contested: bool, *parameters: Tensor
    ) -> Any:
        keys = _keys(x, settings)
        tape, *outs = _dense(x, parameters, settings, keys, wide, contested, True)
        ctx.save_for_backward(x, tape, *parameters, *keys)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        return tuple(outs) if contested else outs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        first_order_only("linear or mlp")
        (x, tape, *rest), count = ctx.saved_tensors, len(ctx.settings)
        given = x, tape, rest[:count], ctx.settings, rest[count:]
        for_x = grads[-1] is not None and ctx.needs_input_grad[0]
        for_parameters = grads[0] is not None and any(ctx.needs_input_grad[4:])
        if not (for_x or for_parameters):
            return (None,) * (4 + count)
        grad = grads[0] if for_parameters else grads[-1]
        rival = grads[1] if len(grads) == 2 else None
        found = _dense_backward(grad, rival, *given, for_x, for_parameters)
        of_parameters = found[-count:] if for_parameters else [None] * count
        return found[0] if for_x else None, None, None, None, *of_parameters


class _Convolutions(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        slopes: list[float],
        sizes: list[int],
        rows: bool,
        planar: bool,
        *parameters: Tensor,
    ) -> Tensor:
        out, tape = _convs(x, parameters, slopes, sizes, rows, planar, True)
        ctx.save_for_backward(x, tape, *parameters)
        ctx.slopes, ctx.sizes = slopes, sizes
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:
        first_order_only("halving_conv or doubling_conv")
        needs = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        (x, tape, *parameters), for_parameters = ctx.saved_tensors, any(needs[5:])
        found = _convs_backward(
            grad, x, tape, parameters, ctx.slopes, ctx.sizes, needs[0], for_parameters
        )
        of_parameters = found[-len(parameters) :] if for_parameters else [None] * len(parameters)
        return found[0] if needs[0] else None, None, None, None, None, *of_parameters


@register_fake(_dense)
def _fake_dense_layers(
    x: Tensor,
    parameters: list[Tensor],
    settings: list[float],
    keys: list[Tensor],
    wide: bool,
    twice: bool,
    taped: bool,
) -> list[Tensor]:
    *inner, last = (bias.shape[0] for bias in parameters[1::2])
    saved = sum(2 * width if settings[2 * i] < 0 else width for i, width in enumerate(inner))
    saved += last if settings[-2] != 1 else 0
    like, rows = parameters[0], x.shape[0]
    out = wide_empty(like, rows, last) if wide else like.new_empty(rows, last)
    return [like.new_empty(rows * saved)] * taped + [out] + [wide_empty(like, rows, last)] * twice


@register_fake(_dense_backward)
def _fake_dense_layers_backward(_: Tensor, __: Any, x: Tensor, *rest: Any) -> list[Tensor]:
    parameters, (for_x, for_parameters) = rest[1], rest[-2:]
    return [rows_like(tensor) for tensor in [x] * for_x + parameters * for_parameters]


def _empty_images(like: Tensor, *shape: int, planar: bool = False) -> Tensor:
    if planar or len(shape) != 4:
        return like.new_empty(shape)
    _, channels, height, width = shape
    return like.new_empty_strided(shape, (height * width * channels, 1, width * channels, channels))


@register_fake(_convs)
def _fake_conv_layers(
    x: Tensor,
    parameters: list[Tensor],
    slopes: list[float],
    sizes: list[int],
    rows: bool,
    planar: bool,
    taped: bool,
) -> tuple[Tensor, Tensor]:
    biases = parameters[1::2]
    values = [bias.shape[0] * sizes[2 * i + 2] * sizes[2 * i + 3] for i, bias in enumerate(biases)]
    shape = values[-1:] if rows else [biases[-1].shape[0], *sizes[-2:]]
    saved = sum(values[:-1] if slopes[-1] == 1 else values) if taped else 0
    return _empty_images(x, x.shape[0], *shape, planar=planar), x.new_empty(x.shape[0] * saved)


@register_fake(_convs_backward)
def _fake_conv_layers_backward(_: Tensor, x: Tensor, __: Tensor, *rest: Any) -> list[Tensor]:
    parameters, (for_x, for_parameters) = rest[0], rest[-2:]
    return [
        _empty_images(tensor, *tensor.shape) for tensor in [x] * for_x + parameters * for_parameters
    ]
