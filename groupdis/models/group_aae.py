"""The default model: a grouped adversarial autoencoder whose terms keep the two codes apart.

Pooling alone constrains only a group's mean. That leaves an image's group code free to describe
that image, and its instance code to name the group. docs/methods.md gives the objective.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import exp, prod
from typing import Any

import torch
from torch import Tensor

from groupdis import losses, maps, ops
from groupdis._boundary import boundary, plain_arguments
from groupdis.data import Feed, GroupBatch, Source
from groupdis.data.groups import ColoredImages, GroupedImages, GroupSource
from groupdis.data.imageset import fellows
from groupdis.losses.adversary import DISCRIMINATOR
from groupdis.maps.flow import FEWEST_IMAGES
from groupdis.models.adversarial import AdversarialModel
from groupdis.models.base import Phase, as_network, phase
from groupdis.models.objective import RISE, Losses, Rising
from groupdis.models.swapping import fit_swapper
from groupdis.models.thesis_aae import PlainAAE, ThesisAAE
from groupdis.nn import Network
from groupdis.nn.priors import GaussianPrior, GivenPrior, as_prior
from groupdis.nn.swapper import Swapper
from groupdis.ops._branches import Branches

FLOW = Network(hidden=(128, 128), activation="silu")
SWAPPER = Network(channels=(24, 48, 64), hidden=(256, 256), activation="silu")
_LARGE_GROUP = 500  # images
_LIGHT = 0.025  # the share of the terms against leaks that counts for such groups
_CLEAR = 0.6  # the chance that a group code picks its group, from which nothing is eased
# The weights suit images of this many values. A sum over more would outweigh the other terms, and
# one over fewer would pay for too few instance dimensions.
_USUAL_VALUES = 4096


class GroupAAE(AdversarialModel):
    """Encodes an image as [instance, group], and decodes it with its fellows' group code.

    `prior` is one of `groupdis.nn`'s or a torch distribution, over the whole latent. After
    training, `mask` switches off faint dimensions, and `narrow` drops directions of the group code
    in which fellows disagree. `fit_flow` says whether a flow with couplings of the shape `flow`
    takes the rest of the group out of the instance code, `snap` whether that code is drawn toward
    those of training, and `fit_swapper` whether `swap` learns to look at the donor. For those
    three, None leaves it to the data.
    """

    def __new__(cls, *given: Any, separate: bool = True, pool: bool = True, **named: Any) -> Any:
        """`separate=False` asks for a `ThesisAAE` or, with `pool=False`, for a `PlainAAE`."""
        if separate and not pool:
            raise ValueError("pool=False needs separate=False")
        if separate:
            return super().__new__(cls)
        named.pop("flow", None)
        return (ThesisAAE if pool else PlainAAE)(*given, **named)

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
        mask: bool = True,
        narrow: bool = True,
        fit_flow: bool | None = None,
        flow: Network | dict | None = FLOW,
        snap: bool | None = None,
        fit_swapper: bool | None = None,
        separate: bool = True,
        pool: bool = True,
        **parts: Any,
    ) -> None:
        dims = instance_dims, group_dims
        prior = as_prior(prior, max(sum(dims), 0))
        gaussian = isinstance(prior, GaussianPrior)
        flow = flow if gaussian and not prior.moments.any() else None
        if fit_flow and flow is None:
            raise ValueError("a flow needs its network, and the prior N(0, I)")
        if snap and not stochastic:
            raise ValueError("snap needs stochastic=True, since the posteriors give its width")
        fitted = {"mask": mask, "narrow": narrow, "fit_flow": fit_flow, "flow": flow}
        fitted |= {"snap": snap, "fit_swapper": fit_swapper}
        shared = discriminator, stochastic, regularize, prior
        super().__init__(image_shape, dims, fitted, *shared, **parts)
        self.start_quietly(-1.5)

        self.kl = losses.FellowsKL(group_dims)
        self.adversary = losses.AdversarialPrior(dims, as_network(discriminator))
        self.contrast, self.spread = losses.GroupContrast(), losses.Spread()
        self.discrepancy, self.critic = losses.Discrepancy(), losses.PairCritic(*dims)
        self.yields = False
        size = 1 if self.takes_vectors else prod(self.image_shape) / _USUAL_VALUES
        self.declare_losses(
            reconstruction=1.5 / max(1, size),
            discriminator=1.0,
            # The KL terms already pull toward a Gaussian; any other shape is up to the adversary.
            generator=0.3 if gaussian else 10,
            instance_kl=min(1, max(0.75, size**0.5)),
            # At full weight from the start, the rising terms would empty a code before it is used.
            group_kl=Rising(0.15),
            contrast=40,
            spread=Rising(60),
            discrepancy=Rising(1500),
            leak=Rising(15),
            pair_critic=1,
        )
        self.maps.update({"mask": maps.Mask(*dims), "narrowing": maps.Narrowing(*dims)})
        self.maps["snap"] = maps.Snap(instance_dims)
        if flow is not None:
            self.maps["flow"] = maps.Flow(*dims, as_network(flow))
        network = SWAPPER.fitted_to(self.image_shape)
        if fit_swapper and not network.channels:
            raise ValueError(f"a swapper needs pictures of 2 x 6 pixels, got {self.image_shape}")
        if network.channels and fit_swapper is not False:
            self.swapper = Swapper(self.image_shape, instance_dims, network)

    def phases(self) -> list[Phase]:
        return [self._losses]

    @phase
    def _losses(self, batch: GroupBatch) -> Losses:
        groups, count = batch.groups, batch.num_groups
        mu, logvar, noise = self._posterior(batch)
        prior_mu, prior_logvar = self.prior.moments.to(mu.dtype).unbind()
        drawn = self.kl(
            mu, logvar, groups, count, noise, prior_mu=prior_mu, prior_logvar=prior_logvar
        )
        judged = drawn.z
        if self.regularize == "before":
            own = ops.reparameterize(mu, logvar, noise)[0]
            judged = torch.cat([judged[:, : self.dims[0]], own[:, self.dims[0] :]], dim=1)
        if self.training:
            groups, count, mu, *used = losses.whole_groups(
                groups, count, mu, drawn.mu, drawn.logvar
            )
        instance, group = mu.split_with_sizes(self.dims, dim=1)
        terms = {"instance_kl": drawn.instance_kl, "group_kl": drawn.group_kl}
        with Branches() as aside:
            terms |= aside(self._prior_terms, judged)
            terms |= aside(self._group_terms, group, groups, count)
            discrepancy = aside(self.discrepancy, instance, groups)
            critique = aside(self.critic, instance, group, groups, count)
            if self.training and self.stochastic:
                aside(self._mask.observe, *used)
            # Last, so that the decoder's backward pass finds its activations in the cache.
            reconstruction = self.reconstruction(self.decoder(drawn.z), batch.images)
        leaks = {"discrepancy": discrepancy, "leak": critique.leak}
        terms |= {name: _LIGHT * loss if self.yields else loss for name, loss in leaks.items()}
        return terms | {"pair_critic": critique.critic, "reconstruction": reconstruction}

    def _prior_terms(self, z: Tensor) -> Losses:
        discriminator, generator = self.adversary(z, self.prior(z.shape[0]))
        return {"discriminator": discriminator, "generator": generator}

    def _group_terms(self, codes: Tensor, groups: Tensor, count: int) -> Losses:
        spread, of_group = self.spread(codes, groups, count)
        return {"contrast": self.contrast(codes, groups, of_group.mean), "spread": spread}

    def shares(self, progress: float, recent: Mapping[str, float]) -> dict[str, float]:
        """What one image hardly shows of its group cannot be moved into the group code. To press
        on would cost the instance code its content, and make the group code learn images by heart.
        """
        chance = exp(-recent["contrast"])
        share = 1 if progress < RISE else min(1, chance / _CLEAR)
        self.choices.pop("easing", None)
        if share < 1:
            why = f"a group code picks its group among a batch's with a chance of {chance:.0%}"
            self.choices["easing"] = f"to {share:.0%} of the terms that separate the codes", why
        return dict.fromkeys(["contrast", "spread", "discrepancy", "leak"], share)

    def begin(self, source: Source) -> None:
        super().begin(source)
        assert isinstance(source, GroupSource)
        if min(source.groups_per_batch, source.members) < 2:
            raise ValueError(
                "separating the codes needs at least 2 groups of 2 members in a batch, "
                f"got {source.groups_per_batch} of {source.members}; use a larger batch size"
            )
        # Where the group decides what instances there can be, those terms only distort the code.
        flows = "flow" in self.maps and self.arguments["fit_flow"] is not False
        large = isinstance(source, GroupedImages) and source.sizes.median() >= _LARGE_GROUP
        self.yields = bool(flows and large and len(source) >= FEWEST_IMAGES)
        self.choices["pressure"] = (
            "light" if self.yields else "full",
            f"it is light where a flow can learn groups of {_LARGE_GROUP} images",
        )

    @boundary
    @torch.no_grad()
    def finish(
        self, source: Source, steps: int, progress: bool = False, dtype: torch.dtype = torch.float32
    ) -> None:
        """Fit the maps of the codes, and then the swapper."""
        assert isinstance(source, GroupSource)
        asked = self.arguments
        wanted = {"mask": asked["mask"], "narrowing": asked["narrow"]}
        wanted |= {"flow": asked["fit_flow"], "snap": asked["snap"]}
        variances = (self._mask.signal, self._mask.noise) if self.stochastic else None
        draw = partial(self._fellows_codes, source)
        job = maps.Fitting(draw, steps, len(source), variances, self.to_images, dtype, progress)
        self.choices["flow"] = "off", "it needs its network, and the prior N(0, I)"
        self.choices |= self.maps.fit(job, wanted)
        swap, why = self._swapper_wanted(source)
        if swap:
            fit_swapper(self, source, steps, progress, dtype)
        self.choices["swapper"] = "on" if swap else "off", why

    @property
    def _mask(self) -> maps.Mask:
        return self.maps["mask"]  # type: ignore[return-value]

    def _swapper_wanted(self, source: Source) -> tuple[bool, str]:
        if self.arguments["fit_swapper"] is not None:
            return self.arguments["fit_swapper"], "as asked"
        if self.swapper is None:
            return False, "it needs pictures of 2 x 6 pixels"
        if isinstance(source, ColoredImages):
            return False, "fellows share only a colour"
        return True, "swaps take detail from the donor"

    def _fellows_codes(self, source: Source, most: int) -> tuple[Tensor, Tensor]:
        feed = Feed(source, self.device)
        assert isinstance(feed.batch, GroupBatch)
        fellow = fellows(feed.batch.groups.cpu()).to(self.device)
        steps = range(min(4 * len(source), most) // source.batch_size + 1)
        heads = (self.head(self.ready(feed.load(step)), drop=False) for step in steps)
        own = torch.stack([self.maps(head[:, : sum(self.dims)]) for head in heads])
        return own.flatten(0, 1), own[:, fellow].flatten(0, 1)
