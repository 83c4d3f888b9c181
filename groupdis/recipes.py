"""Whole recipes: a model, the way its batches are made, and its optimiser's settings."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from groupdis.data import ColoredImages, GroupedImages
from groupdis.models import GroupAAE
from groupdis.nn import Network
from groupdis.training import Settings, Trainer

THESIS = {
    "network": Network(hidden=(1000, 1000, 1000), dropout=0.5, he_init=False),
    "discriminator": Network(hidden=(1000, 1000), dropout=0.5, he_init=False),
    "separate": False,
    # The thesis sums reconstruction over its batch of 100 but averages the adversarial losses.
    "loss_weights": {"reconstruction": 100},
}
# For each preset: the model's arguments, (groups per batch, members), and the optimiser.
GROUP_PRESETS: dict[str, tuple[dict, tuple[int, int], Settings]] = {
    "default": ({}, (16, 4), Settings(6000, 3e-3, (0.9, 0.99), 0.01, 100, 0.5)),
    "thesis": (THESIS, (1, 100), Settings(1200, 2e-4)),
}


def group_aae(
    images: Tensor,
    groups: Tensor | None = None,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    **settings: Any,
) -> Trainer[GroupAAE]:
    """Return a trainer for a `GroupAAE` on uint8 `images` (N, C, H, W) with an id each in `groups`.

    Without `groups` the images must be grey, and are grouped by colouring them. `model` changes
    arguments of `GroupAAE`, and `settings` changes fields of `Settings`.
    """
    if preset not in GROUP_PRESETS:
        raise ValueError(f"preset must be one of {list(GROUP_PRESETS)}, got {preset!r}")
    arguments, layout, defaults = GROUP_PRESETS[preset]
    chosen = replace(defaults, **settings)
    source = (
        ColoredImages(images, *layout) if groups is None else GroupedImages(images, groups, *layout)
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(chosen.seed)
        return Trainer(GroupAAE(source.image_shape, **arguments | (model or {})), source, chosen)
