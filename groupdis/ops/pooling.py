"""Pooling over groups. The arithmetic is in csrc/math/pooling.h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import register_fake

from groupdis import reference
from groupdis.ops import _checks
from groupdis.ops._backend import apply, first_order_only, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import group_index, rows_like, wide_empty
from groupdis.ops._native import kernels

_mean = kernels.group_mean.default
_mean_backward = kernels.group_mean_backward.default
_pool = kernels.pool_gaussians.default
_pool_backward = kernels.pool_gaussians_backward.default

RULES = ("product", "average")


def group_mean(
    z: Tensor, groups: Tensor, num_groups: int | None = None, *, leave_out: bool = False
) -> Tensor:
    """Replace each row of `z` (N, D) by the mean of the rows that share its id in `groups` (N,).

    With `num_groups`, ids must lie in [0, num_groups); without it any integers work. With
    `leave_out` a row gets the mean of the others, and stays as it is if there are none.
    """
    _checks.matrix("group_mean", "z", z)
    groups = _checks.group_ids("group_mean", groups, z, num_groups)
    if not use_kernel(z):
        return reference.group_mean(z, groups, num_groups, leave_out)
    return _GroupMean.apply(z, groups, -1 if num_groups is None else num_groups, leave_out)


def pool_gaussians(
    mu: Tensor, logvar: Tensor, groups: Tensor, rule: str, num_groups: int | None = None
) -> tuple[Tensor, Tensor]:
    """Merge each group's diagonal Gaussians (N, D) into one, and return mu and logvar (G, D).

    "product" multiplies the densities (ML-VAE); "average" averages means and variances (GVAE).
    Rows are ordered by id, and an empty group gets N(0, I).
    """
    op = "pool_gaussians"
    _checks.matrix(op, "mu", mu)
    _checks.same_shape(op, "logvar", logvar, mu)
    _checks.choice(op, "rule", rule, RULES)
    if logvar.dtype is not mu.dtype:
        mu, logvar = _checks.common_dtype(op, "mu logvar", mu, logvar)
    groups = _checks.group_ids(op, groups, mu, num_groups)
    if not use_kernel(mu):
        return reference.pool_gaussians(mu, logvar, groups, rule, num_groups)
    groups, num_groups = reference.number_groups(groups, num_groups)
    pooled = apply(_PoolGaussians, mu, logvar, groups, num_groups, rule == "product")
    # The backward pass needs the pooled values unrounded, so they are narrowed out here.
    return pooled if mu.itemsize > 2 else (pooled[0].to(mu.dtype), pooled[1].to(mu.dtype))


class _GroupMean(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, groups: Tensor, num_groups: int, leave_out: bool) -> Tensor:
        out, index = _mean(z, groups, num_groups, leave_out)
        ctx.save_for_backward(index)
        ctx.leave_out = leave_out
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        again = _MeanByIndex.apply if torch.is_grad_enabled() else _mean_backward
        return again(grad, *ctx.saved_tensors, ctx.leave_out), None, None, None


class _MeanByIndex(Function):
    """Either mean with its broadcast is its own transpose, which gives all orders of derivative."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, index: Tensor, leave_out: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.leave_out = leave_out
        return _mean_backward(grad, index, leave_out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _MeanByIndex.apply(grad, *ctx.saved_tensors, ctx.leave_out), None, None


class _PoolGaussians(Function):
    @staticmethod
    def forward(
        ctx: Any, mu: Tensor, logvar: Tensor, groups: Tensor, num_groups: int, product: bool
    ) -> tuple[Tensor, Tensor]:
        pooled_mu, pooled_logvar, index = _pool(mu, logvar, groups, num_groups, product)
        ctx.save_for_backward(mu, logvar, groups, index, pooled_mu, pooled_logvar)
        ctx.product = product
        return pooled_mu, pooled_logvar

    @staticmethod
    def backward(ctx: Any, grad_mu: Tensor, grad_logvar: Tensor) -> tuple:
        first_order_only("pool_gaussians")
        grads = _pool_backward(grad_mu, grad_logvar, *ctx.saved_tensors, ctx.product)
        return *grads, None, None, None


@register_fake(_mean)
def _fake_group_mean(
    z: Tensor, groups: Tensor, num_groups: int, leave_out: bool
) -> tuple[Tensor, Tensor]:
    return rows_like(z), group_index(groups, num_groups)


@register_fake(_mean_backward)
def _fake_group_mean_backward(grad: Tensor, index: Tensor, leave_out: bool) -> Tensor:
    return rows_like(grad)


@register_fake(_pool)
def _fake_pool_gaussians(
    mu: Tensor, logvar: Tensor, groups: Tensor, num_groups: int, product: bool
) -> tuple[Tensor, Tensor, Tensor]:
    pooled = partial(wide_empty, mu, num_groups, mu.shape[1])
    return pooled(), pooled(), group_index(groups, num_groups)


@register_fake(_pool_backward)
def _fake_pool_gaussians_backward(_: Tensor, __: Tensor, mu: Tensor, *rest: object) -> tuple:
    return rows_like(mu), rows_like(mu)


add_cases(
    Case(
        "group_mean",
        1,
        lambda g, n, z: group_mean(z, g, n),
        grouped=True,
        twice_differentiable=True,
    ),
    Case(
        "leave_out",
        1,
        lambda g, n, z: group_mean(z, g, n, leave_out=True),
        heading="group_mean",
        grouped=True,
        twice_differentiable=True,
    ),
    *(
        Case(
            rule,
            2,
            lambda g, n, mu, logvar, rule=rule: pool_gaussians(mu, logvar, g, rule, n),
            heading=f"pool_gaussians, {rule}",
            grouped=True,
        )
        for rule in RULES
    ),
)
