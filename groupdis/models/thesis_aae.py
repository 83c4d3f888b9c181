"""The grouped adversarial autoencoder as its thesis has it, and the plain one that it builds on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from groupdis import losses, ops
from groupdis._boundary import plain_arguments
from groupdis.data import GroupBatch
from groupdis.losses.adversary import DISCRIMINATOR
from groupdis.models.adversarial import AdversarialModel
from groupdis.models.base import Phase, as_network, phase
from groupdis.models.objective import Losses
from groupdis.nn import Network
from groupdis.nn.priors import GivenPrior, as_prior


class ThesisAAE(AdversarialModel):
    """Samples each image's latent, and replaces its group part by the mean over its group.

    Each step has three phases, with a fresh pass of the encoder each: it reconstructs, trains the
    discriminator, and trains the encoder against it. The arguments are those of `GroupAAE`.
    """

    @plain_arguments
    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int = 16,
        group_dims: int = 16,
        *,
        discriminator: Network | dict = DISCRIMINATOR,
        stochastic: bool = True,
        regularize: str = "after",
        prior: GivenPrior = None,
        **parts: Any,
    ) -> None:
        dims = instance_dims, group_dims
        shared = discriminator, stochastic, regularize, as_prior(prior, max(sum(dims), 0))
        super().__init__(image_shape, dims, {}, *shared, **parts)
        self.adversary = losses.AdversarialPrior([sum(dims)], as_network(discriminator))
        self.declare_losses(reconstruction=1.0, discriminator=1.0, generator=1.0)

    def phases(self) -> list[Phase]:
        return [self._reconstruct, self._discriminate, self._generate]

    @phase
    def _reconstruct(self, batch: GroupBatch) -> Losses:
        logits = self.decoder(self._latent(batch, pooled=True))
        return {"reconstruction": self.reconstruction(logits, batch.images)}

    @phase
    def _discriminate(self, batch: GroupBatch) -> Losses:
        with torch.no_grad():
            z = self._latent(batch, self.regularize == "after", drop=False)
        return {"discriminator": self.adversary.discriminator(z, self.prior(z.shape[0]))}

    @phase
    def _generate(self, batch: GroupBatch) -> Losses:
        z = self._latent(batch, self.regularize == "after")
        return {"generator": self.adversary.generator(z)}

    def _latent(self, batch: GroupBatch, pooled: bool, drop: bool = True) -> Tensor:
        mu, logvar, noise = self._posterior(batch, drop)
        if not pooled:
            return ops.reparameterize(mu, logvar, noise)[0]
        return ops.sample_pool(mu, logvar, batch.groups, self.dims[1], batch.num_groups, noise)[0]


class PlainAAE(ThesisAAE):
    """The baseline of Makhzani et al. (2015): it pools nothing, so its two codes are alike."""

    def _latent(self, batch: GroupBatch, pooled: bool, drop: bool = True) -> Tensor:
        return super()._latent(batch, False, drop)
