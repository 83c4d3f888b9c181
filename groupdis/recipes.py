"""Whole recipes: a model, the way its batches are made, and its optimiser's settings.

Each returns a `Trainer`. `model` changes the model's arguments, and further keywords change fields
of `Settings`, whose seed also decides the initial weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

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
from groupdis.data.source import Images, labels_for
from groupdis.models import VAE, ContextVAE, GroupAAE, GroupModel, GroupVAE
from groupdis.models.base import NETWORK
from groupdis.nn import Network
from groupdis.training import Settings, Trainer
from groupdis.training.trainer import AnyModel

Preset = TypeVar("Preset")


class GroupPreset(NamedTuple):
    build: Callable[..., GroupModel]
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
    return _trainer(partial(build, **arguments), source, _settings(defaults, source, 5, settings))


def context_vae(
    images: Images,
    actions: Sequence[Action] = PAPER_ACTIONS,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    batch_size: int = 64,
    **settings: Any,
) -> Trainer[ContextVAE]:
    """Train on an `ImageSet` or uint8 `images` (N, C, H, W), and what `actions` make of them."""
    arguments, jitter = _preset(CONTEXT_PRESETS, preset)
    source = AugmentedImages(images, actions, batch_size, jitter=jitter, views=jitter)
    arguments = {"network": _fitted(NETWORK, source)} | arguments | (model or {})
    build = partial(ContextVAE, actions=actions, **arguments)
    return _trainer(build, source, _settings(_VAE_SETTINGS, source, 2, settings))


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
    return _trainer(build, source, _settings(_VAE_SETTINGS, source, 2, settings))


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


def _trainer(
    build: Callable[..., AnyModel], source: Source, settings: Settings
) -> Trainer[AnyModel]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        return Trainer(build(source.image_shape), source, settings)
