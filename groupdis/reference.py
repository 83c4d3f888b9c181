"""The plain PyTorch twin of each op: test oracle, benchmark baseline, and path for other devices.

The twins take arguments that `groupdis.ops` has already checked.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize > 2 else tensor.float()


def number_groups(groups: Tensor, num_groups: int | None) -> tuple[Tensor, int]:
    """Return ids in [0, G), in the order of the given ones, and G."""
    if num_groups is not None:
        return groups, num_groups
    distinct, numbers = groups.unique(return_inverse=True)
    return numbers, distinct.shape[0]


def _group_sums(values: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    return values.new_zeros(num_groups, values.shape[1]).index_add_(0, groups, values)


def _group_sizes(like: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    return like.new_zeros(num_groups).index_add_(0, groups, like.new_ones(len(groups)))[:, None]


def group_mean(
    z: Tensor, groups: Tensor, num_groups: int | None = None, leave_out: bool = False
) -> Tensor:
    groups, num_groups = number_groups(groups, num_groups)
    wide = widened(z)
    sizes = _group_sizes(wide, groups, num_groups).clamp_(min=1)
    mean = (_group_sums(wide, groups, num_groups) / sizes).index_select(0, groups)
    if leave_out:
        mean = mean + (mean - wide) / (sizes - 1).clamp_(min=1).index_select(0, groups)
    return mean.to(z.dtype)


def pool_gaussians(
    mu: Tensor, logvar: Tensor, groups: Tensor, rule: str, num_groups: int | None = None
) -> tuple[Tensor, Tensor]:
    groups, num_groups = number_groups(groups, num_groups)
    dtype, mu, logvar = mu.dtype, widened(mu), widened(logvar)
    sizes = _group_sizes(mu, groups, num_groups)
    empty = sizes == 0
    if rule == "product":
        precision = torch.exp(-logvar)
        total = _group_sums(precision, groups, num_groups) + empty
        mu, logvar = _group_sums(mu * precision, groups, num_groups) / total, -total.log()
    else:
        sizes = sizes + empty
        variance = (_group_sums(logvar.exp(), groups, num_groups) + empty) / sizes
        mu, logvar = _group_sums(mu, groups, num_groups) / sizes, variance.log()
    return mu.to(dtype), logvar.to(dtype)


def standard_normal(like: Tensor) -> Tensor:
    return torch.randn_like(like)


def _sampled(
    mu: Tensor,
    logvar: Tensor,
    noise: Tensor | None,
    prior_mu: Tensor | None,
    prior_logvar: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the sample, and 1 + twice the KL of each of its values."""
    dtype, mu, logvar = mu.dtype, widened(mu), widened(logvar)
    sigma = torch.exp(0.5 * logvar)
    z = torch.addcmul(mu, sigma, standard_normal(mu) if noise is None else noise)
    if prior_mu is None or prior_logvar is None:
        terms = mu * mu + sigma * sigma - logvar
    else:
        precision = torch.exp(-widened(prior_logvar))
        terms = ((mu - prior_mu).square() + sigma * sigma) * precision - (logvar - prior_logvar)
    return z.to(dtype), terms


def _kl(terms: Tensor) -> Tensor:
    return 0.5 * (terms.sum(1) - terms.shape[1])


def _mean(terms: Tensor) -> Tensor:
    return terms.mean() if terms.numel() else terms.sum()


def reparameterize(
    mu: Tensor,
    logvar: Tensor,
    noise: Tensor | None = None,
    *,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    z, terms = _sampled(mu, logvar, noise, prior_mu, prior_logvar)
    return z, _kl(terms)


def sample_fellows(
    mu: Tensor,
    logvar: Tensor,
    groups: Tensor,
    group_dims: int,
    num_groups: int | None = None,
    noise: Tensor | None = None,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sizes = [mu.shape[1] - group_dims, group_dims]
    (own_mu, group_mu), (own_logvar, group_logvar) = mu.split(sizes, 1), logvar.split(sizes, 1)
    pooled = group_mean(torch.cat([group_mu, group_logvar], 1), groups, num_groups, True)
    group_mu, group_logvar = pooled.split([group_dims, group_dims], 1)
    mu, logvar = torch.cat([own_mu, group_mu], 1), torch.cat([own_logvar, group_logvar], 1)
    z, terms = _sampled(mu, logvar, noise, prior_mu, prior_logvar)
    first, second = (_kl(part) for part in terms.split(sizes, 1))
    return z, first + second, _mean(first), _mean(second), mu.detach(), logvar.detach()


def sample_pool(
    mu: Tensor,
    logvar: Tensor,
    groups: Tensor,
    group_dims: int,
    num_groups: int | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    z, kl = reparameterize(mu, logvar, noise)
    instance, group = z.split([z.shape[1] - group_dims, group_dims], dim=1)
    return torch.cat([instance, group_mean(group, groups, num_groups)], dim=1), kl


def reconstruction_loss(logits: Tensor, target: Tensor, likelihood: str = "bernoulli") -> Tensor:
    logits, count = widened(logits), max(len(logits), 1)
    target = target.to(logits.dtype)
    if likelihood == "gaussian":
        return F.mse_loss(logits, target, reduction="sum") * (0.5 / count)
    return F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / count


def _mean_softplus(logits: Tensor) -> Tensor:
    return _mean(F.softplus(widened(logits), threshold=40))


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return _mean_softplus(-real_logits) + _mean_softplus(fake_logits)


def generator_loss(fake_logits: Tensor) -> Tensor:
    return _mean_softplus(-fake_logits)


def adversarial_losses(
    for_judges: Sequence[Tensor], for_generator: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    real, fake = torch.cat(list(for_judges), 1).tensor_split(2)
    return discriminator_loss(real, fake), generator_loss(
        torch.cat(list(for_generator), 1)[len(real) :]
    )


def pair_loss(
    queries: Tensor,
    keys: Tensor,
    groups: Tensor,
    similarity: str,
    scale: float,
    target: str,
    balanced: bool,
) -> tuple[Tensor, Tensor]:
    if similarity == "cosine":
        queries, keys = F.normalize(queries, dim=1), F.normalize(keys, dim=1)
    scores = (queries @ keys.T).to(queries.dtype)
    if similarity == "distance":  # up to a constant for each query
        scores = 2 * scores - keys.square().sum(1)
    same = groups[:, None] == groups
    shares = same.sum(1, dtype=scores.dtype).reciprocal() if balanced else scores.new_ones(())
    votes = torch.where(same, 0, shares)
    votes.diagonal().fill_(1)
    total, weighted = votes.sum(1), torch.add(votes.log(), scores, alpha=scale)
    errors = -weighted.log_softmax(1).diagonal()
    information = _mean(total.log() - errors.detach())
    if target == "own":
        return _mean(errors), information
    # The own key has one vote, so its error and its score add up to the log of the softmax's sum.
    gaps = scale * (scores.diagonal() - (scores * votes).sum(1) / total)
    return _mean(errors + gaps - total.log()), information


def compare_fellows(
    x: Tensor, groups: Tensor, near: float, num_groups: int | None
) -> tuple[Tensor, ...]:
    groups, num_groups = number_groups(groups, num_groups)
    mean = group_mean(x, groups, num_groups, True)
    sizes = _group_sizes(x, groups, num_groups)[:, 0].index_select(0, groups)
    distance = (x - mean).square().sum(1) * (1 - 1 / sizes)
    return mean, near * _mean((distance / near).log1p())


def group_discrepancy(x: Tensor, groups: Tensor, sharpness: float) -> Tensor:
    centred = x - x.mean(0)
    with _no_autocast(x):
        products = centred @ centred.T
    lengths = products.diagonal()
    distances = lengths[:, None] + lengths - 2 * products
    scaled = distances * (-sharpness / (_mean(distances.flatten()) + 1e-12))
    kernel = (scaled.exp() + (3 * scaled).exp() + (9 * scaled).exp()) / 3
    strangers = groups[:, None] != groups
    fellows = ~strangers & ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    near, far = (
        (kernel * pairs).sum() / pairs.sum().clamp(min=1) for pairs in (fellows, strangers)
    )
    return (near - far) * (fellows.any() & strangers.any())


def _no_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x, dim=0, correction=0) if x.numel() else (x.sum(0), x.sum(0))


def standardize(x: Tensor, epsilon: float) -> Tensor:
    variance, mean = _moments(x)
    return (x - mean) * (variance + epsilon).rsqrt()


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
    signal.lerp_(_moments(mu)[0], rate)
    noise.lerp_(logvar.exp().sum(0) / max(len(mu), 1), rate)
    ratios = (signal / noise).split(list(sizes))
    mask.copy_(torch.cat([ratio >= (share * ratio.max()).clamp(max=enough) for ratio in ratios]))


def drop(x: Tensor, dropout: float) -> Tensor:
    return F.dropout(x, dropout)


LEAKY_SLOPE = 0.2


def _activate(x: Tensor, activation: str, dropout: float = 0.0) -> Tensor:
    if activation == "relu":
        x = x.relu_()
    elif activation == "leaky_relu":
        x = F.leaky_relu_(x, LEAKY_SLOPE)
    elif activation == "silu":
        x = F.silu(x)
    return drop(x, dropout) if dropout else x


def bias_activation(
    x: Tensor, bias: Tensor, activation: str = "relu", dropout: float = 0.0
) -> Tensor:
    return _activate(x + (bias if x.ndim == 2 else bias[:, None, None]), activation, dropout)


def linear(x: Tensor, weight: Tensor, bias: Tensor, activation: str, dropout: float) -> Tensor:
    return _activate(F.linear(x, weight, bias), activation, dropout)


def halving_conv(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    return _activate(F.conv2d(x, weight, bias, 2, 1), activation)


def doubling_conv(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str, extra: tuple[int, int]
) -> Tensor:
    return _activate(F.conv_transpose2d(x, weight, bias, 2, 1, extra), activation)


def warp(images: Tensor, maps: Tensor, repeat_edge: bool = False) -> Tensor:
    """Resample float images through maps like those of `gather_images`."""
    if not images.numel():
        return images
    # grid_sample measures each axis from -1 to 1, not in pixels.
    height, width = images.shape[2:]
    wide = widened(images)
    theta = maps.to(wide.dtype, copy=True)
    theta[:, 0] *= 2 / width
    theta[:, 1] *= 2 / height
    theta[:, :, 0] *= width / 2
    theta[:, :, 1] *= height / 2
    with _no_autocast(images):
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    outside = "border" if repeat_edge else "zeros"
    return F.grid_sample(wide, grid, padding_mode=outside, align_corners=False).to(images.dtype)


def gather_images(
    images: Tensor,
    index: Tensor,
    maps: Tensor | None = None,
    colors: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    repeat_edge: bool = False,
) -> Tensor:
    batch = images.index_select(0, index).to(torch.promote_types(dtype, torch.float32)).div_(255)
    if maps is not None:
        batch = warp(batch, maps, repeat_edge)
    if colors is not None:
        batch = batch * colors[:, :, None, None]
    return batch.to(dtype)


def blend_warped(
    base: Tensor, first: Tensor, second: Tensor, steering: Tensor, reach: float
) -> Tensor:
    channels, height, width = base.shape[1:]
    right, low, gates, rest = steering.split([1, 1, 2, channels], dim=1)
    across, down = (torch.arange(side, device=base.device) for side in (width, height))
    # grid_sample measures each axis from -1 to 1, not in pixels.
    points = [
        (2 * (across + reach * right[:, 0]) + 1) / width - 1,
        (2 * (down[:, None] + reach * low[:, 0]) + 1) / height - 1,
    ]
    both, grid = torch.cat([first, second], dim=1), torch.stack(points, dim=3)
    one, other = F.grid_sample(both, grid, padding_mode="border", align_corners=False).chunk(2, 1)
    return base + rest + gates[:, :1] * (one - base) + gates[:, 1:] * (other - base)


def similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the SSIM of each window of `likeness_loss`."""
    down, across = (min(7, side) for side in first.shape[2:])
    means = torch.cat([first, second, first * second, first.square() + second.square()], dim=1)
    means = F.avg_pool2d(F.avg_pool2d(means, (down, 1), 1), (1, across), 1)
    m, n, products, squares = means.chunk(4, dim=1)
    both, apart = m * n, m.square() + n.square()
    level = (2 * both + 1e-4) / (apart + 1e-4)
    return level * (2 * (products - both) + 9e-4) / (squares - apart + 9e-4)


def likeness_loss(made: Tensor, wanted: Tensor) -> Tensor:
    if not made.numel():
        return (made - wanted).sum()
    return (1 - similarity(made, wanted)).mean() + (made - wanted).abs().mean()


def adam_(
    weights: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    rate: Tensor,
    steps: list[Tensor],
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> None:
    torch._fused_adamw_(
        masters or weights,
        [widened(grad) for grad in grads],
        means,
        squares,
        [],
        steps,
        lr=rate,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )
    if masters:
        torch._foreach_copy_(weights, masters)
