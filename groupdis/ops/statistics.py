"""Statistics of each column over a batch. The arithmetic is in csrc/math/statistics.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import first_order_only, mark_written, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import returns_nothing, rows_like
from groupdis.ops._native import kernels

_standardize = kernels.standardize.default
_standardize_backward = kernels.standardize_backward.default
_track_ = kernels.track_signal_.default


def standardize(x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Return (x - mean) / sqrt(variance + epsilon) over the rows of `x` (N, D)."""
    _checks.matrix("standardize", "x", x)
    if not epsilon >= 0:
        raise ValueError(f"standardize: epsilon must not be negative, got {epsilon}")
    standardized = _Standardize.apply if use_kernel(x) else reference.standardize
    return standardized(reference.widened(x), epsilon).to(x.dtype)


def track_signal_(
    signal: Tensor,
    noise: Tensor,
    mask: Tensor,
    mu: Tensor,
    logvar: Tensor,
    sizes: Sequence[int],
    rate: float,
    share: float,
    enough: float,
) -> None:
    """Update running statistics (D,) of a batch of Gaussians (N, D), in place.

    `signal` moves by `rate` toward the variance of `mu`, and `noise` toward the mean variance. The
    columns are codes of `sizes`, side by side. `mask` becomes 1 where signal / noise is at least
    `share` of the best in its code, or at least `enough`, and otherwise 0.
    """
    op = "track_signal_"
    _checks.matrix(op, "mu", mu)
    _checks.same_shape(op, "logvar", logvar, mu)
    state, width = [signal, noise, mask], mu.shape[1]
    for name, tensor in zip(("signal", "noise", "mask"), state, strict=True):
        _checks.floating(op, name, tensor)
        _checks.same_device(op, name, tensor, mu)
        if tensor.shape != (width,) or tensor.dtype is not signal.dtype:
            raise ValueError(
                f"{op}: {name} must have shape ({width},) and the dtype of signal, "
                f"got {tuple(tensor.shape)} and {tensor.dtype}"
            )
    if sum(sizes) != width or min(sizes, default=1) < 1:
        raise ValueError(f"{op}: sizes must be positive and add up to {width}, got {tuple(sizes)}")
    with torch.no_grad():
        rest = mu.to(signal.dtype), logvar.to(signal.dtype), sizes, rate, share, enough
        if not (use_kernel(mu) and all(t.itemsize > 2 and t.is_contiguous() for t in state)):
            return reference.track_signal_(signal, noise, mask, *rest)
        _track_(signal, noise, mask, *rest)
    mark_written(state)


class _Standardize(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.epsilon = epsilon
        ctx.set_materialize_grads(False)
        return _standardize(x, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:
        first_order_only("standardize")
        if grad is None:
            return None, None
        return _standardize_backward(grad, *ctx.saved_tensors, ctx.epsilon), None


register_fake(_standardize, lambda x, epsilon: rows_like(x))
register_fake(_standardize_backward, lambda grad, x, epsilon: rows_like(x))
register_fake(_track_, returns_nothing)


def _tracking_case(groups: Tensor, num_groups: int | None, *operands: Tensor) -> tuple:
    mu, logvar, state = operands
    signal, noise, mask = (row.exp() for row in reference.widened(state.detach()))
    track_signal_(signal, noise, mask, mu, logvar, [12, 7], 0.3, 0.5, 2.0)
    return signal, noise, mask


add_cases(
    Case("standardize", 1, lambda g, n, x: standardize(x, 0.1), cancels=True, mixes_groups=True),
    Case("track_signal_", [(37, 19), (37, 19), (3, 19)], _tracking_case, measures=3),
)
