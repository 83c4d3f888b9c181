"""Ops on whole pictures. The arithmetic is in csrc/math/blend.h and likeness.h."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import apply, first_order_only, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import rows_like, wide_empty
from groupdis.ops._native import kernels
from groupdis.ops.images import MAX_WARP_PIXELS
from groupdis.ops.losses import gradient_is_due, hand_over

_blend = kernels.blend_warped.default
_likeness = kernels.likeness_loss.default

SHIFTS_AND_GATES = 4


def blend_warped(
    base: Tensor, first: Tensor, second: Tensor, steering: Tensor, reach: float = 1.0
) -> Tensor:
    """Correct the pictures `base` (N, C, H, W) by two others, both read at displaced points:

        base + rest + gate0 * (first(p + shift) - base) + gate1 * (second(p + shift) - base)

    The planes of `steering` (N, 4 + C, H, W) are the shift across and down, in units of `reach`
    pixels, the two gates, and the rest. Reads are bilinear, and the edge repeats beyond it.
    The result is in at least float32.
    """
    op = "blend_warped"
    _require_pictures(op, "base", base)
    _checks.same_shape(op, "first", first, base)
    _checks.same_shape(op, "second", second, base)
    _checks.floating(op, "steering", steering)
    _checks.same_device(op, "steering", steering, base)
    count, channels, height, width = base.shape
    if steering.shape != (shape := (count, SHIFTS_AND_GATES + channels, height, width)):
        raise ValueError(f"{op}: steering must have shape {shape}, got {tuple(steering.shape)}")
    operands = map(reference.widened, (base, first, second, steering))
    *pictures, steering = _checks.common_dtype(op, "base first second steering", *operands)
    fits = min(height, width) > 1 and height * width <= MAX_WARP_PIXELS
    if use_kernel(base) and fits and not _wants_gradient(*pictures):
        return apply(_Blend, *pictures, steering, reach)
    return reference.blend_warped(pictures[0], pictures[1], pictures[2], steering, reach)


def likeness_loss(made: Tensor, wanted: Tensor) -> Tensor:
    """Return 1 - SSIM + the mean absolute error, between pictures (N, C, H, W) in [0, 1].

    SSIM (Wang et al. 2004) is averaged over all channels and all windows of 7 x 7 that fit. On a
    side of under 7 pixels, a window is as long as the side.
    """
    op = "likeness_loss"
    _require_pictures(op, "made", made)
    _checks.same_shape(op, "wanted", wanted, made)
    made, wanted = _checks.common_dtype(op, "made wanted", *map(reference.widened, (made, wanted)))
    if not (use_kernel(made) and made.numel()):
        return reference.likeness_loss(made, wanted)
    return apply(_Likeness, made, wanted, gradient_is_due(made))


def _require_pictures(op: str, name: str, pictures: Tensor) -> None:
    _checks.floating(op, name, pictures)
    if pictures.ndim != 4:
        raise ValueError(f"{op}: {name} must have shape (N, C, H, W), got {tuple(pictures.shape)}")


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Blend(Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        ctx.save_for_backward(*operands[:4])
        ctx.reach = operands[4]
        return _blend(*operands, None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        first_order_only("blend_warped")
        return None, None, None, _blend(*ctx.saved_tensors, ctx.reach, upstream), None


class _Likeness(Function):
    @staticmethod
    def forward(ctx: Any, made: Tensor, wanted: Tensor, now: bool) -> Tensor:
        loss, *ctx.grads = _likeness(made, wanted, None, now)
        ctx.save_for_backward(made, wanted)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        first_order_only("likeness_loss")
        made, wanted = ctx.saved_tensors
        of_made = of_wanted = None
        if ctx.grads:
            (of_made,) = hand_over(ctx, upstream)
        elif ctx.needs_input_grad[0]:
            of_made = _likeness(made, wanted, upstream, True)[1]
        if ctx.needs_input_grad[1]:  # the loss is symmetric
            of_wanted = _likeness(wanted, made, upstream, True)[1]
        return of_made, of_wanted, None


@register_fake(_blend)
def _fake_blend_warped(base: Tensor, *rest: Any) -> Tensor:
    *_, steering, _, upstream = rest
    return rows_like(base if upstream is None else steering)


@register_fake(_likeness)
def _fake_likeness_loss(
    made: Tensor, wanted: Tensor, upstream: Tensor | None, with_grad: bool
) -> list[Tensor]:
    return [wide_empty(made), *[rows_like(made)] * with_grad]


def _blend_case(groups: Tensor, num_groups: int | None, steering: Tensor) -> Tensor:
    pictures = torch.arange(3 * 2 * 3 * 9 * 37, device=steering.device).sin().view(3, 2, 3, 9, 37)
    base, first, second = pictures.to(steering.dtype)
    return blend_warped(base, first, second, steering, 2.5)


add_cases(
    Case("blend_warped", [(2, 7, 9, 37)], _blend_case),
    Case(
        "likeness_loss",
        [(2, 3, 9, 43)] * 2,
        lambda g, n, made, wanted: likeness_loss(made.sigmoid(), wanted.sigmoid()),
    ),
)
