"""What each kernel returns, without running it: for torch.compile and the meta device."""

from functools import partial
from typing import Any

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
def _group_mean(
    z: Tensor, groups: Tensor, num_groups: int, leave_out: bool
) -> tuple[Tensor, Tensor]:
    return _rows_like(z), _index(groups, num_groups)


@_fake(kernels.group_mean_backward.default)
def _group_mean_backward(grad: Tensor, index: Tensor, leave_out: bool) -> Tensor:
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
    leave_out: bool,
) -> list[Tensor]:
    parts = [_wide(mu), _wide(mu), _rows_like(mu), _rows_like(mu)] if leave_out else []
    drawn = [] if source.is_floating_point() else [_rows_like(mu)]
    index = [] if groups is None else [_index(groups, num_groups)]
    return [_rows_like(mu), _wide(mu, mu.shape[0]), *parts, *drawn, *index]


@_fake(kernels.sample_backward.default)
def _sample_backward(*arguments: Any) -> list[Tensor]:
    mu, *_, for_noise, for_prior = arguments[4:]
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


@_fake(kernels.dense_layers.default)
def _dense_layers(
    x: Tensor, parameters: list[Tensor], settings: list[float], keys: list[Tensor], wide: bool
) -> tuple[Tensor, Tensor]:
    *inner, last = (bias.shape[0] for bias in parameters[1::2])
    taped = sum(width * (1 + (settings[2 * i] < 0)) for i, width in enumerate(inner))
    taped += last * (settings[-2] != 1)
    like, rows = parameters[0], x.shape[0]
    out = _wide(like, rows, last) if wide else like.new_empty(rows, last)
    return out, like.new_empty(rows * taped)


@_fake(kernels.dense_layers_backward.default)
def _dense_layers_backward(_: Tensor, x: Tensor, __: Tensor, *rest: Any) -> list[Tensor]:
    parameters, (for_x, for_parameters) = rest[0], rest[-2:]
    return [_rows_like(tensor) for tensor in [x] * for_x + parameters * for_parameters]


def _images(like: Tensor, *shape: int, planar: bool = False) -> Tensor:
    if planar or len(shape) != 4:
        return like.new_empty(shape)
    _, channels, height, width = shape
    return like.new_empty_strided(shape, (height * width * channels, 1, width * channels, channels))


@_fake(kernels.conv_layers.default)
def _conv_layers(
    x: Tensor,
    parameters: list[Tensor],
    slopes: list[float],
    sizes: list[int],
    rows: bool,
    planar: bool,
    taped: bool,
) -> tuple[Tensor, Tensor]:
    biases = parameters[1::2]
    values = [bias.shape[0] * sizes[2 * i + 2] * sizes[2 * i + 3] for i, bias in enumerate(biases)]
    shape = values[-1:] if rows else [biases[-1].shape[0], *sizes[-2:]]
    saved = sum(values[:-1] if slopes[-1] == 1 else values) if taped else 0
    return _images(x, x.shape[0], *shape, planar=planar), x.new_empty(x.shape[0] * saved)


@_fake(kernels.conv_layers_backward.default)
def _conv_layers_backward(_: Tensor, x: Tensor, __: Tensor, *rest: Any) -> list[Tensor]:
    parameters, (for_x, for_parameters) = rest[0], rest[-2:]
    return [_images(tensor, *tensor.shape) for tensor in [x] * for_x + parameters * for_parameters]


@_fake(kernels.adversarial_game.default)
def _adversarial_game(logits: list[Tensor], *upstream: Tensor | None) -> list[Tensor]:
    count = len(logits) // 2 * sum(factor is not None for factor in upstream)
    return [_wide(logits[0]), _wide(logits[0]), *(_rows_like(logits[0]) for _ in range(count))]


@_fake(kernels.pair_loss.default)
def _pair_loss(queries: Tensor, *rest: Any) -> list[Tensor]:
    *_, upstream, for_queries, for_keys = rest
    if upstream is None:
        return [_wide(queries), _wide(queries)]
    return [_rows_like(queries) for _ in range(for_queries + for_keys)]


@_fake(kernels.compare_fellows.default)
def _compare_fellows(x: Tensor, groups: Tensor, near: float, num_groups: int) -> list[Tensor]:
    return [_rows_like(x), _wide(x), _wide(x), _wide(x), _index(groups, num_groups)]


_fake(kernels.compare_fellows_backward.default, lambda *arguments: _rows_like(arguments[3]))
_fake(kernels.standardize.default, lambda x, epsilon: _rows_like(x))
_fake(kernels.standardize_backward.default, lambda grad, x, epsilon: _rows_like(x))

for _in_place in (
    kernels.bias_activation_,
    kernels.scale_,
    kernels.track_signal_,
    kernels.adam_,
    kernels.gather_images_,
):
    _fake(_in_place.default, lambda *arguments: None)
