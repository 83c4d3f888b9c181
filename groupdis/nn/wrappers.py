"""The pooling, sampling and loss ops as modules. Each is documented at its function in `ops`."""

from torch import Tensor, nn

from groupdis import ops


class GroupMean(nn.Module):
    def __init__(self, leave_out: bool = False) -> None:
        super().__init__()
        self.leave_out = leave_out

    def forward(self, z: Tensor, groups: Tensor, num_groups: int | None = None) -> Tensor:
        return ops.group_mean(z, groups, num_groups, leave_out=self.leave_out)


class Reparameterize(nn.Module):
    def forward(
        self,
        mu: Tensor,
        logvar: Tensor,
        noise: Tensor | None = None,
        *,
        prior_mu: Tensor | None = None,
        prior_logvar: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return ops.reparameterize(mu, logvar, noise, prior_mu=prior_mu, prior_logvar=prior_logvar)


class SamplePool(nn.Module):
    def __init__(self, group_dims: int, leave_out: bool = False) -> None:
        super().__init__()
        self.group_dims, self.leave_out = group_dims, leave_out

    def forward(
        self,
        mu: Tensor,
        logvar: Tensor,
        groups: Tensor,
        num_groups: int | None = None,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return ops.sample_pool(
            mu, logvar, groups, self.group_dims, num_groups, noise, leave_out=self.leave_out
        )


class PoolGaussians(nn.Module):
    def __init__(self, rule: str) -> None:
        super().__init__()
        self.rule = rule

    def forward(
        self, mu: Tensor, logvar: Tensor, groups: Tensor, num_groups: int | None = None
    ) -> tuple[Tensor, Tensor]:
        return ops.pool_gaussians(mu, logvar, groups, self.rule, num_groups)


class ReconstructionLoss(nn.Module):
    """-log p(target | logits), summed over an image's values and averaged over the images.

    For "bernoulli" that is the binary cross-entropy, and for "gaussian" half the squared error.
    """

    def __init__(self, likelihood: str = "bernoulli") -> None:
        super().__init__()
        self.likelihood = likelihood

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return ops.reconstruction_loss(logits, target, self.likelihood)


class DiscriminatorLoss(nn.Module):
    def forward(self, real_logits: Tensor, fake_logits: Tensor) -> Tensor:
        return ops.discriminator_loss(real_logits, fake_logits)


class GeneratorLoss(nn.Module):
    def forward(self, fake_logits: Tensor) -> Tensor:
        return ops.generator_loss(fake_logits)
