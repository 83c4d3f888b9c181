"""Layers as a library's product and one fused pass for bias, activation and dropout.

This is how a GPU runs wide convolutions and large dense layers, on cuDNN and cuBLAS. Each product
has `forward(x, weight)`, and `of_x(grad, x, weight)` and `of_weight(grad, x, weight)` for the two
gradients. Results have their channels last in memory, as the pass in csrc/math/layers.h needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis.ops._backend import apply, draw_key, first_order_only
from groupdis.ops._branches import Branches
from groupdis.ops._fakes import returns_nothing
from groupdis.ops._native import kernels

_activate_ = kernels.bias_activation_.default
_activate_backward = kernels.bias_activation_backward.default
_conv_backward = torch.ops.aten.convolution_backward.default

Step = tuple[Any, float, float]  # a product, the activation's slope, a dropout rate


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.contiguous()


class Identity(NamedTuple):
    def forward(self, x: Tensor, weight: None) -> Tensor:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return x.clone(memory_format=layout)

    def of_x(self, grad: Tensor, x: None, weight: None) -> Tensor:
        return grad


class Dense(NamedTuple):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.t()

    def of_x(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def of_weight(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return grad.t() @ x


class Convolution(NamedTuple):
    """Of size 4 x 4, stride 2 and padding 1."""

    transposed: bool
    extra: tuple[int, int] = (0, 0)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return channels_last(torch.convolution(x, weight, None, *self._geometry()))

    def of_x(self, *operands: Tensor) -> Tensor:
        return _conv_backward(*operands, None, *self._geometry(), (True, False, False))[0]

    def of_weight(self, *operands: Tensor) -> Tensor:
        return _conv_backward(*operands, None, *self._geometry(), (False, True, False))[1]

    def _geometry(self) -> tuple:
        return (2, 2), (1, 1), (1, 1), self.transposed, self.extra, 1


def run(x: Tensor, steps: list[Step], parameters: Sequence[Any]) -> Tensor:
    """`parameters` holds a weight and a bias for each step."""
    if torch.is_grad_enabled():
        return apply(_Layers, x, steps, *parameters)
    return _forward(x, steps, parameters, None)


def _forward(x: Tensor, steps: list[Step], parameters: Sequence[Any], tape: list | None) -> Tensor:
    for i, (product, slope, dropout) in enumerate(steps):
        weight, bias = parameters[2 * i : 2 * i + 2]
        key = draw_key(x) if dropout else None
        saved = product.forward(x, weight)
        # SiLU's gradient needs its input. The others' need their output, so they work in place.
        in_place = tape is None or slope >= 0
        out = saved if in_place else torch.empty_like(saved)
        _activate_(out, None if in_place else saved, bias, slope, dropout, key)
        if tape is not None:
            # Without an activation none is needed, so the caller may change the output in place.
            needed = None if slope == 1 else saved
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
    def backward(ctx: Any, grad: Any) -> tuple:
        first_order_only("linear, bias_activation or a convolution")
        tape, needs = list(ctx.saved_tensors), ctx.needs_input_grad
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # so that each layer's are freed once it is done
        grads: tuple = ()
        with Branches() as aside:
            for i in reversed(range(len(ctx.steps))):
                product, slope, dropout = ctx.steps[i]
                key, saved, bias, weight, x = (tape.pop() for _ in range(5))
                for_weight, for_bias = needs[2 * i + 2 : 2 * i + 4]
                changes, grad = slope != 1 or dropout > 0, channels_last(grad)
                if changes or for_bias:
                    saved = grad if saved is None else saved
                    changed, of_bias = _activate_backward(
                        grad, saved, bias, slope, dropout, key, for_bias
                    )
                    grad = changed if changes else grad
                saved = changed = None
                of_weight = aside(product.of_weight, grad, x, weight) if for_weight else None
                grad = product.of_x(grad, x, weight) if i > 0 or needs[0] else None
                grads = of_weight, of_bias if for_bias else None, *grads
        return grad, None, *grads


register_fake(_activate_, returns_nothing)


@register_fake(_activate_backward)
def _fake_bias_activation_backward(
    grad: Tensor,
    saved: Tensor,
    bias: Tensor,
    slope: float,
    dropout: float,
    key: Tensor | None,
    for_bias: bool,
) -> tuple[Tensor, Tensor]:
    of_x = torch.empty_like(saved) if slope != 1 or dropout > 0 else saved.new_empty(0)
    return of_x, saved.new_empty(saved.shape[1] if for_bias else 0)
