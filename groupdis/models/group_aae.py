"""The grouped adversarial autoencoder. docs/methods.md explains each loss."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from groupdis import ops
from groupdis._boundary import boundary, plain_arguments
from groupdis.data import Feed, GroupBatch, Source
from groupdis.data.groups import GroupSource
from groupdis.data.imageset import fellows
from groupdis.models.active import ActiveDimensions
from groupdis.models.base import NETWORK, Losses, Phase, as_network, phase
from groupdis.models.flow import Flow
from groupdis.models.grouped import Codes, GroupModel
from groupdis.models.separation import Separator
from groupdis.nn import MLP, Network
from groupdis.nn.priors import GaussianPrior, Prior, as_prior

DISCRIMINATOR = Network(hidden=(64, 64), activation="leaky_relu", he_init=False)
FLOW = Network(hidden=(128, 128), activation="silu")
_FLOW_IMAGES = 5_000  # on fewer, a flow learns them by heart


class GroupAAE(GroupModel):
    """Encodes an image as [instance, group], and decodes it with the group code of its whole group.

    With `separate`, one phase trains everything, with terms that keep each code out of the other,
    and `finish` fits `flow` if a leak remains. Without it, the three phases are the thesis's, and
    `pool=False` makes that a plain AAE. `regularize` says whether the discriminator sees the group
    code "before" or "after" pooling. `prior` is one of `groupdis.nn`'s or a torch distribution,
    over the whole latent. `loss_weights` changes weights by name.
    """

    @plain_arguments
    def __init__(
        self,
        image_shape: Sequence[int],
        instance_dims: int = 16,
        group_dims: int = 16,
        *,
        network: Network | dict = NETWORK,
        discriminator: Network | dict = DISCRIMINATOR,
        flow: Network | dict | None = FLOW,
        stochastic: bool = True,
        regularize: str = "after",
        prior: Prior | Distribution | dict | None = None,
        likelihood: str = "bernoulli",
        separate: bool = True,
        pool: bool = True,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        if regularize not in ("before", "after"):
            raise ValueError(f"regularize must be 'before' or 'after', got {regularize!r}")
        if separate and not pool:
            raise ValueError("pool=False needs separate=False")
        dims = instance_dims + group_dims
        prior = as_prior(prior, max(dims, 0))
        super().__init__(
            image_shape,
            instance_dims,
            group_dims,
            network,
            likelihood,
            outputs=2 if stochastic else 1,
            discriminator=discriminator,
            flow=flow,
            stochastic=stochastic,
            regularize=regularize,
            prior=prior.describe(),
            separate=separate,
            pool=pool,
            loss_weights=loss_weights,
        )
        self.stochastic, self.regularize, self.pool = stochastic, regularize, pool
        self.prior, self.active = prior, ActiveDimensions(*self.dims)
        self.separator = Separator(*self.dims) if separate else None
        # One for each code when they are to be independent, and otherwise one for the whole latent.
        judged = self.dims if separate else (dims,)
        self.discriminators = nn.ModuleList(
            MLP(size, 1, as_network(discriminator)) for size in judged
        )
        standard = isinstance(prior, GaussianPrior) and not prior.moments.any()
        self.flow = Flow(*self.dims, as_network(flow)) if flow and separate and standard else None
        weights = {"reconstruction": 1.0, "discriminator": 1.0, "generator": 1.0}
        if separate:
            # A sum over many pixels would outweigh what keeps the codes apart.
            weights["reconstruction"] = 1.5 * min(1, 4096 / prod(self.image_shape))
            # The KL terms already pull toward a Gaussian; any other shape is up to the adversary.
            weights["generator"] = 0.3 if isinstance(prior, GaussianPrior) else 10
            weights |= {"instance_kl": 1, "group_kl": 0.25, "contrast": 20, "spread": 20}
            weights |= {"kinship": 5, "leak": 2, "pressure": 10, "pair_critic": 1}
            # At full weight from the start, these would empty a code before it is used.
            self.schedules = dict.fromkeys(["group_kl", "spread", "kinship", "leak"], _ramp)
            # By then it shows whether the leak is a stubborn one.
            self.schedules["pressure"] = partial(_ramp, start=0.2)
            self.start_quietly(-1.5)
        self.declare_losses(weights, loss_weights)

    def to_latent(self, images: Tensor) -> Tensor:
        latent = self.active(super().to_latent(images))
        return flow(latent) if (flow := self._fitted_flow()) else latent

    def to_images(self, latent: Tensor) -> Tensor:
        latent = latent * self.active.mask
        return super().to_images(flow.inverse(latent) if (flow := self._fitted_flow()) else latent)

    def sample_prior(self, count: int) -> Codes:
        return Codes(*self.prior(count).split_with_sizes(self.dims, dim=1))

    def prune(self) -> None:
        self.flow = self._fitted_flow()

    @boundary
    @torch.no_grad()
    def finish(self, source: Source, steps: int, progress: bool = False) -> None:
        """Narrow the group code, and fit the flow if the separator has left the leak to it."""
        if self.separator is None:
            return
        self._unfinish()
        _, own, theirs = self._fellows_codes(source, 10_000)
        self.active.narrow(own, theirs)
        if self.flow is not None and self.separator.leaves_leak_to_flow():
            instance, _, theirs = self._fellows_codes(source, 250_000)
            precision = self.active.signal[: self.dims[0]] / self.active.noise[: self.dims[0]]
            precision = precision if self.stochastic else instance.var(0)
            steps = min(steps * 3 // 4, 15_000)
            self.flow.fit(torch.cat([instance, theirs], dim=1), precision, steps, progress)

    def phases(self) -> list[Phase]:
        if self.separator is not None:
            return [self._separate]
        return [self._reconstruct, self._discriminate, self._generate]

    def begin(self, source: Source) -> None:
        super().begin(source)
        assert isinstance(source, GroupSource)
        if self.separator is None:
            return
        self.separator.has_flow = self.flow is not None and len(source) >= _FLOW_IMAGES
        if min(source.groups_per_batch, source.members) < 2:
            raise ValueError(
                "separating the codes needs at least 2 groups of 2 members in a batch, "
                f"got {source.groups_per_batch} of {source.members}; use a larger batch size"
            )

    def _fitted_flow(self) -> Flow | None:
        """An exporter cannot branch on a tensor, so `prune` has decided for it."""
        in_use = self.flow is not None and (torch.compiler.is_exporting() or self.flow.fitted)
        return self.flow if in_use else None

    def _fellows_codes(self, source: Source, most: int) -> list[Tensor]:
        """Return instance codes, their images' group codes, and a fellow's group code for each."""
        feed, runs = Feed(source, self.device), []
        assert isinstance(feed.batch, GroupBatch)
        fellow = fellows(feed.batch.groups.cpu()).to(self.device)
        for step in range(min(4 * len(source), most) // source.batch_size + 1):
            instance, group = self.encode(feed.load(step).images)
            runs.append((instance, group, group[fellow]))
        return [torch.cat(codes) for codes in zip(*runs, strict=True)]

    def _unfinish(self) -> None:
        """What `finish` fitted belongs to the weights that it saw."""
        self.active.reset()
        if self.flow is not None:
            self.flow.fitted.zero_()

    def _posterior(self, images: Tensor, drop: bool = True) -> tuple[Tensor, Tensor]:
        head = self.encoder(images, drop)
        if not self.stochastic:
            return head, torch.zeros_like(head)
        mu, log_sigma = head.chunk(2, dim=1)
        return mu, log_sigma + log_sigma

    def _noise(self, like: Tensor) -> Tensor | None:
        return None if self.stochastic else torch.zeros_like(like)

    def _latent(self, batch: GroupBatch, pooled: bool, drop: bool = True) -> Tensor:
        mu, logvar = self._posterior(batch.images, drop)
        if not (pooled and self.pool):
            return ops.reparameterize(mu, logvar, self._noise(mu))[0]
        return ops.sample_pool(
            mu, logvar, batch.groups, self.dims[1], batch.num_groups, self._noise(mu)
        )[0]

    def _after_prior(self, z: Tensor) -> Tensor:
        """Return as many samples of the prior as `z` has rows, and then `z`."""
        return torch.cat([self.prior(z.shape[0]).to(z.dtype), z])

    @phase
    def _reconstruct(self, batch: GroupBatch) -> Losses:
        logits = self.decoder(self._latent(batch, pooled=True))
        return {"reconstruction": ops.reconstruction_loss(logits, batch.images, self.likelihood)}

    @phase
    def _discriminate(self, batch: GroupBatch) -> Losses:
        with torch.no_grad():
            z = self._latent(batch, self.regularize == "after", drop=False)
        logits = self.discriminators[0](self._after_prior(z))
        return {"discriminator": ops.discriminator_loss(*logits.chunk(2))}

    @phase
    def _generate(self, batch: GroupBatch) -> Losses:
        z = self._latent(batch, self.regularize == "after")
        return {"generator": ops.generator_loss(self.discriminators[0](z, drop=False, frozen=True))}

    @phase
    def _separate(self, batch: GroupBatch) -> Losses:
        assert self.separator is not None
        images = self.encoder.laid_out(batch.images)
        mu, logvar = self._posterior(images)
        prior_mu, prior_logvar = self.prior.moments.to(mu.dtype).unbind()
        # An image is decoded with the group code of its fellows alone. Whatever that code says
        # about single images is then only noise to the decoder. The KL is to the Gaussian that has
        # the prior's mean and variance.
        drawn = ops.sample_fellows(
            *(mu, logvar, batch.groups, self.dims[1], batch.num_groups, self._noise(mu)),
            prior_mu=prior_mu,
            prior_logvar=prior_logvar,
        )
        judged = drawn.z
        if self.regularize == "before":
            own = ops.reparameterize(mu, logvar, self._noise(mu))[0]
            judged = torch.cat([judged[:, : self.dims[0]], own[:, self.dims[0] :]], dim=1)
        codes = self._after_prior(judged).split_with_sizes(self.dims, dim=1)
        judges = zip(self.discriminators, codes, strict=True)
        verdicts = [judge(code, contested=True) for judge, code in judges]
        discriminator, generator = ops.adversarial_losses(verdicts)

        mu, groups, *decoded = self.whole_batch(mu, batch.groups, drawn.mu, drawn.logvar)
        if self.training:
            if self.stochastic:
                self.active.observe(*decoded)
            self._unfinish()
        return {
            "discriminator": discriminator,
            "generator": generator,
            "instance_kl": drawn.instance_kl,
            "group_kl": drawn.group_kl,
            **self.separator(mu, groups, batch.num_groups),
            # Last, so that the decoder's backward pass finds its activations in the cache.
            "reconstruction": ops.reconstruction_loss(
                self.decoder(drawn.z), images, self.likelihood
            ),
        }


def _ramp(progress: float, start: float = 0.0) -> float:
    return min(1.0, max(0.0, progress - start) / 0.2)
