"""The context-augmented VAE. docs/context-vae.md explains each loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from groupdis import losses
from groupdis._boundary import plain_arguments
from groupdis.data import PAPER_ACTIONS, Affine, Source, TransitionBatch
from groupdis.data.actions import Action
from groupdis.data.transitions import TransitionSource
from groupdis.models.base import Phase, as_codes, as_network, phase
from groupdis.models.objective import Losses
from groupdis.models.vae import SingleCode
from groupdis.nn import MLP, Network

TRANSITION = Network(hidden=(256, 256), activation="silu", he_init=False)


class ContextVAE(SingleCode):
    """A VAE over triples x2 = action(x1), in which z2's prior is predicted from z1 and the action.

    `actions` holds an `Affine`, a function or just a name for each action. A saved model keeps only
    the name of a function. `invariant` adds losses that make the first half of the code ignore
    warps; without them, the objective is the paper's.
    """

    @plain_arguments
    def __init__(
        self,
        image_shape: Sequence[int],
        latent: int = 32,
        actions: Sequence[Action | str | dict] = PAPER_ACTIONS,
        *,
        transition: Network | dict = TRANSITION,
        invariant: bool = True,
        **parts: Any,
    ) -> None:
        if not actions:
            raise ValueError("a ContextVAE needs at least one action")
        arguments = {"transition": transition, "invariant": invariant}
        described = {"actions": [_describe(action) for action in actions]}
        super().__init__(image_shape, latent, described | arguments, **parts)
        self.actions = tuple(_restore(action) for action in actions)
        self.mover = MLP(latent + len(actions), 2 * latent, as_network(transition))
        # The number of invariant dimensions. A very small code has none to spare.
        self.invariant = max(latent // 2, min(latent, 4)) if invariant else 0
        # The reconstruction loss is a mean over x1 and x2, where the objective has their sum.
        weights: dict[str, float] = {"reconstruction": 2, "kl": 1, "transition_kl": 1}
        if invariant:
            self.contrast = losses.ViewContrast()
            self.clustering = losses.ClusterAgreement(self.invariant)
            weights |= {"kl": 0.1, "contrast": 30, "clustering": 30}
        self.declare_losses(**weights)

    def transition(self, z: Tensor, action: int | Tensor, *more: int | Tensor) -> Tensor:
        """Return the expected code after `action`, and then after each of `more`.

        An action is a position in `self.actions`: one for all rows of `z`, or one for each.
        """
        z, count = as_codes("z", z, self.latent).to(self._like), len(self.actions)
        for given in (action, *more):
            numbers = torch.as_tensor(given)
            if numbers.is_floating_point() or numbers.shape not in ((), (1,), z.shape[:1]):
                raise ValueError(
                    f"an action must be an integer, or one for each of the {len(z)} codes, "
                    f"got {numbers.dtype} of shape {tuple(numbers.shape)}"
                )
            if (outside := numbers[(numbers < 0) | (numbers >= count)]).numel():
                raise IndexError(f"action {outside[0]} is outside [0, {count})")
            with torch.set_grad_enabled(torch.is_grad_enabled() and z.requires_grad):
                z = self._predict(z, numbers.to(z.device).expand(len(z)), drop=False)[0]
        return z

    def phases(self) -> list[Phase]:
        return [self._elbo]

    def begin(self, source: Source) -> None:
        super().begin(source)
        if not isinstance(source, TransitionSource):
            raise TypeError(f"ContextVAE needs images with actions, got {type(source).__name__}")
        if source.num_actions > len(self.actions):
            raise ValueError(
                f"the data has {source.num_actions} actions but the model has {len(self.actions)}"
            )
        if self.invariant and not source.views:
            raise ValueError(
                "the invariance losses need a second view of each image: give the source "
                "views=Jitter(), or the model invariant=False"
            )

    def _predict(self, z: Tensor, actions: Tensor, drop: bool = True) -> tuple[Tensor, Tensor]:
        chosen = actions[:, None] == torch.arange(len(self.actions), device=z.device)
        change, logvar = (
            self.mover(torch.cat([z, 3 * chosen.to(z.dtype)], dim=1), drop)
            .to(z.dtype)
            .chunk(2, dim=1)
        )
        return z + change, logvar

    @phase
    def _elbo(self, batch: TransitionBatch) -> Losses:
        count = len(batch.actions)
        images = batch.images[: (3 if self.invariant else 2) * count]
        first, second, *view = (head.chunk(2, dim=1) for head in self.encoder(images).split(count))
        z1, kl = self.kl(*first)
        prior_mu, prior_logvar = self._predict(z1, batch.actions)
        z2, transition_kl = self.kl(*second, prior_mu=prior_mu, prior_logvar=prior_logvar)
        logits = self.decoder(torch.cat([z1, z2]))
        terms = {
            "reconstruction": self.reconstruction(logits, images[: 2 * count]),
            "kl": kl,
            "transition_kl": transition_kl,
        }
        if not self.invariant:
            return terms
        views = first[0][:, : self.invariant], view[0][0][:, : self.invariant]
        both = losses.whole_batch(*views) if self.training else views
        return terms | {"contrast": self.contrast(*both), "clustering": self.clustering(*both)}


def _describe(action: Action | str | dict) -> str | dict:
    if isinstance(action, Affine):
        return action._asdict()
    return (
        action
        if isinstance(action, str | dict)
        else getattr(action, "__name__", type(action).__name__)
    )


def _restore(action: Action | str | dict) -> Action | str:
    if not isinstance(action, dict):
        return action
    return Affine(
        action["angle"], tuple(action["translate"]), action["scale"], tuple(action["shear"])
    )
