"""Reparametrised sampling with its KL. The arithmetic is in csrc/math/sampling.h."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import apply, draw_key, first_order_only, use_kernel
from groupdis.ops._native import kernels

_sample = kernels.sample.default
_sample_backward = kernels.sample_backward.default


def reparameterize(
    mu: Tensor,
    logvar: Tensor,
    noise: Tensor | None = None,
    *,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return z = mu + exp(logvar / 2) * noise (N, D), and each row's KL to the prior (N,).

    Without `noise`, the kernel draws it. The prior is N(0, I), or a Gaussian per row.
    """
    op = "reparameterize"
    if prior_mu is None and prior_logvar is None:
        mu, logvar, noise = _posterior(op, mu, logvar, noise)
    elif prior_mu is None or prior_logvar is None:
        raise ValueError(f"{op}: give both prior_mu and prior_logvar, or neither")
    else:
        mu, logvar, noise = _posterior(op, mu, logvar, noise)
        _checks.same_shape(op, "prior_mu", prior_mu, mu)
        _checks.same_shape(op, "prior_logvar", prior_logvar, mu)
        if not mu.dtype is prior_mu.dtype is prior_logvar.dtype:
            mu, logvar, noise, prior_mu, prior_logvar = _checks.common_dtype(
                op,
                "mu logvar noise prior_mu prior_logvar",
                *(mu, logvar, noise, prior_mu, prior_logvar),
            )
    if not use_kernel(mu):
        return reference.reparameterize(
            mu, logvar, noise, prior_mu=prior_mu, prior_logvar=prior_logvar
        )
    return apply(_Sample, mu, logvar, noise, prior_mu, prior_logvar, None, 0, -1)


def sample_pool(
    mu: Tensor,
    logvar: Tensor,
    groups: Tensor,
    group_dims: int,
    num_groups: int | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sample as `reparameterize` does, then apply `group_mean` to the last `group_dims` columns.

    The KL, against N(0, I), is that of each row before pooling.
    """
    op = "sample_pool"
    mu, logvar, noise = _posterior(op, mu, logvar, noise)
    groups = _checks.group_ids(op, groups, mu, num_groups)
    if not 0 <= group_dims <= mu.shape[1]:
        raise ValueError(f"{op}: group_dims must lie in [0, {mu.shape[1]}], got {group_dims}")
    if not use_kernel(mu):
        return reference.sample_pool(mu, logvar, groups, group_dims, num_groups, noise)
    num_groups = -1 if num_groups is None else num_groups
    return apply(_Sample, mu, logvar, noise, None, None, groups, group_dims, num_groups)


def _posterior(op: str, mu: Tensor, logvar: Tensor, noise: Tensor | None) -> Any:
    _checks.matrix(op, "mu", mu)
    _checks.same_shape(op, "logvar", logvar, mu)
    if noise is not None:
        _checks.same_shape(op, "noise", noise, mu)
    if logvar.dtype is mu.dtype and (noise is None or noise.dtype is mu.dtype):
        return mu, logvar, noise
    return _checks.common_dtype(op, "mu logvar noise", mu, logvar, noise)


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
    ) -> tuple[Tensor, Tensor]:
        source = draw_key(mu) if noise is None else noise
        out = _sample(mu, logvar, source, prior_mu, prior_logvar, groups, group_dims, num_groups)
        used = out[2] if noise is None else noise
        index = None if groups is None else out[-1]
        ctx.save_for_backward(mu, logvar, used, prior_mu, prior_logvar, index)
        ctx.group_dims = group_dims
        ctx.set_materialize_grads(False)
        return out[0], out[1]

    @staticmethod
    def backward(ctx: Any, grad_z: Tensor | None, grad_kl: Tensor | None) -> tuple:
        first_order_only("reparameterize or sample_pool")
        needs = ctx.needs_input_grad
        for_noise, for_prior = needs[2], needs[3] or needs[4]
        grads = _sample_backward(
            grad_z, grad_kl, *ctx.saved_tensors, ctx.group_dims, for_noise, for_prior
        )
        of_prior = grads[-2:] if for_prior else (None, None)
        return grads[0], grads[1], grads[2] if for_noise else None, *of_prior, None, None, None
