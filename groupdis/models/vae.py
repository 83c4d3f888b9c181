"""Autoencoders with one code: the plain, beta and Gaussian-mixture VAEs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from groupdis import losses
from groupdis.data.source import Batch
from groupdis.models.base import Model, Phase, as_codes, phase
from groupdis.models.objective import Losses


class SingleCode(Model):
    def __init__(
        self, image_shape: Sequence[int], latent: int, arguments: dict[str, Any], **parts: Any
    ) -> None:
        super().__init__(image_shape, {"z": latent}, {"latent": latent} | arguments, **parts)
        self.latent = self.code_dims["z"]
        self.start_quietly(logvar=-4)
        self.reconstruction = losses.ReconstructionLoss(self.likelihood)
        self.kl = losses.GaussianKL()

    def decode(self, z: Tensor) -> Tensor:
        """Return images in [0, 1]."""
        return self._decoded(as_codes("z", z, self.latent))


class VAE(SingleCode):
    """Reconstruction + `beta` * KL. With `components`, the prior is a learned Gaussian mixture.

    It trains on the images of any source.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        latent: int = 32,
        *,
        beta: float = 1.0,
        components: int = 0,
        **parts: Any,
    ) -> None:
        super().__init__(image_shape, latent, {"beta": beta, "components": components}, **parts)
        self.mixture = losses.MixtureKL(components, latent) if components else None
        self.declare_losses(reconstruction=1, kl=float(beta))

    def sample_prior(self, count: int) -> Tensor:
        noise = super().sample_prior(count)
        return noise if self.mixture is None else self.mixture.transform(noise)

    def phases(self) -> list[Phase]:
        return [self._elbo]

    @phase
    def _elbo(self, batch: Batch) -> Losses:
        z, kl = (self.mixture or self.kl)(*self.head(batch).chunk(2, dim=1))
        return {"reconstruction": self.reconstruction(self.decoder(z), batch.images), "kl": kl}
