"""What each kernel returns, without running it: for torch.compile and the meta device."""

from functools import partial

import torch
from torch import Tensor

from groupdis.ops._native import kernels
from groupdis.reference import accumulation_dtype

_fake = torch.library.register_fake


def _rows_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _index(groups: Tensor, num_groups: int) -> Tensor:
    rows = groups.shape[0]
    return groups.new_empty(rows + (rows if num_groups < 0 else num_groups) + 1)


def _wide(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=accumulation_dtype(like))


def _loss(logits: list[Tensor], with_grad: bool) -> list[Tensor]:
    return [_wide(logits[0]), *(torch.empty_like(x) for x in logits if with_grad)]


@_fake(kernels.group_mean.default)
def _group_mean(z: Tensor, groups: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    return _rows_like(z), _index(groups, num_groups)


@_fake(kernels.group_mean_backward.default)
def _group_mean_backward(grad: Tensor, index: Tensor) -> Tensor:
    return _rows_like(grad)


@_fake(kernels.pool_gaussians.default)
def _pool_gaussians(
    mu: Tensor, logvar: Tensor, groups: Tensor, num_groups: int, product: bool
) -> tuple[Tensor, Tensor, Tensor]:
    pooled = partial(_wide, mu, num_groups, mu.shape[1])
    return pooled(), pooled(), _index(groups, num_groups)


@_fake(kernels.pool_gaussians_backward.default)
def _pool_gaussians_backward(_: Tensor, __: Tensor, mu: Tensor, *rest: object) -> tuple:
    return _rows_like(mu), _rows_like(mu)


@_fake(kernels.sample.default)
def _sample(
    mu: Tensor,
    logvar: Tensor,
    source: Tensor,
    prior_mu: Tensor | None,
    prior_logvar: Tensor | None,
    groups: Tensor | None,
    group_dims: int,
    num_groups: int,
) -> list[Tensor]:
    drawn = [] if source.is_floating_point() else [_rows_like(mu)]
    index = [] if groups is None else [_index(groups, num_groups)]
    return [_rows_like(mu), _wide(mu, mu.shape[0]), *drawn, *index]


@_fake(kernels.sample_backward.default)
def _sample_backward(_: object, __: object, mu: Tensor, *rest: bool) -> list[Tensor]:
    *_, for_noise, for_prior = rest
    return [_rows_like(mu) for _ in range(2 + for_noise + 2 * for_prior)]


@_fake(kernels.reconstruction_loss.default)
def _reconstruction_loss(
    logits: Tensor, target: Tensor, gaussian: bool, upstream: Tensor | None, with_grad: bool
) -> list[Tensor]:
    return _loss([logits], with_grad)


@_fake(kernels.adversarial_loss.default)
def _adversarial_loss(
    real: Tensor, fake: Tensor | None, upstream: Tensor | None, with_grad: bool
) -> list[Tensor]:
    return _loss([real] if fake is None else [real, fake], with_grad)


@_fake(kernels.bias_activation_backward.default)
def _bias_activation_backward(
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


for _in_place in (
    kernels.bias_activation_,
    kernels.fold_patches_,
    kernels.adam_,
    kernels.gather_images_,
):
    _fake(_in_place.default, lambda *arguments: None)
