"""Dense layers and convolutions with their bias, activation and dropout, alone or in stacks.

A CPU runs a stack on our own products (`_stacks`). So does a GPU for a small MLP and for narrow
convolutions, and it leaves the rest to its libraries (`_library`).
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from groupdis import reference
from groupdis.ops import _checks, _library, _stacks
from groupdis.ops._backend import fast_at_bfloat16, use_kernel
from groupdis.ops._cases import Case, add_cases

# The kernels take the slope for negative inputs, or a negative number for SiLU.
_SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": reference.LEAKY_SLOPE, "silu": -1.0}
ACTIVATIONS = tuple(_SLOPES)

DenseLayer = tuple[Tensor, Tensor, str, float]  # weight, bias, activation, dropout
HalvingLayer = tuple[Tensor, Tensor, str]  # weight, bias, activation
DoublingLayer = tuple[Tensor, Tensor, str, tuple[int, int]]  # weight, bias, activation, extra

_CPU_PRODUCTS = {torch.float32, torch.float64} | (
    {torch.bfloat16} if fast_at_bfloat16(torch.device("cpu")) else set()
)
_ROUNDED_AS_READ = (torch.float32, torch.bfloat16), (torch.float32, torch.float16)
# On a GPU, an MLP within these limits has too little work to outlast the launches of cuBLAS.
_SMALL_ROWS, _SMALL_WEIGHTS, _SMALL_WORK = 1 << 10, 1 << 19, 1 << 25
# Our convolutions there use no tensor cores. cuDNN's win on layers with more pairs of channels.
_NARROW_PAIRS, _MOST_VALUES = 64 * 64, 1 << 30
_PICTURE_CHANNELS = 4  # up to here, our stacks read and write planes as fast as pixels


def bias_activation(
    x: Tensor, bias: Tensor, activation: str = "relu", dropout: float = 0.0
) -> Tensor:
    """Return dropout(activation(x + bias)) for `x` of shape (N, C) or (N, C, H, W)."""
    op = "bias_activation"
    _checks.floating(op, "x", x)
    if x.ndim not in (2, 4):
        raise ValueError(f"{op}: x must have shape (N, C) or (N, C, H, W), got {tuple(x.shape)}")
    _checks.floating(op, "bias", bias)
    _checks.same_device(op, "bias", bias, x)
    slope = _slope(op, bias, x.shape[1], activation, dropout)
    if bias.dtype is not x.dtype:
        x, bias = _checks.common_dtype(op, "x bias", x, bias)
    if not use_kernel(x):
        return reference.bias_activation(x, bias, activation, dropout)
    return _library.run(x, [(_library.Identity(), slope, dropout)], [None, bias])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none", dropout: float = 0.0
) -> Tensor:
    """Return dropout(activation(x @ weight.T + bias)) for `x` (N, in) and `weight` (out, in)."""
    return mlp(x, [(weight, bias, activation, dropout)])


def mlp(x: Tensor, layers: Sequence[DenseLayer], wide: bool = False) -> Tensor:
    """Apply `linear` with each of `layers` as its other arguments.

    Beside 16-bit weights `x` may be float32, and with `wide` the result is.
    """
    return _mlp(x, layers, wide, False)


def contested_mlp(x: Tensor, layers: Sequence[DenseLayer]) -> tuple[Tensor, Tensor]:
    """Run a critic once for both sides of a game, and return its result twice, in at least float32.

    A loss on the first trains the layers alone. A loss on the second trains only what made `x`,
    and sees no dropout.
    """
    return _mlp(x, layers, True, True)


def halving_conv(x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none") -> Tensor:
    """A convolution of stride 2 and padding 1 with `weight` (out, in, 4, 4), and its activation."""
    return halving_convs(x, [(weight, bias, activation)])


def halving_convs(x: Tensor, layers: Sequence[HalvingLayer], flatten: bool = False) -> Tensor:
    """Apply `halving_conv` with each of `layers` as its other arguments.

    With `flatten`, the result is (N, H * W * C), with the channels last.
    """
    return _convs("halving_conv", x, layers, None, flatten, False)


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
    return _convs("doubling_conv", x, [(weight, bias, activation, extra)], None, False, False)


def doubling_convs(
    x: Tensor, layers: Sequence[DoublingLayer], unflatten: tuple[int, int, int] | None = None
) -> Tensor:
    """Apply `doubling_conv` with each of `layers`. The result lies in memory as `laid_out` says.

    With `unflatten` = (C, H, W), `x` is (N, H * W * C), with the channels last.
    """
    return _convs("doubling_conv", x, layers, unflatten, False, True)


def laid_out(images: Tensor) -> Tensor:
    """Return images (N, C, H, W) in the memory layout that stacks of convolutions prefer."""
    if images.shape[1] <= _PICTURE_CHANNELS and use_kernel(images):
        return images.contiguous()
    return images.contiguous(memory_format=torch.channels_last)


def _all_our_own(x: Tensor) -> bool:
    return x.is_cpu


def _is_small(rows: int, layers: Sequence[DenseLayer]) -> bool:
    weights = sum(layer[0].numel() for layer in layers)
    return rows <= _SMALL_ROWS and weights <= _SMALL_WEIGHTS and rows * weights <= _SMALL_WORK


def _is_narrow(count: int, channels: list[int], sizes: list[int]) -> bool:
    levels = zip(channels, sizes[::2], sizes[1::2], strict=True)
    narrow = all(a * b <= _NARROW_PAIRS for a, b in pairwise(channels))
    return narrow and all(count * c * h * w < _MOST_VALUES for c, h, w in levels)


def _mlp(x: Tensor, layers: Sequence[DenseLayer], wide: bool, contested: bool) -> Any:
    op = "linear"
    _checks.matrix(op, "x", x)
    x, parameters = _operands(op, x, layers)
    widths, settings = [x.shape[1]], []
    for weight, bias, activation, dropout in layers:
        shape = weight.shape
        if len(shape) != 2 or shape[1] != widths[-1]:
            raise ValueError(
                f"{op}: weight must have shape (out, {widths[-1]}), got {tuple(shape)}"
            )
        widths.append(shape[0])
        settings += [_slope(op, bias, shape[0], activation, dropout), dropout]
    if not layers:
        return (x.detach(), x) if contested else x
    dtype, native = parameters[0].dtype, use_kernel(x) and 0 not in widths
    own = native and (_all_our_own(x) or _is_small(x.shape[0], layers))
    if contested and (not own or any(settings[1::2])):
        frozen = [(weight.detach(), bias.detach(), kind, 0.0) for weight, bias, kind, _ in layers]
        return mlp(x.detach(), layers, wide), mlp(x, frozen, wide)
    if own and (dtype in _CPU_PRODUCTS or not x.is_cpu):
        return _stacks.dense(x, parameters, settings, wide, contested)
    if own:
        out = _stacks.dense(x.float(), [p.float() for p in parameters], settings, wide, contested)
        return out if wide else out.to(dtype)
    x = x.to(dtype)
    if native:
        slopes_and_rates = zip(settings[::2], settings[1::2], strict=True)
        x = _library.run(x, [(_library.Dense(), *pair) for pair in slopes_and_rates], parameters)
    else:
        for i, (_, _, activation, dropout) in enumerate(layers):
            x = reference.linear(x, parameters[2 * i], parameters[2 * i + 1], activation, dropout)
    return reference.widened(x) if wide else x


def _convs(
    op: str,
    x: Tensor,
    layers: Sequence[Any],
    unflatten: tuple[int, int, int] | None,
    flatten: bool,
    as_laid_out: bool,
) -> Tensor:
    doubling = op == "doubling_conv"
    _checks.floating(op, "x", x)
    x, parameters = _operands(op, x, layers)
    slopes, sizes, channels = _conv_shapes(op, x, layers, unflatten, doubling)
    native, dtype = use_kernel(x) and 0 not in channels, parameters[0].dtype
    if x.dtype is not dtype:
        x = x.to(dtype)
    if native and (_all_our_own(x) or _is_narrow(x.shape[0], channels, sizes)):
        rest = slopes, sizes, flatten, as_laid_out and channels[-1] <= _PICTURE_CHANNELS
        if dtype in _CPU_PRODUCTS or not x.is_cpu:
            return _stacks.convolutions(x, parameters, *rest)
        return _stacks.convolutions(x.float(), [p.float() for p in parameters], *rest).to(dtype)
    if unflatten:
        x = x.unflatten(1, (sizes[0], sizes[1], channels[0])).permute(0, 3, 1, 2)
    if native:
        products = [_library.Convolution(doubling, *layer[3:]) for layer in layers]
        steps = [(product, slope, 0.0) for product, slope in zip(products, slopes, strict=True)]
        x = _library.run(_library.channels_last(x), steps, parameters)
    else:
        twin: Any = reference.doubling_conv if doubling else reference.halving_conv
        for i, layer in enumerate(layers):
            x = twin(x, parameters[2 * i], parameters[2 * i + 1], *layer[2:])
    return x.permute(0, 2, 3, 1).flatten(1) if flatten else x


def _conv_shapes(
    op: str,
    x: Tensor,
    layers: Sequence[Any],
    unflatten: tuple[int, int, int] | None,
    doubling: bool,
) -> tuple[list[float], list[int], list[int]]:
    """Return each layer's slope, and the sizes and channels from the input on."""
    given = x.shape
    if not layers:
        raise ValueError(f"{op}: there must be at least one layer")
    if unflatten and given[1:] != (unflatten[0] * unflatten[1] * unflatten[2],):
        raise ValueError(f"{op}: x must hold images of {unflatten} as rows, got {tuple(given)}")
    if not unflatten and len(given) != 4:
        raise ValueError(f"{op}: x must have shape (N, C, H, W), got {tuple(given)}")
    count, height, width = unflatten or given[1:]
    slopes, sizes, channels = [], [height, width], [count]
    for layer in layers:
        shape = layer[0].shape
        if len(shape) != 4 or shape[2] != 4 or shape[3] != 4 or shape[1 - doubling] != count:
            wanted = f"{count}, out" if doubling else f"out, {count}"
            raise ValueError(f"{op}: weight must have shape ({wanted}, 4, 4), got {tuple(shape)}")
        if min(height, width) < 2 - doubling:
            raise ValueError(f"{op}: images of {height} x {width} are too small")
        if not doubling:
            count, height, width = shape[0], height // 2, width // 2
        elif (extra := layer[3])[0] in (0, 1) and extra[1] in (0, 1):
            count, height, width = shape[1], 2 * height + extra[0], 2 * width + extra[1]
        else:
            raise ValueError(f"{op}: extra must hold zeros and ones, got {extra}")
        slopes.append(_slope(op, layer[1], count, layer[2], 0.0))
        sizes += [height, width]
        channels.append(count)
    return slopes, sizes, channels


def _slope(op: str, bias: Tensor, channels: int, activation: str, dropout: float) -> float:
    """Check what follows a product, and return the activation as the kernels take it."""
    if bias.shape != (channels,):
        raise ValueError(f"{op}: bias must have shape ({channels},), got {tuple(bias.shape)}")
    if not 0 <= dropout < 1:
        raise ValueError(f"{op}: dropout must lie in [0, 1), got {dropout}")
    if activation not in _SLOPES:
        _checks.choice(op, "activation", activation, ACTIVATIONS)
    return _SLOPES[activation]


def _operands(op: str, x: Tensor, layers: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
    """Return `x` and all weights and biases, cast as autocast does for PyTorch's own layers."""
    parameters = [parameter for layer in layers for parameter in layer[:2]]
    on_cpu, dtypes = x.is_cpu, set()
    for i, parameter in enumerate(parameters):
        if not (isinstance(parameter, Tensor) and parameter.dtype in _checks.FLOATS):
            _checks.floating(op, ("weight", "bias")[i % 2], parameter)
        if not (on_cpu and parameter.is_cpu):
            _checks.same_device(op, ("weight", "bias")[i % 2], parameter, x)
        dtypes.add(parameter.dtype)
    device = "cpu" if on_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
        return x.to(dtype), [parameter.to(dtype) for parameter in parameters]
    if len(dtypes) != 1 or not (x.dtype in dtypes or (x.dtype, *dtypes) in _ROUNDED_AS_READ):
        names = "x" + " weight bias" * len(layers)
        x, *parameters = _checks.common_dtype(op, names, x, *parameters)
    return x, parameters


add_cases(
    Case("bias_activation", [(37, 19), (19,)], lambda g, n, x, b: bias_activation(x, b, "silu")),
    Case("linear", [(37, 19), (5, 19), (5,)], lambda g, n, *x: linear(*x)),
    Case("halving_conv", [(2, 3, 9, 8), (5, 3, 4, 4), (5,)], lambda g, n, *x: halving_conv(*x)),
    Case("doubling_conv", [(2, 5, 4, 3), (5, 3, 4, 4), (3,)], lambda g, n, *x: doubling_conv(*x)),
)
