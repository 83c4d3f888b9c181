"""Matrix products and convolutions: which library routine to call, and in which layout.

Each class has `forward(x, weight)`, and `backward(grad, x, weight, for_x, for_weight)` that returns
the two gradients. Results have their channels last in memory, as the bias kernel needs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupdis.ops._native import build, instruction_set, kernels

_CPU_HAS_BFLOAT16 = bool(build.bfloat16_instructions) and instruction_set == "avx512"

# MKL, which torch.mm calls, leaves AVX-512 unused on AMD processors; oneDNN does not.
_PREFER_ONEDNN = (
    build.amd_processor and instruction_set == "avx512" and torch.backends.mkldnn.is_available()
)
# In multiplications: below these, threads, and then oneDNN's set-up, cost more than they gain.
_SMALL_PRODUCT, _ONEDNN_FROM = 1 << 19, 1 << 21
_FOLD_CHANNELS = 16  # up to here, `_fold` beats oneDNN at a transposed convolution


def fast_at_bfloat16(device: torch.device) -> bool:
    """Say whether `device` has instructions for bfloat16 products."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and _CPU_HAS_BFLOAT16


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.contiguous()


def _widened_where_slow(product: Callable) -> Callable:
    """Without instructions for 16-bit products, a CPU is many times faster through float32."""

    def run(*arguments: Any) -> Any:
        first = arguments[0]
        native = _CPU_HAS_BFLOAT16 and first.dtype is torch.bfloat16
        if first.itemsize > 2 or not first.is_cpu or native:
            return product(*arguments)
        with torch.autocast("cpu", enabled=False):
            result = product(*[a.float() if isinstance(a, Tensor) else a for a in arguments])
        if isinstance(result, Tensor):
            return result.to(first.dtype)
        return [None if part is None else part.to(first.dtype) for part in result]

    return run


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is not torch.float32 or not a.is_cpu:
        return _mm(a, b)
    rows, work = a.shape[0], a.numel() * b.shape[1]
    if work < _SMALL_PRODUCT or torch.compiler.is_compiling():
        return torch.mm(a, b)
    if rows == 1 and (parts := math.gcd(b.shape[1], torch.get_num_threads())) > 1:
        # The library gives a single row one thread, but shares out a batch of products.
        columns = b.unflatten(1, (parts, -1)).transpose(0, 1)
        return torch.bmm(a.expand(parts, 1, -1), columns).view(1, -1).clone()
    if _PREFER_ONEDNN and rows >= 16 and work >= _ONEDNN_FROM:
        weight = b.t() if b.is_contiguous() else b.t().contiguous()
        return torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
    return torch.mm(a, b)


_mm = _widened_where_slow(torch.mm)


class Identity(NamedTuple):
    def forward(self, x: Tensor, weight: None) -> Tensor:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return x.clone(memory_format=layout)

    def backward(self, grad: Tensor, x: None, weight: None, for_x: bool, for_weight: bool) -> Any:
        return grad, None


class Dense(NamedTuple):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return _multiply(x, weight.t())

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
    ) -> Any:
        return (
            _multiply(grad, weight) if for_x else None,
            _multiply(grad.t(), x) if for_weight else None,
        )


class Convolution(NamedTuple):
    """Of size 4 x 4, stride 2 and padding 1."""

    transposed: bool
    extra: tuple[int, int] = (0, 0)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.is_cpu and (values := x.numel()):
            if self.transposed:
                if (
                    weight.shape[1] <= _FOLD_CHANNELS
                    or values * weight.shape[1] * 16 < _ONEDNN_FROM
                ):
                    return _fold(x, weight, self.extra)
            elif values * weight.shape[0] * 4 < _ONEDNN_FROM:
                return channels_last(
                    _unfolding_convolution(x, weight, (4, 4), None, (2, 2), (1, 1))
                )
        return channels_last(_convolution(x, weight, None, *self._geometry()))

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
    ) -> Any:
        fold = for_x and not self.transposed and x.is_cpu and 0 < x.shape[1] <= _FOLD_CHANNELS
        wanted = for_x and not fold, for_weight, False
        of_x, of_weight, _ = _convolution_backward(grad, x, weight, None, *self._geometry(), wanted)
        return _fold(grad, weight, (x.shape[2] % 2, x.shape[3] % 2)) if fold else of_x, of_weight

    def _geometry(self) -> tuple:
        return (2, 2), (1, 1), (1, 1), self.transposed, self.extra, 1


_convolution = _widened_where_slow(torch.ops.aten.convolution.default)
_unfolding_convolution = _widened_where_slow(torch._C._nn.thnn_conv2d)  # type: ignore[attr-defined]
_convolution_backward = _widened_where_slow(torch.ops.aten.convolution_backward.default)


@_widened_where_slow
def _fold(x: Tensor, weight: Tensor, extra: tuple[int, int]) -> Tensor:
    """A transposed convolution as a matrix product whose patches are then added.

    oneDNN spreads output channels over SIMD lanes, so with few of them it is slower than this.
    """
    count, _, height, width = x.shape
    shape = count, weight.shape[1], 2 * height + extra[0], 2 * width + extra[1]
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    taps = weight.permute(0, 2, 3, 1).flatten(1)
    pixels, lines = x.permute(0, 2, 3, 1), out.permute(0, 2, 3, 1)
    run = max(1, (1 << 19) // (height * width * taps.shape[1]))  # so that patches stay in the cache
    for start in range(0, count, run):
        source, target = (
            (pixels, lines)
            if count <= run
            else (pixels[start : start + run], lines[start : start + run])
        )
        kernels.fold_patches_.default(target, _multiply(source.flatten(0, 2), taps))
    return out
