"""Reparametrised sampling with its KL. The arithmetic is in csrc/math/sampling.h."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import apply, draw_key, first_order_only, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import group_index, rows_like, wide_empty
from groupdis.ops._native import kernels

_sample = kernels.sample.default
_sample_backward = kernels.sample_backward.default


class Sampled(NamedTuple):
    z: Tensor  # (N, D)
    kl: Tensor  # (N,)
    instance_kl: Tensor  # the batch's mean KL in the columns that are not pooled
    group_kl: Tensor  # and in those that are
    mu: Tensor  # (N, D): with `logvar`, the Gaussians that were drawn from; no gradient
    logvar: Tensor


def reparameterize(
    mu: Tensor,
    logvar: Tensor,
    noise: Tensor | None = None,
    *,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return z = mu + exp(logvar / 2) * noise (N, D), and each row's KL to the prior (N,).

    Without `noise`, the kernel draws it. The prior is N(0, I), one Gaussian (D,), or one per row.
    """
    given = _operands("reparameterize", mu, logvar, noise, prior_mu, prior_logvar)
    if not use_kernel(mu):
        return reference.reparameterize(*given[:3], prior_mu=given[3], prior_logvar=given[4])
    return apply(_Sample, *given, None, 0, -1, False)


def sample_pool(
    mu: Tensor,
    logvar: Tensor,
    groups: Tensor,
    group_dims: int,
    num_groups: int | None = None,
    noise: Tensor | None = None,
    *,
    leave_out: bool = False,
) -> tuple[Tensor, Tensor]:
    """Sample as `reparameterize` does, then apply `group_mean` to the last `group_dims` columns.

    The KL, against N(0, I), is that of each row before pooling. With `leave_out`, the sample and
    the KL are those of `sample_fellows`.
    """
    given = _operands("sample_pool", mu, logvar, noise, None, None)
    return _pooled("sample_pool", given, groups, group_dims, num_groups, leave_out)[:2]


def sample_fellows(
    mu: Tensor,
    logvar: Tensor,
    groups: Tensor,
    group_dims: int,
    num_groups: int | None = None,
    noise: Tensor | None = None,
    *,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
) -> Sampled:
    """Sample as `reparameterize` does, with the last `group_dims` columns from a row's fellows.

    In those columns mu and logvar are first replaced by their means over the other rows of the
    group, as `group_mean` gives them with `leave_out`.
    """
    given = _operands("sample_fellows", mu, logvar, noise, prior_mu, prior_logvar)
    return Sampled(*_pooled("sample_fellows", given, groups, group_dims, num_groups, True))


def _pooled(
    op: str, given: list, groups: Tensor, group_dims: int, num_groups: int | None, leave_out: bool
) -> tuple:
    mu, logvar, noise, *prior = given
    groups = _checks.group_ids(op, groups, mu, num_groups)
    if not 0 <= group_dims <= mu.shape[1]:
        raise ValueError(f"{op}: group_dims must lie in [0, {mu.shape[1]}], got {group_dims}")
    if use_kernel(mu):
        count = -1 if num_groups is None else num_groups
        return apply(_Sample, *given, groups, group_dims, count, leave_out)
    if leave_out:
        return reference.sample_fellows(mu, logvar, groups, group_dims, num_groups, noise, *prior)
    return reference.sample_pool(mu, logvar, groups, group_dims, num_groups, noise)


def _operands(
    op: str,
    mu: Tensor,
    logvar: Tensor,
    noise: Tensor | None,
    prior_mu: Tensor | None,
    prior_logvar: Tensor | None,
) -> list:
    _checks.matrix(op, "mu", mu)
    _checks.same_shape(op, "logvar", logvar, mu)
    if noise is not None:
        _checks.same_shape(op, "noise", noise, mu)
    if (prior_mu is None) != (prior_logvar is None):
        raise ValueError(f"{op}: give both prior_mu and prior_logvar, or neither")
    prior = [prior_mu, prior_logvar]
    for i, part in enumerate(prior):
        if part is None:
            continue
        name = ("prior_mu", "prior_logvar")[i]
        if not isinstance(part, Tensor) or part.shape != mu.shape[1:]:
            _checks.same_shape(op, name, part, mu)
            continue
        _checks.floating(op, name, part)
        _checks.same_device(op, name, part, mu)
        if part.requires_grad:  # the kernel gives a gradient for each row
            prior[i] = part.expand_as(mu)
    return _checks.common_dtype(
        op, "mu logvar noise prior_mu prior_logvar", mu, logvar, noise, *prior
    )


class _Sample(Function):
    @staticmethod
    def forward(
        ctx: Any,
        mu: Tensor,
        logvar: Tensor,
        noise: Tensor | None,
        prior_mu: Tensor | None,
        prior_logvar: Tensor | None,
        groups: Tensor | None,
        group_dims: int,
        num_groups: int,
        leave_out: bool,
    ) -> tuple[Tensor, ...]:
        source = draw_key(mu) if noise is None else noise
        out = _sample(
            mu, logvar, source, prior_mu, prior_logvar, groups, group_dims, num_groups, leave_out
        )
        results = 6 if leave_out else 2
        if leave_out:
            mu, logvar = out[4:6]
            ctx.mark_non_differentiable(mu, logvar)
        used = out[results] if noise is None else noise
        index = None if groups is None else out[-1]
        ctx.save_for_backward(mu, logvar, used, prior_mu, prior_logvar, index)
        ctx.pooling = group_dims, leave_out
        ctx.set_materialize_grads(False)
        return tuple(out[:results])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple:
        first_order_only("reparameterize, sample_pool or sample_fellows")
        needs, upstream = ctx.needs_input_grad, (*given, None, None)[:4]
        if all(grad is None for grad in upstream):
            return (None,) * len(needs)
        for_noise, for_prior = needs[2], needs[3] or needs[4]
        grads = _sample_backward(*upstream, *ctx.saved_tensors, *ctx.pooling, for_noise, for_prior)
        of_prior = grads[-2] if needs[3] else None, grads[-1] if needs[4] else None
        return *grads[:2], grads[2] if for_noise else None, *of_prior, None, None, None, None


@register_fake(_sample)
def _fake_sample(
    mu: Tensor,
    logvar: Tensor,
    source: Tensor,
    prior_mu: Tensor | None,
    prior_logvar: Tensor | None,
    groups: Tensor | None,
    group_dims: int,
    num_groups: int,
    leave_out: bool,
) -> list[Tensor]:
    parts = [wide_empty(mu), wide_empty(mu), rows_like(mu), rows_like(mu)] if leave_out else []
    drawn = [] if source.is_floating_point() else [rows_like(mu)]
    index = [] if groups is None else [group_index(groups, num_groups)]
    return [rows_like(mu), wide_empty(mu, mu.shape[0]), *parts, *drawn, *index]


@register_fake(_sample_backward)
def _fake_sample_backward(*arguments: Any) -> list[Tensor]:
    mu, *_, for_noise, for_prior = arguments[4:]
    return [rows_like(mu) for _ in range(2 + for_noise + 2 * for_prior)]


def _prior_case(groups: Tensor, num_groups: int | None, *x: Tensor) -> tuple:
    return reparameterize(x[0], x[1], x[2], prior_mu=x[3], prior_logvar=x[4])


def _fellows_case(groups: Tensor, num_groups: int | None, *x: Tensor) -> tuple:
    mu, logvar, noise, prior_mu, prior_logvar = x
    prior = {"prior_mu": prior_mu, "prior_logvar": prior_logvar}
    return sample_fellows(mu, logvar, groups, mu.shape[1] // 3, num_groups, noise, **prior)


add_cases(
    Case("reparameterize", 3, lambda g, n, *x: reparameterize(*x)),
    Case("reparameterize_prior", 5, _prior_case, heading="reparameterize"),
    Case(
        "sample_pool",
        3,
        lambda g, n, mu, lv, noise: sample_pool(mu, lv, g, (mu.shape[1] + 1) // 2, n, noise),
        grouped=True,
    ),
    Case("sample_fellows", 5, _fellows_case, measures=2, grouped=True),
    Case(
        "sample_fellows_without_prior",
        [(37, 19)] * 3,
        lambda g, n, mu, lv, noise: sample_fellows(mu, lv, g, 7, n, noise),
        heading="sample_fellows",
        measures=2,
    ),
)
