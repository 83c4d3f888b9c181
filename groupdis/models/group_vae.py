"""VAEs that pool their members' group posteriors: ML-VAE, GVAE, and the thesis's pooling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from groupdis import ops
from groupdis._boundary import plain_arguments
from groupdis.data import GroupBatch
from groupdis.models.base import NETWORK, Losses, Phase, phase
from groupdis.models.grouped import GroupModel
from groupdis.nn import Network

POOLINGS = ("product", "average", "samples")


class GroupVAE(GroupModel):
    """`pooling` is "product" (ML-VAE), "average" (GVAE) or "samples"; `beta` weights the KL.

    The first two pool a group's Gaussians, draw one code from the result, and count its KL once.
    "samples" draws from each member's own Gaussian, counts each one's KL, and takes the mean.
    """

    @plain_arguments
    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int = 16,
        group_dims: int = 16,
        *,
        pooling: str = "product",
        beta: float = 1.0,
        network: Network | dict = NETWORK,
        likelihood: str = "bernoulli",
    ) -> None:
        if pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {POOLINGS}, got {pooling!r}")
        if not 0 <= beta < float("inf"):
            raise ValueError(f"beta must be a number from 0 up, got {beta}")
        super().__init__(
            image_shape, instance_dims, group_dims, network, likelihood, pooling=pooling, beta=beta
        )
        self.pooling = pooling
        self.start_quietly(logvar=-3)
        self.declare_losses({"reconstruction": 1, "kl": beta}, None)

    def phases(self) -> list[Phase]:
        return [self._elbo]

    @phase
    def _elbo(self, batch: GroupBatch) -> Losses:
        """Both losses are per image: the batch's negative ELBO over its number of images."""
        images, (_, groups, count) = self.encoder.laid_out(batch.images), batch
        mu, logvar = self.encoder(images).chunk(2, dim=1)
        if self.pooling == "samples":
            z, kl = ops.sample_pool(mu, logvar, groups, self.dims[1], count)
            total = kl.sum()
        else:
            own, shared = zip(mu.split(self.dims, 1), logvar.split(self.dims, 1), strict=True)
            instance, instance_kl = ops.reparameterize(*own)
            if count is None:
                groups = groups.unique(return_inverse=True)[1]
            # A group without members in the batch gets N(0, I), whose KL is zero.
            pooled = ops.pool_gaussians(*shared, groups, self.pooling, count)
            group, group_kl = ops.reparameterize(*pooled)
            z = torch.cat([instance, F.embedding(groups.long(), group)], dim=1)
            total = instance_kl.sum() + group_kl.sum()
        return {
            "reconstruction": ops.reconstruction_loss(self.decoder(z), images, self.likelihood),
            "kl": total / len(images),
        }

    def _pooled(self, images: Tensor) -> Tensor:
        if self.pooling != "product":
            return super()._pooled(images)
        head = self._encoded(images, lambda run: self.encoder(run, drop=False))
        mu, logvar = (part[:, self.dims[0] :] for part in head.chunk(2, dim=1))
        one_group = torch.zeros(len(mu), dtype=torch.long, device=mu.device)
        return ops.pool_gaussians(mu, logvar, one_group, "product", 1)[0]
