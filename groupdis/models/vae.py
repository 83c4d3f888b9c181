"""Autoencoders with one code: the plain, beta and Gaussian-mixture VAEs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis._boundary import plain_arguments
from groupdis.data.source import Batch
from groupdis.models.base import NETWORK, Losses, Model, Phase, as_codes, as_network, phase
from groupdis.nn import Decoder, Encoder, Network


class SingleCode(Model):
    def __init__(
        self,
        image_shape: Sequence[int],
        latent: int,
        network: Network | dict,
        likelihood: str,
        **arguments: Any,
    ) -> None:
        if latent < 1:
            raise ValueError(f"latent must be at least 1, got {latent}")
        super().__init__(image_shape, likelihood, latent=latent, network=network, **arguments)
        self.latent, self.code_dims = latent, {"z": latent}
        self.encoder = Encoder(self.image_shape, 2 * latent, as_network(network))
        self.decoder = Decoder(latent, self.image_shape, as_network(network))
        self.start_quietly(logvar=-4)

    def encode(self, images: Tensor) -> Tensor:
        """Return the posterior means of images (N, C, H, W), uint8 or in [0, 1]."""
        return self._encoded(images)

    def decode(self, z: Tensor) -> Tensor:
        """Return images in [0, 1]."""
        return self._decoded(as_codes("z", z, self.latent))

    def sample_prior(self, count: int) -> Tensor:
        return torch.randn(count, self.latent, device=self.device)


class MixtureDensity(nn.Module):
    """A learned mixture of diagonal Gaussians."""

    def __init__(self, components: int, dims: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.randn(components, dims) * 2 / dims**0.5)
        self.logvars = nn.Parameter(torch.zeros(components, dims))
        self.logits = nn.Parameter(torch.zeros(components))

    @torch.no_grad()
    def transform(self, noise: Tensor) -> Tensor:
        """Turn draws from N(0, I) into draws from the mixture."""
        chosen = torch.multinomial(self.logits.softmax(0), len(noise), replacement=True)
        return self.means[chosen] + (self.logvars[chosen] / 2).exp() * noise

    def forward(self, z: Tensor) -> Tensor:
        """Return log p(z) - log N(z; 0, I) for each row."""
        means, logvars, logits = (p.to(z.dtype) for p in (self.means, self.logvars, self.logits))
        energy = ((z[:, None] - means).square() * (-logvars).exp() + logvars).sum(2)
        return (logits.log_softmax(0) - energy / 2).logsumexp(1) + z.square().sum(1) / 2


class VAE(SingleCode):
    """`beta` weights the KL. With `components`, the prior is a learned Gaussian mixture.

    It trains on the images of any source.
    """

    @plain_arguments
    def __init__(
        self,
        image_shape: Sequence[int],
        latent: int = 32,
        *,
        beta: float = 1.0,
        components: int = 0,
        network: Network | dict = NETWORK,
        likelihood: str = "bernoulli",
    ) -> None:
        super().__init__(image_shape, latent, network, likelihood, beta=beta, components=components)
        self.mixture = MixtureDensity(components, latent) if components else None
        self.declare_losses({"reconstruction": 1, "kl": beta}, None)

    def sample_prior(self, count: int) -> Tensor:
        noise = super().sample_prior(count)
        return noise if self.mixture is None else self.mixture.transform(noise)

    def phases(self) -> list[Phase]:
        return [self._elbo]

    @phase
    def _elbo(self, batch: Batch) -> Losses:
        images = self.encoder.laid_out(batch.images)
        z, kl = ops.reparameterize(*self.encoder(images).chunk(2, dim=1))
        if self.mixture is not None:
            kl = kl - self.mixture(z)  # exact against N(0, I), and sampled for the difference
        return {
            "reconstruction": ops.reconstruction_loss(self.decoder(z), images, self.likelihood),
            "kl": kl.mean(),
        }
