"""VAEs that pool their members' group posteriors: ML-VAE, GVAE, and the thesis's pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from groupdis import losses, ops
from groupdis.data import GroupBatch
from groupdis.models.base import Phase, phase
from groupdis.models.grouped import GroupModel
from groupdis.models.objective import Losses


class GroupVAE(GroupModel):
    """The negative ELBO per image: reconstruction + `beta` * `losses.PooledKL` with `pooling`."""

    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int = 16,
        group_dims: int = 16,
        *,
        pooling: str = "product",
        beta: float = 1.0,
        **parts: Any,
    ) -> None:
        if not 0 <= beta < float("inf"):
            raise ValueError(f"beta must be a number from 0 up, got {beta}")
        arguments = {"pooling": pooling, "beta": beta}
        super().__init__(image_shape, instance_dims, group_dims, arguments, **parts)
        self.start_quietly(logvar=-3)
        self.reconstruction = losses.ReconstructionLoss(self.likelihood)
        self.kl = losses.PooledKL(self.dims[1], pooling)
        self.declare_losses(reconstruction=1, kl=float(beta))

    def phases(self) -> list[Phase]:
        return [self._elbo]

    @phase
    def _elbo(self, batch: GroupBatch) -> Losses:
        z, kl = self.kl(*self.head(batch).chunk(2, dim=1), batch.groups, batch.num_groups)
        return {"reconstruction": self.reconstruction(self.decoder(z), batch.images), "kl": kl}

    def _pooled(self, images: Tensor) -> Tensor:
        if self.kl.pooling != "product":
            return super()._pooled(images)
        head = self._encoded(images, self._outputs)
        mu, logvar = (part[:, self.dims[0] :] for part in head.chunk(2, dim=1))
        one_group = torch.zeros(len(mu), dtype=torch.long, device=mu.device)
        return ops.pool_gaussians(mu, logvar, one_group, "product", 1)[0]
