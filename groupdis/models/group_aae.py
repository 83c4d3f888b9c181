"""The grouped adversarial autoencoder. docs/methods.md explains each loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from groupdis import ops
from groupdis.data import GroupBatch, Source
from groupdis.data.groups import GroupSource
from groupdis.models.base import Losses, Model, Phase, as_network, check_codes
from groupdis.models.separation import ActiveDimensions, Pairing, Separator
from groupdis.nn import MLP, Decoder, Encoder, Network
from groupdis.nn.priors import GaussianPrior, Prior, as_prior

NETWORK = Network(channels=(16, 32), hidden=(256,), activation="silu")
DISCRIMINATOR = Network(hidden=(64, 64), activation="leaky_relu", he_init=False)


class Codes(NamedTuple):
    instance: Tensor
    group: Tensor


class GroupAAE(Model):
    """Encodes an image as [instance, group], and decodes it with the group code of its whole group.

    With `separate`, one phase trains everything, with terms that keep each code out of the other.
    Without it, the three phases are the thesis's. `regularize` says whether the discriminator sees
    the group code "before" or "after" pooling. `prior` is one of `groupdis.nn`'s or a torch
    distribution, over the whole latent. `loss_weights` changes weights by name.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int = 15,
        group_dims: int = 15,
        *,
        network: Network | dict = NETWORK,
        discriminator: Network | dict = DISCRIMINATOR,
        stochastic: bool = True,
        regularize: str = "after",
        prior: Prior | Distribution | dict | None = None,
        likelihood: str = "bernoulli",
        separate: bool = True,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        if min(instance_dims, group_dims) < 1:
            raise ValueError(f"each code needs a dimension, got {instance_dims} and {group_dims}")
        if regularize not in ("before", "after"):
            raise ValueError(f"regularize must be 'before' or 'after', got {regularize!r}")
        dims = instance_dims + group_dims
        prior = as_prior(prior, dims)
        super().__init__(
            image_shape,
            likelihood,
            instance_dims=instance_dims,
            group_dims=group_dims,
            network=network,
            discriminator=discriminator,
            stochastic=stochastic,
            regularize=regularize,
            prior=prior.describe(),
            separate=separate,
            loss_weights=loss_weights,
        )
        self.dims = instance_dims, group_dims
        self.stochastic, self.regularize, self.prior = stochastic, regularize, prior
        network, discriminator = as_network(network), as_network(discriminator)
        self.encoder = Encoder(self.image_shape, 2 * dims if stochastic else dims, network)
        self.decoder = Decoder(dims, self.image_shape, network)
        self.active = ActiveDimensions(*self.dims)
        self.separator = Separator(*self.dims) if separate else None
        # One for each code when they are to be independent, and otherwise one for the whole latent.
        judged = self.dims if separate else (dims,)
        self.discriminators = nn.ModuleList(MLP(size, 1, discriminator) for size in judged)
        weights = {"reconstruction": 1.0, "discriminator": 1.0, "generator": 1.0}
        if separate:
            # The KL terms already pull toward a Gaussian; any other shape is up to the adversary.
            weights |= {
                "reconstruction": 1.5,
                "generator": 0.3 if isinstance(prior, GaussianPrior) else 10,
            }
            weights |= {"instance_kl": 1, "group_kl": 0.5, "contrast": 10, "spread": 20}
            weights |= {"leak": 10, "pair_critic": 1}
            # At full weight from the start, these would empty the group code before it is used.
            self.schedules = dict.fromkeys(["group_kl", "spread", "leak"], _ramp)
            self.encoder.head.bias.data[dims:] = -1.5
            self.decoder.start_at(-2 if likelihood == "bernoulli" else 0)
        self.declare_losses(weights, loss_weights)

    def encode(self, images: Tensor) -> Codes:
        """Return the posterior means of images (N, C, H, W), uint8 or in [0, 1], each alone."""
        means = self._means(images, sum(self.dims)) * self.active.mask
        return Codes(*means.split_with_sizes(self.dims, dim=1))

    def encode_group(self, images: Tensor) -> Tensor:
        """Return one group code (1, group_dims) from several members of a group."""
        codes = self.encode(images).group
        if not len(codes):
            raise ValueError("encode_group needs at least one image")
        return codes.mean(0, keepdim=True)

    def decode(self, instance: Tensor, group: Tensor) -> Tensor:
        """Return images in [0, 1]. A single row of either code is paired with all of the other."""
        check_codes("instance", instance, self.dims[0])
        check_codes("group", group, self.dims[1])
        if instance.shape[0] != group.shape[0]:
            if 1 not in (len(instance), len(group)):
                raise ValueError(f"got {len(instance)} instance codes but {len(group)} group codes")
            count = len(instance) if len(group) == 1 else len(group)
            instance, group = instance.expand(count, -1), group.expand(count, -1)
        mask = self.active.mask
        return self._images(torch.cat([instance, group], dim=1).to(mask) * mask)

    def phases(self) -> list[Phase]:
        if self.separator is not None:
            return [self._separate]
        return [self._reconstruct, self._discriminate, self._generate]

    def check_source(self, source: Source) -> None:
        super().check_source(source)
        if not isinstance(source, GroupSource):
            raise TypeError(f"GroupAAE needs grouped images, got {type(source).__name__}")
        if self.separator is not None and min(source.groups_per_batch, source.members) < 2:
            raise ValueError(
                "separating the codes needs at least 2 groups of 2 members in a batch, "
                f"got {source.groups_per_batch} of {source.members}"
            )

    def _posterior(self, images: Tensor, drop: bool = True) -> tuple[Tensor, Tensor]:
        head = self.encoder(images, drop)
        if not self.stochastic:
            return head, torch.zeros_like(head)
        mu, log_sigma = head.chunk(2, dim=1)
        return mu, 2 * log_sigma

    def _noise(self, like: Tensor) -> Tensor | None:
        return None if self.stochastic else torch.zeros_like(like)

    def _latent(self, batch: GroupBatch, pooled: bool, drop: bool = True) -> Tensor:
        mu, logvar = self._posterior(batch.images, drop)
        if not pooled:
            return ops.reparameterize(mu, logvar, self._noise(mu))[0]
        return ops.sample_pool(
            mu, logvar, batch.groups, self.dims[1], batch.num_groups, self._noise(mu)
        )[0]

    def _judge(self, z: Tensor, frozen: bool) -> Tensor:
        if len(self.discriminators) == 1:
            return self.discriminators[0](z, not frozen, frozen)
        parts = zip(self.discriminators, z.split(self.dims, dim=1), strict=True)
        return torch.cat([judge(code, not frozen, frozen) for judge, code in parts], dim=1)

    def _discriminator_loss(self, z: Tensor) -> Tensor:
        both = torch.cat([self.prior(len(z)).to(z.dtype), z.detach()])
        return ops.discriminator_loss(*self._judge(both, frozen=False).chunk(2))

    def _reconstruct(self, batch: GroupBatch) -> Losses:
        logits = self.decoder(self._latent(batch, pooled=True))
        return {"reconstruction": ops.reconstruction_loss(logits, batch.images, self.likelihood)}

    def _discriminate(self, batch: GroupBatch) -> Losses:
        with torch.no_grad():
            z = self._latent(batch, self.regularize == "after", drop=False)
        return {"discriminator": self._discriminator_loss(z)}

    def _generate(self, batch: GroupBatch) -> Losses:
        z = self._latent(batch, self.regularize == "after")
        return {"generator": ops.generator_loss(self._judge(z, frozen=True))}

    def _separate(self, batch: GroupBatch) -> Losses:
        assert self.separator is not None
        images = self.encoder.laid_out(batch.images)
        (instance_mu, group_mu), (instance_logvar, group_logvar) = (
            part.split(self.dims, dim=1) for part in self._posterior(images)
        )
        # An image is decoded with the group code of its fellows alone. Whatever that code says
        # about single images is then only noise to the decoder.
        pairing = Pairing(batch.groups)
        own = torch.cat([group_mu, group_logvar], dim=1)
        mean = ops.group_mean(own, batch.groups, batch.num_groups)
        others = mean + (mean - own) / (pairing.sizes - 1).clamp(min=1)
        others_mu, others_logvar = others.chunk(2, dim=1)

        instance, instance_kl = self._sample(instance_mu, instance_logvar, 0)
        group, group_kl = self._sample(others_mu, others_logvar, 1)
        z = judged = torch.cat([instance, group], dim=1)
        if self.regularize == "before":
            judged = torch.cat([instance, self._sample(group_mu, group_logvar, 1)[0]], dim=1)
        if self.training and self.stochastic:
            self.active.observe(
                torch.cat([instance_mu, others_mu], 1),
                torch.cat([instance_logvar, others_logvar], 1),
            )
        return {
            "discriminator": self._discriminator_loss(judged),
            "generator": ops.generator_loss(self._judge(judged, frozen=True)),
            "instance_kl": instance_kl.mean(),
            "group_kl": group_kl.mean(),
            **self.separator(instance_mu, group_mu, others_mu, pairing),
            "reconstruction": ops.reconstruction_loss(self.decoder(z), images, self.likelihood),
        }

    def _sample(self, mu: Tensor, logvar: Tensor, code: int) -> tuple[Tensor, Tensor]:
        """Sample one code, with its KL to the Gaussian that has the prior's mean and variance."""
        mean, log_variance = (
            moment.split(self.dims)[code].to(mu.dtype).expand_as(mu)
            for moment in self.prior.moments
        )
        return ops.reparameterize(
            mu, logvar, self._noise(mu), prior_mu=mean, prior_logvar=log_variance
        )


def _ramp(progress: float) -> float:
    return min(1.0, progress / 0.3)
