"""Losses whose kernels write the gradient in the forward pass. See csrc/math/losses.h.

The backward pass hands that gradient over, scaling it only if the loss was scaled. It runs the
kernel again instead when the gradient is gone (a second backward pass) or was never made: under
torch.compile, and in float16, where it would underflow before a GradScaler's factor reached it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import apply, first_order_only, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import returns_nothing, rows_like, wide_empty
from groupdis.ops._native import kernels

_reconstruction = kernels.reconstruction_loss.default
_adversarial = kernels.adversarial_loss.default
_game = kernels.adversarial_game.default
_scale_ = kernels.scale_.default

LIKELIHOODS = ("bernoulli", "gaussian")


def reconstruction_loss(logits: Tensor, target: Tensor, likelihood: str = "bernoulli") -> Tensor:
    """Return the negative log-likelihood of `target`, summed over pixels, averaged over the batch.

    "bernoulli" is binary cross-entropy from logits. "gaussian" takes `logits` as the mean of a unit
    Gaussian and leaves out the constant: half the squared error. `target` has any float dtype.
    """
    op = "reconstruction_loss"
    _checks.floating(op, "logits", logits)
    _checks.same_shape(op, "target", target, logits)
    _checks.choice(op, "likelihood", likelihood, LIKELIHOODS)
    if logits.ndim == 0:
        raise ValueError(f"{op}: logits must have shape (N, ...), got a scalar")
    if not use_kernel(logits):
        return reference.reconstruction_loss(logits, target, likelihood)
    if target.dtype is not logits.dtype:
        target = target.to(reference.accumulation_dtype(logits))
    return apply(_Reconstruction, logits, target, likelihood == "gaussian", gradient_is_due(logits))


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Return mean softplus(-real_logits) + mean softplus(fake_logits). The shapes may differ."""
    op = "discriminator_loss"
    _checks.floating(op, "real_logits", real_logits)
    _checks.floating(op, "fake_logits", fake_logits)
    _checks.same_device(op, "fake_logits", fake_logits, real_logits)
    if real_logits.dtype is not fake_logits.dtype:
        real_logits, fake_logits = _checks.common_dtype(
            op, "real_logits fake_logits", real_logits, fake_logits
        )
    if not use_kernel(real_logits):
        return reference.discriminator_loss(real_logits, fake_logits)
    return apply(_Adversarial, real_logits, fake_logits, gradient_is_due(fake_logits))


def generator_loss(fake_logits: Tensor) -> Tensor:
    """Return mean softplus(-fake_logits), the non-saturating loss."""
    _checks.floating("generator_loss", "fake_logits", fake_logits)
    if not use_kernel(fake_logits):
        return reference.generator_loss(fake_logits)
    return _Adversarial.apply(fake_logits, None, gradient_is_due(fake_logits))


def adversarial_losses(verdicts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return `discriminator_loss` and `generator_loss`, each as a mean over several judges.

    Each of `verdicts` is what `contested_mlp` gives for one judge: logits (2 N, 1) of N real
    samples followed by N fakes, first to train the judge and then to train the generator.
    """
    op = "adversarial_losses"
    logits = [pair[side] for side in (0, 1) for pair in verdicts]
    if not logits:
        raise ValueError(f"{op}: there must be at least one judge")
    _checks.matrix(op, "logits", logits[0])
    if logits[0].shape[0] % 2 or logits[0].shape[1] != 1:
        raise ValueError(f"{op}: logits must have shape (2 N, 1), got {tuple(logits[0].shape)}")
    for other in logits[1:]:
        _checks.same_shape(op, "logits", other, logits[0])
    logits = _checks.common_dtype(op, "logits " * len(logits), *map(reference.widened, logits))
    if not use_kernel(logits[0]):
        return reference.adversarial_losses(logits[: len(verdicts)], logits[len(verdicts) :])
    return apply(_Game, *logits)


def gradient_is_due(logits: Tensor) -> bool:
    return (
        logits.requires_grad
        and logits.dtype is not torch.float16
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
    )


def hand_over(ctx: Any, upstream: Tensor) -> list[Tensor]:
    grads, ctx.grads = ctx.grads, None
    for grad in grads:
        _scale_(grad, upstream)
    return grads


class _Reconstruction(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, gaussian: bool, now: bool) -> Tensor:
        loss, *ctx.grads = _reconstruction(logits, target, gaussian, None, now)
        ctx.save_for_backward(logits, target)
        ctx.gaussian = gaussian
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        first_order_only("reconstruction_loss")
        logits, target = ctx.saved_tensors
        if ctx.grads:
            (grad,) = hand_over(ctx, upstream)
        else:
            _, grad = _reconstruction(logits, target, ctx.gaussian, upstream, True)
        of_target = None
        if ctx.needs_input_grad[1]:
            of_target = -grad if ctx.gaussian else logits * (-upstream / max(len(logits), 1))
        return grad, of_target, None, None


class _Adversarial(Function):
    @staticmethod
    def forward(ctx: Any, real: Tensor, fake: Tensor | None, now: bool) -> Tensor:
        loss, *ctx.grads = _adversarial(real, fake, None, now)
        ctx.save_for_backward(real, fake)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        first_order_only("discriminator_loss or generator_loss")
        if ctx.grads:
            grads = hand_over(ctx, upstream)
        else:
            grads = _adversarial(*ctx.saved_tensors, upstream, True)[1:]
        return grads[0], grads[1] if len(grads) > 1 else None, None


class _Game(Function):
    @staticmethod
    def forward(ctx: Any, *logits: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*logits)
        ctx.set_materialize_grads(False)
        return tuple(_game(logits, None, None))

    @staticmethod
    def backward(ctx: Any, of_judges: Tensor | None, of_generator: Tensor | None) -> tuple:
        first_order_only("adversarial_losses")
        logits = ctx.saved_tensors
        grads, judges = _game(logits, of_judges, of_generator)[2:], len(logits) // 2
        first = [None] * judges if of_judges is None else grads[:judges]
        return *first, *([None] * judges if of_generator is None else grads[-judges:])


def _empty_loss(logits: list[Tensor], with_grad: bool) -> list[Tensor]:
    return [wide_empty(logits[0]), *(torch.empty_like(x) for x in logits if with_grad)]


@register_fake(_reconstruction)
def _fake_reconstruction_loss(
    logits: Tensor, target: Tensor, gaussian: bool, upstream: Tensor | None, with_grad: bool
) -> list[Tensor]:
    return _empty_loss([logits], with_grad)


@register_fake(_adversarial)
def _fake_adversarial_loss(
    real: Tensor, fake: Tensor | None, upstream: Tensor | None, with_grad: bool
) -> list[Tensor]:
    return _empty_loss([real] if fake is None else [real, fake], with_grad)


@register_fake(_game)
def _fake_adversarial_game(logits: list[Tensor], *upstream: Tensor | None) -> list[Tensor]:
    count = len(logits) // 2 * sum(factor is not None for factor in upstream)
    return [
        wide_empty(logits[0]),
        wide_empty(logits[0]),
        *(rows_like(logits[0]) for _ in range(count)),
    ]


register_fake(_scale_, returns_nothing)


def _game_case(groups: Tensor, num_groups: int | None, first: Tensor, second: Tensor) -> tuple:
    one, other = torch.cat([first, second]).view(-1, 1), torch.cat([second, -first]).view(-1, 1)
    return adversarial_losses([(one, other), (2 * other, one)])


add_cases(
    *(
        Case(
            kind,
            2,
            lambda g, n, x, target, kind=kind: reconstruction_loss(x, target, kind),
            heading=f"reconstruction_loss, {kind}",
        )
        for kind in LIKELIHOODS
    ),
    Case(
        "discriminator",
        2,
        lambda g, n, real, fake: discriminator_loss(real, fake[1:]),
        heading="discriminator_loss",
    ),
    Case("generator", 1, lambda g, n, x: generator_loss(x), heading="generator_loss"),
    Case("game", 2, _game_case, heading="adversarial_losses"),
)
