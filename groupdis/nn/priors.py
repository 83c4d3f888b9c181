"""Priors for an adversarial autoencoder. `prior(count)` draws samples of shape (count, dims)."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from groupdis import ops
from groupdis.reference import widened


class Prior(nn.Module):
    """Parameters are buffers, so a prior moves, is saved and is graphed with its model."""

    moments: Tensor  # (2, dims): each dimension's mean and log-variance

    def __init__(self, mean: Tensor, variance: Tensor, **parameters: Tensor) -> None:
        super().__init__()
        self.dims = len(mean)
        self.shapes = {name: list(value.shape) for name, value in parameters.items()}
        parameters["moments"] = torch.stack([mean, variance.clamp(min=1e-12).log()])
        for name, value in parameters.items():
            self.register_buffer(name, value.detach().to("cpu", torch.float32, copy=True))

    def describe(self) -> dict:
        """Return what `as_prior` needs to make a prior that can load this one's state."""
        return {"kind": type(self).__name__, "shapes": self.shapes}


class GaussianPrior(Prior):
    """N(0, std^2 I)."""

    def __init__(self, dims: int, std: float = 1.0) -> None:
        super().__init__(torch.zeros(dims), torch.full((dims,), float(std) ** 2))

    def forward(self, count: int) -> Tensor:
        mu, logvar = widened(self.moments)[:, None].expand(-1, count, -1).unbind()
        noise = torch.randn(count, self.dims, device=mu.device).to(mu.dtype)
        return ops.reparameterize(mu, logvar, noise)[0]


class GaussianMixturePrior(Prior):
    """Diagonal Gaussians with `means` (K, dims), equally likely unless `weights` (K,) is given."""

    means: Tensor
    stds: Tensor
    weights: Tensor

    def __init__(
        self, means: Tensor, stds: Tensor | float = 1.0, weights: Tensor | None = None
    ) -> None:
        weights = torch.ones(len(means)) if weights is None else weights
        if means.ndim != 2 or weights.shape != means.shape[:1]:
            raise ValueError(
                "means must have shape (K, dims) and weights (K,), "
                f"got {tuple(means.shape)} and {tuple(weights.shape)}"
            )
        if (weights < 0).any() or not weights.sum() > 0:
            raise ValueError(f"weights must not be negative or all zero, got {weights.tolist()}")
        means = means.float()
        stds, weights = (stds * torch.ones_like(means)).float(), (weights / weights.sum()).to(means)
        mean = weights @ means
        variance = weights @ ((means - mean).square() + stds.square())
        super().__init__(mean, variance, means=means, stds=stds, weights=weights)

    def forward(self, count: int) -> Tensor:
        uniform = torch.rand(count, 1, device=self.means.device)
        component = (uniform >= self.weights.cumsum(0)[:-1]).sum(1)
        means = self.means[component]
        return means + self.stds[component] * torch.randn_like(means)


class SampledPrior(Prior):
    """Any distribution, held as `samples` (count, dims) that are drawn from with replacement."""

    samples: Tensor

    def __init__(self, samples: Tensor) -> None:
        if samples.ndim != 2 or len(samples) < 2:
            raise ValueError(f"samples must have shape (count, dims), got {tuple(samples.shape)}")
        super().__init__(samples.float().mean(0), samples.float().var(0), samples=samples)

    @classmethod
    def of(cls, distribution: Distribution, dims: int, count: int = 1 << 17) -> "SampledPrior":
        """Draw from a distribution over vectors of `dims`, or over scalars, one per dimension."""
        is_scalar = not distribution.batch_shape + distribution.event_shape
        return cls(distribution.sample((count, dims) if is_scalar else (count,)))

    def forward(self, count: int) -> Tensor:
        return self.samples[torch.randint(len(self.samples), (count,), device=self.samples.device)]


_KINDS: dict[str, type] = {
    kind.__name__: kind for kind in (GaussianPrior, GaussianMixturePrior, SampledPrior)
}


GivenPrior = Prior | Distribution | dict | None


def as_prior(prior: GivenPrior, dims: int) -> Prior:
    """Accept a prior, a torch distribution, the result of `Prior.describe`, or None for N(0, I)."""
    if prior is None:
        return GaussianPrior(dims)
    if isinstance(prior, dict):
        blank: dict = {name: torch.ones(shape) for name, shape in prior["shapes"].items()}
        return _KINDS[prior["kind"]](**(blank or {"dims": dims}))
    if isinstance(prior, Distribution):
        prior = SampledPrior.of(prior, dims)
    if type(prior) not in _KINDS.values():
        raise TypeError(
            f"prior must be one of {list(_KINDS)} or a torch distribution, got "
            f"{type(prior).__name__}. For any other sampler, give SampledPrior its samples."
        )
    if prior.dims != dims:
        raise ValueError(f"the prior has {prior.dims} dimensions but the latent has {dims}")
    return prior
