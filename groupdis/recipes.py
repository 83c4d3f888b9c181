"""Whole recipes: a method's model, with batches and settings that suit the data.

`model` changes the model's arguments, and further keywords are those of `plan`. The seed also
decides the initial weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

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
from groupdis.data.source import Images, labels_for, positive
from groupdis.methods import METHODS, Method, presets
from groupdis.models import VAE, ContextVAE, GroupAAE, Model
from groupdis.models.base import NETWORK, as_network
from groupdis.nn.own import is_frozen
from groupdis.training import Settings, Trainer, room
from groupdis.training.ranks import Ranks
from groupdis.training.settings import resolve_device

Choices = dict[str, tuple[str, str]]

_FEW_IMAGES = 5_000  # on fewer, a model learns its groups by heart
_IMAGES_FOR_STEPS = 12_000  # that a method's steps suit. More images get more.
_SIZES = ("instance_dims", "group_dims", "latent")
ASKED = "as asked"


@dataclass
class Recipe:
    """All that makes a trainer. Nothing is built yet, and no pixel has been looked at."""

    method: Method
    arguments: dict[str, Any]
    source: Source
    settings: Settings
    choices: Choices
    start: Model | None = None  # a model to go on from, in place of a new one

    def require_room(self) -> None:
        arguments = self.arguments if self.start is None else self.start.arguments
        latent = max(32, sum(arguments.get(name, 0) for name in _SIZES))
        network, device = as_network(arguments["network"]), resolve_device(self.settings.device)
        swaps = issubclass(self.method.model_class, GroupAAE) and isinstance(
            self.source, GroupedImages
        )
        swaps = swaps and arguments.get("fit_swapper") is not False
        room.require_room_to_train(self.source, network, latent, device, Ranks().count, swaps)

    @exhaustion_explained(room.ADVICE)
    def trainer(self) -> Trainer[Any]:
        source, model = self.source, self.start
        self.require_room()
        if not isinstance(source, ColoredImages):
            preparation = source.image_set.preparation if source.image_set else None
            require_varied(source.images, source.stored_rows, preparation)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)
            if model is None:
                model = self.method.model_class(source.image_shape, **self.arguments)
            model.choices = dict(self.choices)
            return Trainer(model, source, self.settings)


def plan(
    name: str,
    images: Images,
    groups: Tensor | None = None,
    model: dict[str, Any] | None = None,
    batch_size: int | None = None,
    *,
    actions: Sequence[Action] = PAPER_ACTIONS,
    members: int | None = None,
    augment: bool | None = None,
    width: float | None = None,
    start: Model | None = None,
    **settings: Any,
) -> Recipe:
    """Fit the method `name` to the data.

    `members` of each group in a batch and `augment` overrule its choices, `width` scales its
    built-in networks, and `start` is a model to go on training. Further keywords change fields of
    `Settings`.
    """
    if name not in METHODS:
        raise ValueError(f"model must be one of {list(METHODS)}, got {name!r}")
    method, choices = METHODS[name], {}
    arguments = method.arguments | (model or {})
    _require_arguments(name, arguments)
    if groups is None and isinstance(images, ImageSet) and method.batches == "groups":
        groups = images.require_groups()
    encoder = arguments.get("encoder") if start is None else getattr(start.encoder, "module", None)
    augment, why = _augmentation(method, augment, images, groups, encoder)
    choices["augment"] = "on" if augment else "off", why

    source: Source
    if method.batches == "groups":
        count, usual = (method.colored_layout if groups is None else None) or method.layout
        positive(members=(members := usual if members is None else members))
        source = _grouped(images, groups, (count, members), batch_size or count * usual, augment)
        if groups is None:
            arguments = {"instance_dims": 15, "group_dims": 15} | arguments
        layout = f"{source.groups_per_batch} groups of {source.members}"
    else:
        size, jitter = (
            batch_size or method.layout[0] * method.layout[1],
            Jitter() if augment else None,
        )
        if method.batches == "actions":
            views = Jitter() if augment or arguments.get("invariant", True) else None
            source = AugmentedImages(images, actions, size, jitter, views)
            arguments = {"actions": actions} | arguments
        else:  # as many images are decoded as with actions
            source = (
                AugmentedImages(images, actions, size, jitter)
                if augment
                else PlainImages(images, 2 * size)
            )
        layout = f"{source.batch_size * source.images_per_label} images"
    choices["batch"] = layout, ASKED if batch_size else "the method's, as far as the data allows"

    network = as_network(arguments.get("network") or NETWORK.fitted_to(source.image_shape))
    arguments["network"] = network if width is None else network.scaled(width)
    factor = min(max(len(source) / _IMAGES_FOR_STEPS, 1), method.most_steps)
    steps = {"steps": round(method.settings["steps"] * factor)}
    chosen = Settings(**method.settings | steps | settings)
    why = ASKED if "steps" in settings else f"for {len(source):,} images"
    choices["steps"] = f"{chosen.steps:,}", why
    return Recipe(method, arguments, source, chosen, choices, start)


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
    return plan(_named(preset, "groups"), images, groups, model, batch_size, **settings).trainer()


@boundary
def context_vae(
    images: Images,
    actions: Sequence[Action] = PAPER_ACTIONS,
    preset: str = "default",
    model: dict[str, Any] | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> Trainer[ContextVAE]:
    """Train on an `ImageSet` or uint8 `images` (N, C, H, W), and what `actions` make of them."""
    name = _named(preset, "actions")
    return plan(name, images, None, model, batch_size, actions=actions, **settings).trainer()


@boundary
def vae(
    images: Images,
    augmented: bool = False,
    model: dict[str, Any] | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> Trainer[VAE]:
    """A baseline with the context VAE's networks, optimiser and images decoded per step.

    With `augmented` it is fed the default context recipe's x1 and x2.
    """
    return plan("vae", images, None, model, batch_size, augment=augmented, **settings).trainer()


def _named(preset: str, batches: str) -> str:
    names = presets(batches)
    if preset not in (*names, *names.values()):
        raise ValueError(f"preset must be one of {list(names)}, got {preset!r}")
    return names.get(preset, preset)


def _require_arguments(name: str, arguments: dict[str, Any]) -> None:
    own = signature(METHODS[name].model_class.__init__).parameters
    for key in arguments.keys() - own.keys() - signature(Model.__init__).parameters.keys():
        raise ValueError(f"{key} does not apply to the model {name}")


def _augmentation(
    method: Method, asked: bool | None, images: Images, groups: Tensor | None, encoder: Any
) -> tuple[bool, str]:
    stored = images.stored if isinstance(images, ImageSet) else images
    vectors = getattr(stored, "ndim", None) == 2
    if vectors and (asked or method.batches == "actions"):
        raise ValueError("augmentation and actions warp images, so they cannot be used on vectors")
    if asked and method.batches == "groups" and groups is None:
        raise ValueError("images that are grouped by colouring them cannot be augmented")
    if asked is not None:
        return asked, ASKED
    if vectors or method.augment is not None:
        return not vectors and bool(method.augment), "for vectors" if vectors else "the method's"
    if groups is None:
        return False, "each group has a new colour"
    if isinstance(encoder, str) or (isinstance(encoder, nn.Module) and is_frozen(encoder)):
        return False, "so that the frozen encoder's features are computed once"
    return len(images) < _FEW_IMAGES, f"it is on for under {_FEW_IMAGES:,} images"


def _grouped(
    images: Images, groups: Tensor | None, layout: tuple[int, int], size: int, vary: bool
) -> ColoredImages | GroupedImages:
    count, members = layout
    # A batch is one group, or else at least two.
    members = size if count == 1 else min(members, max(2, size // 2))
    if groups is None:
        return ColoredImages(images, max(1, size // members), members)
    sizes = require_usable(labels_for(len(images), "groups", groups))
    if count > 1:
        # An image that is repeated within its group would be its own fellow.
        most = int(sizes[sizes > 1].float().quantile(0.25, interpolation="lower"))
        members = min(max(members, size // len(sizes)), most)
    return GroupedImages(images, groups, max(1, size // members), members, vary)
