"""Matrix products and convolutions: which library routine to call, and in which layout.

Each class has `forward(x, weight)`, and `backward(grad, x, weight, for_x, for_weight)` that returns
the two gradients. Results have their channels last in memory, as the bias kernel needs.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis.ops._native import build, instruction_set

_CPU_HAS_BFLOAT16 = bool(build.bfloat16_instructions) and instruction_set == "avx512"

# MKL, which torch.mm calls, leaves AVX-512 unused on AMD processors; oneDNN does not.
_PREFER_ONEDNN = (
    build.amd_processor and instruction_set == "avx512" and torch.backends.mkldnn.is_available()
)
_ONEDNN_FROM = 1 << 21  # multiplications; below this its set-up costs more than it gains


def fast_at_bfloat16(device: torch.device) -> bool:
    """Say whether `device` has instructions for bfloat16 products."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and _CPU_HAS_BFLOAT16


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.contiguous()


def _widened_where_slow(product: Callable) -> Callable:
    """Without instructions for 16-bit products, a CPU is many times faster through float32."""

    @wraps(product)
    def run(*arguments: Any) -> Any:
        first = arguments[0]
        native = _CPU_HAS_BFLOAT16 and first.dtype is torch.bfloat16
        if first.itemsize > 2 or not first.is_cpu or native:
            return product(*arguments)
        result = product(*[a.float() if isinstance(a, Tensor) else a for a in arguments])
        if isinstance(result, Tensor):
            return result.to(first.dtype)
        return [None if part is None else part.to(first.dtype) for part in result]

    return run


@_widened_where_slow
def _times_transposed(a: Tensor, b: Tensor) -> Tensor:
    if (
        _PREFER_ONEDNN
        and a.is_cpu
        and a.dtype is torch.float32
        and a.shape[0] >= 16
        and a.numel() * b.shape[0] >= _ONEDNN_FROM
        and not torch.compiler.is_compiling()
    ):
        dense = b if b.T.is_contiguous() else b.contiguous()
        return torch.ops.mkldnn._linear_pointwise(a, dense, None, "none", [], "")
    return F.linear(a, b)


class Identity:
    @staticmethod
    def forward(x: Tensor, weight: None) -> Tensor:
        return x.clone(
            memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format
        )

    @staticmethod
    def backward(grad: Tensor, x: Tensor, weight: None, for_x: bool, for_weight: bool) -> tuple:
        return grad, None


class Dense:
    forward = staticmethod(_times_transposed)

    @staticmethod
    def backward(grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> tuple:
        return (
            _times_transposed(grad, weight.T) if for_x else None,
            _times_transposed(grad.T, x.T) if for_weight else None,
        )


@_widened_where_slow
def _convolve(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    out = torch.convolution(x, weight, None, (2, 2), (1, 1), (1, 1), transposed, (0, 0), 1)
    return channels_last(out)


@_widened_where_slow
def convolution_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, transposed: bool, wanted: tuple[bool, bool]
) -> Any:
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, (2, 2), (1, 1), (1, 1), transposed, (0, 0), 1, (*wanted, False)
    )[:2]


class Halving:
    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return _convolve(x, weight, False)

    @staticmethod
    def backward(grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> tuple:
        return convolution_gradients(grad, x, weight, False, (for_x, for_weight))


class Doubling:
    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return _convolve(x, weight, True)

    @staticmethod
    def backward(grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> tuple:
        return convolution_gradients(grad, x, weight, True, (for_x, for_weight))
