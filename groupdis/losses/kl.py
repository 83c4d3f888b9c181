"""Terms that draw a code from a Gaussian posterior, and charge for its KL from the prior."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from groupdis import ops

POOLINGS = ("product", "average", "samples")


class GaussianKL(nn.Module):
    """The mean of KL(N(mu, e^logvar) || prior) over the rows (Kingma and Welling 2014).

    It returns a sample and the loss. The prior is N(0, I), or has `prior_mu` and `prior_logvar`.
    """

    def forward(self, mu: Tensor, logvar: Tensor, **prior: Tensor) -> tuple[Tensor, Tensor]:
        z, kl = ops.reparameterize(mu, logvar, None, **prior)
        return z, kl.mean()


class MixtureKL(nn.Module):
    """`GaussianKL` for a prior p that is a learned mixture of diagonal Gaussians.

    KL(q || p) = KL(q || N(0, I)) - E_q[log p(z) - log N(z; 0, I)], and only the last is sampled.
    """

    def __init__(self, components: int, dims: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.randn(components, dims) * 2 / dims**0.5)
        self.logvars = nn.Parameter(torch.zeros(components, dims))
        self.logits = nn.Parameter(torch.zeros(components))

    def forward(self, mu: Tensor, logvar: Tensor) -> tuple[Tensor, Tensor]:
        z, kl = ops.reparameterize(mu, logvar)
        return z, (kl - self.log_ratio(z)).mean()

    def log_ratio(self, z: Tensor) -> Tensor:
        """Return log p(z) - log N(z; 0, I) for each row."""
        means, logvars, logits = (p.to(z.dtype) for p in (self.means, self.logvars, self.logits))
        energy = ((z[:, None] - means).square() * (-logvars).exp() + logvars).sum(2)
        return (logits.log_softmax(0) - energy / 2).logsumexp(1) + z.square().sum(1) / 2

    @torch.no_grad()
    def transform(self, noise: Tensor) -> Tensor:
        """Turn draws from N(0, I) into draws from the mixture."""
        chosen = torch.multinomial(self.logits.softmax(0), len(noise), replacement=True)
        return self.means[chosen] + (self.logvars[chosen] / 2).exp() * noise


class PooledKL(nn.Module):
    """Draws [instance, group] with one group code for each group, and gives the KL per image:

        (sum over images of KL(instance posterior) + sum over groups of KL(group posterior)) / N

    The group posterior is the "product" of the members' Gaussians (ML-VAE, Bouchacourt et al.
    2018) or their "average" (GVAE, Hosoya 2019). With "samples", each member's own Gaussian is
    charged for and drawn from, and the group code is the mean of the draws.
    """

    def __init__(self, group_dims: int, pooling: str = "product") -> None:
        super().__init__()
        if pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {POOLINGS}, got {pooling!r}")
        self.group_dims, self.pooling = group_dims, pooling

    def forward(
        self, mu: Tensor, logvar: Tensor, groups: Tensor, num_groups: int | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.pooling == "samples":
            z, kl = ops.sample_pool(mu, logvar, groups, self.group_dims, num_groups)
            return z, kl.mean()
        sizes = [mu.shape[1] - self.group_dims, self.group_dims]
        own, shared = zip(mu.split(sizes, 1), logvar.split(sizes, 1), strict=True)
        instance, instance_kl = ops.reparameterize(*own)
        if num_groups is None:
            groups = groups.unique(return_inverse=True)[1]
        # A group without members in the batch gets N(0, I), whose KL is zero.
        pooled = ops.pool_gaussians(*shared, groups, self.pooling, num_groups)
        group, group_kl = ops.reparameterize(*pooled)
        z = torch.cat([instance, F.embedding(groups.long(), group)], dim=1)
        return z, (instance_kl.sum() + group_kl.sum()) / len(mu)


class FellowsKL(nn.Module):
    """Draws [instance, group] with each image's group posterior taken from its fellows alone:

        mu_i = mean over j != i of mu_j, and likewise logvar_i

    Whatever a group code says of its own image is then only noise to the decoder. The result is
    that of `ops.sample_fellows`, whose `instance_kl` and `group_kl` are the two losses.
    """

    def __init__(self, group_dims: int) -> None:
        super().__init__()
        self.group_dims = group_dims

    def forward(
        self,
        mu: Tensor,
        logvar: Tensor,
        groups: Tensor,
        num_groups: int | None = None,
        noise: Tensor | None = None,
        **prior: Tensor,
    ) -> Any:
        return ops.sample_fellows(mu, logvar, groups, self.group_dims, num_groups, noise, **prior)
