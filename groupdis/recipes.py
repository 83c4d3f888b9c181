"""Whole recipes: a model, the way its batches are made, and its optimiser's settings.

Each returns a `Trainer`. `model` changes the model's arguments, and further keywords change fields
of `Settings`, whose seed also decides the initial weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from groupdis._boundary import boundary
from groupdis._room import exhaustion_explained
from groupdis.data import (
    PAPER_ACTIONS,
    AugmentedImages,
    ColoredImages,
    GroupedImages,
    ImageSet,
    Jitter,
    PlainImages,
    Source,
)
from groupdis.data.actions import Action
from groupdis.data.groups import require_usable
from groupdis.data.imageset import require_varied
from groupdis.data.source import Images, labels_for
from groupdis.models import VAE, ContextVAE, GroupAAE, GroupVAE, Model
from groupdis.models.base import NETWORK, as_network
from groupdis.nn import Network
from groupdis.training import Settings, Trainer, room
from groupdis.training.ranks import Ranks
from groupdis.training.settings import resolve_device

Preset = TypeVar("Preset")


class Recipe(NamedTuple):
    """All that makes a trainer. Nothing is built yet, and no pixel has been looked at."""

    build: partial[Any]
    source: Source
    settings: Settings

    def require_room(self) -> None:
        given = signature(self.build).parameters
        latent = sum(
            given[n].default for n in ("instance_dims", "group_dims", "latent") if n in given
        )
        network, device = as_network(given["network"].default), resolve_device(self.settings.device)
        room.require_room_to_train(self.source, network, latent, device, Ranks().count)

    @exhaustion_explained(room.ADVICE)
    def trainer(self) -> Trainer[Any]:
        source = self.source
        self.require_room()
        if not isinstance(source, ColoredImages):
            preparation = source.image_set.preparation if source.image_set else None
            require_varied(source.images, source.stored_rows, preparation)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)
            return Trainer(self.build(source.image_shape), source, self.settings)


class GroupPreset(NamedTuple):
    build: Callable[..., Model]
    layout: tuple[int, int]  # groups in a batch, and members of each
    settings: Settings


_THESIS = partial(
    GroupAAE,
    network=Network(hidden=(1000, 1000, 1000), dropout=0.5, he_init=False),
    discriminator=Network(hidden=(1000, 1000), dropout=0.5, he_init=False),
    separate=False,
    # The thesis sums reconstruction over its batch of 100 but averages the adversarial losses.
    loss_weights={"reconstruction": 100},
)
_GROUP_SETTINGS = Settings(4000, 3e-3, (0.9, 0.99), 0.1, 100, 0.5)
GROUP_PRESETS = {
    "default": GroupPreset(GroupAAE, (16, 4), _GROUP_SETTINGS),
    "thesis": GroupPreset(_THESIS, (1, 100), Settings(1000, 2e-4)),
    "plain": GroupPreset(
        partial(GroupAAE, separate=False, pool=False),
        (16, 4),
        replace(_GROUP_SETTINGS, learning_rate=1e-3),
    ),
    "mlvae": GroupPreset(partial(GroupVAE, pooling="product"), (8, 8), _GROUP_SETTINGS),
    "gvae": GroupPreset(partial(GroupVAE, pooling="average"), (8, 8), _GROUP_SETTINGS),
    "mean-vae": GroupPreset(partial(GroupVAE, pooling="samples"), (8, 8), _GROUP_SETTINGS),
}
_FEW_IMAGES, _FEW_GROUPS = 5_000, 100

_VAE_SETTINGS = Settings(3000, 6e-3, (0.9, 0.99), 0.1, 60, 0.6)
# The model's arguments, and the random warp of x1 and of its second view.
CONTEXT_PRESETS: dict[str, tuple[dict, Jitter | None]] = {
    "default": ({}, Jitter()),
    "paper": ({"invariant": False}, None),
}


@boundary
def grouped(
    images: Images,
    groups: Tensor | None = None,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> Trainer[Any]:
    """Train on an `ImageSet`, or on uint8 `images` (N, C, H, W) with an id each in `groups`.

    A tensor without `groups` must be grey, and is grouped by colouring it.
    """
    return plan_grouped(images, groups, preset, model, batch_size, **settings).trainer()


def plan_grouped(
    images: Images,
    groups: Tensor | None = None,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> Recipe:
    build, (count, members), defaults = _preset(GROUP_PRESETS, preset)
    size, arguments = batch_size or count * members, dict(model or {})
    if groups is None and isinstance(images, ImageSet):
        groups = images.require_groups()
    source: Source
    if count == 1:  # a batch is one group
        members = size
    if groups is None:
        source = ColoredImages(images, max(1, size // members), members)
        arguments = {"instance_dims": 15, "group_dims": 15} | arguments
    else:
        sizes = require_usable(labels_for(len(images), "groups", groups))
        if count > 1:
            # An image that is repeated within its group would be its own fellow.
            most = int(sizes[sizes > 1].float().quantile(0.25, interpolation="lower"))
            members = min(max(members, size // len(sizes)), most)
        few = preset == "default" and len(images) < _FEW_IMAGES and len(sizes) < _FEW_GROUPS
        source = GroupedImages(images, groups, max(1, size // members), members, vary=few)
    if preset != "thesis":
        arguments = {"network": _fitted(NETWORK, source)} | arguments
    return Recipe(partial(build, **arguments), source, _settings(defaults, source, 5, settings))


@boundary
def context_vae(
    images: Images,
    actions: Sequence[Action] = PAPER_ACTIONS,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    batch_size: int = 64,
    **settings: Any,
) -> Trainer[ContextVAE]:
    """Train on an `ImageSet` or uint8 `images` (N, C, H, W), and what `actions` make of them."""
    return plan_context(images, actions, preset, model, batch_size, **settings).trainer()


def plan_context(
    images: Images,
    actions: Sequence[Action] = PAPER_ACTIONS,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    batch_size: int = 64,
    **settings: Any,
) -> Recipe:
    arguments, jitter = _preset(CONTEXT_PRESETS, preset)
    source = AugmentedImages(images, actions, batch_size, jitter=jitter, views=jitter)
    arguments = {"network": _fitted(NETWORK, source)} | arguments | (model or {})
    build = partial(ContextVAE, actions=actions, **arguments)
    return Recipe(build, source, _settings(_VAE_SETTINGS, source, 2, settings))


@boundary
def vae(
    images: Images,
    augmented: bool = False,
    model: dict[str, Any] | None = None,
    batch_size: int = 64,
    **settings: Any,
) -> Trainer[VAE]:
    """A baseline with the context VAE's networks, optimiser and images decoded per step.

    With `augmented` it is fed the default context recipe's x1 and x2.
    """
    source = (
        AugmentedImages(images, PAPER_ACTIONS, batch_size, jitter=Jitter())
        if augmented
        else PlainImages(images, 2 * batch_size)
    )
    arguments: dict[str, Any] = {"network": _fitted(NETWORK, source)} | (model or {})
    build = partial(VAE, **arguments)
    return Recipe(build, source, _settings(_VAE_SETTINGS, source, 2, settings)).trainer()


def _fitted(network: Network, source: Source) -> Network:
    """Give the network as many convolutions as bring the images' sides down to about 4."""
    _, height, width = source.image_shape
    count = max(0, min(min(height, width).bit_length() - 1, max(height, width).bit_length() - 2))
    return replace(network, channels=tuple(min(16 << i, 64) for i in range(count)))


def _preset(presets: dict[str, Preset], name: str) -> Preset:
    if name not in presets:
        raise ValueError(f"preset must be one of {list(presets)}, got {name!r}")
    return presets[name]


def _settings(defaults: Settings, source: Source, most: int, changes: dict[str, Any]) -> Settings:
    """A preset's steps suit 10,000 images. More images get more, up to `most` times as many."""
    steps = round(defaults.steps * min(max(len(source) / 10_000, 1), most))
    return replace(replace(defaults, steps=steps), **changes)
