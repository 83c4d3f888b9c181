"""Whole recipes: a model, the way its batches are made, and its optimiser's settings.

Each returns a `Trainer`. `model` changes the model's arguments, and further keywords change fields
of `Settings`, whose seed also decides the initial weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from groupdis.data import (
    PAPER_ACTIONS,
    AugmentedImages,
    ColoredImages,
    GroupedImages,
    Jitter,
    PlainImages,
    Source,
)
from groupdis.data.actions import Action
from groupdis.models import VAE, ContextVAE, GroupAAE
from groupdis.nn import Network
from groupdis.training import Settings, Trainer
from groupdis.training.trainer import AnyModel

Preset = TypeVar("Preset")

_THESIS = {
    "network": Network(hidden=(1000, 1000, 1000), dropout=0.5, he_init=False),
    "discriminator": Network(hidden=(1000, 1000), dropout=0.5, he_init=False),
    "separate": False,
    # The thesis sums reconstruction over its batch of 100 but averages the adversarial losses.
    "loss_weights": {"reconstruction": 100},
}
# The model's arguments, (groups per batch, members), and the optimiser.
GROUP_PRESETS: dict[str, tuple[dict, tuple[int, int], Settings]] = {
    "default": ({}, (16, 4), Settings(4000, 3e-3, (0.9, 0.99), 0.01, 100, 0.5)),
    "thesis": (_THESIS, (1, 100), Settings(1000, 2e-4)),
}

_VAE_SETTINGS = Settings(3000, 6e-3, (0.9, 0.99), 0.1, 60, 0.6)
# The model's arguments, and the random warp of x1 and of its second view.
CONTEXT_PRESETS: dict[str, tuple[dict, Jitter | None]] = {
    "default": ({}, Jitter()),
    "paper": ({"invariant": False}, None),
}


def group_aae(
    images: Tensor,
    groups: Tensor | None = None,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    **settings: Any,
) -> Trainer[GroupAAE]:
    """Train on uint8 `images` (N, C, H, W) with an id each in `groups`.

    Without `groups` the images must be grey, and are grouped by colouring them.
    """
    arguments, layout, defaults = _preset(GROUP_PRESETS, preset)
    source = (
        ColoredImages(images, *layout) if groups is None else GroupedImages(images, groups, *layout)
    )
    return _trainer(
        partial(GroupAAE, **arguments | (model or {})),
        source,
        _settings(defaults, images, 3, settings),
    )


def context_vae(
    images: Tensor,
    actions: Sequence[Action] = PAPER_ACTIONS,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    **settings: Any,
) -> Trainer[ContextVAE]:
    """Train on uint8 `images` (N, C, H, W) and what `actions` make of them."""
    arguments, jitter = _preset(CONTEXT_PRESETS, preset)
    source = AugmentedImages(images, actions, jitter=jitter, views=jitter)
    build = partial(ContextVAE, actions=actions, **arguments | (model or {}))
    return _trainer(build, source, _settings(_VAE_SETTINGS, images, 2, settings))


def vae(
    images: Tensor, augmented: bool = False, model: dict[str, Any] | None = None, **settings: Any
) -> Trainer[VAE]:
    """A baseline with the context VAE's networks, optimiser and images decoded per step.

    With `augmented` it is fed the default context recipe's x1 and x2.
    """
    source = (
        AugmentedImages(images, PAPER_ACTIONS, jitter=Jitter())
        if augmented
        else PlainImages(images)
    )
    return _trainer(
        partial(VAE, **model or {}), source, _settings(_VAE_SETTINGS, images, 2, settings)
    )


def _preset(presets: dict[str, Preset], name: str) -> Preset:
    if name not in presets:
        raise ValueError(f"preset must be one of {list(presets)}, got {name!r}")
    return presets[name]


def _settings(defaults: Settings, images: Tensor, most: int, changes: dict[str, Any]) -> Settings:
    """A preset's steps suit 10,000 images. More images get more, up to `most` times as many."""
    steps = round(defaults.steps * min(max(len(images) / 10_000, 1), most))
    return replace(replace(defaults, steps=steps), **changes)


def _trainer(
    build: Callable[..., AnyModel], source: Source, settings: Settings
) -> Trainer[AnyModel]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        return Trainer(build(source.image_shape), source, settings)
