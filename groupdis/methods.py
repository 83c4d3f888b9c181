"""The one table of methods, which the command line, `train`, `load` and the recipes all read.

It imports no model until one is needed, which keeps --help quick.
"""

from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

_SETTINGS: dict[str, Any] = {"steps": 4000, "learning_rate": 3e-3, "betas": (0.9, 0.99)}
_SETTINGS |= {"weight_decay": 0.1, "warmup_steps": 100, "decay_share": 0.5}


@dataclass(frozen=True)
class Method:
    """A model, the batches that it trains on, and the optimiser's settings that suit it."""

    model: str | type  # a subclass of `Model`, or "file.Class" for one in groupdis.models
    arguments: dict[str, Any] = field(default_factory=dict)
    batches: str = "groups"  # of images in "groups", with "actions", or of "images" alone
    layout: tuple[int, int] = (16, 4)  # groups in a batch, and members of each
    colored_layout: tuple[int, int] | None = None  # if it differs where groups are colourings
    augment: bool | None = False  # None is where there are few images
    settings: dict[str, Any] = field(default_factory=lambda: dict(_SETTINGS))
    most_steps: int = 5  # times the settings' steps, on many images

    @property
    def model_name(self) -> str:
        return self.model.rpartition(".")[2] if isinstance(self.model, str) else self.model.__name__

    @property
    def model_class(self) -> Any:
        if not isinstance(self.model, str):
            return self.model
        file, _, name = self.model.rpartition(".")
        return getattr(import_module(f"groupdis.models.{file}"), name)


_SLOWER = _SETTINGS | {"learning_rate": 1e-3}
_THESIS = Method(
    "thesis_aae.ThesisAAE",
    {
        "network": {"hidden": (1000, 1000, 1000), "dropout": 0.5, "he_init": False},
        "discriminator": {"hidden": (1000, 1000), "dropout": 0.5, "he_init": False},
        # The thesis sums reconstruction over its batch of 100 but averages the adversarial losses.
        "loss_weights": {"reconstruction": 100},
    },
    layout=(1, 100),
    settings={"steps": 1000, "learning_rate": 2e-4},
)
_CONTEXT = Method(
    "context_vae.ContextVAE",
    batches="actions",
    augment=True,
    settings=_SETTINGS
    | {"steps": 3000, "learning_rate": 6e-3, "warmup_steps": 60, "decay_share": 0.6},
    most_steps=2,
)

METHODS = {
    "aae": Method("group_aae.GroupAAE", layout=(12, 8), colored_layout=(16, 4), augment=None),
    "thesis": _THESIS,
    "plain": Method("thesis_aae.PlainAAE", settings=_SLOWER),
    "mlvae": Method("group_vae.GroupVAE", {"pooling": "product"}, layout=(8, 8)),
    "gvae": Method("group_vae.GroupVAE", {"pooling": "average"}, layout=(8, 8)),
    "mean-vae": Method("group_vae.GroupVAE", {"pooling": "samples"}, layout=(8, 8)),
    "dcodr": Method("dcodr.DCoDR", layout=(4, 32)),
    "context": _CONTEXT,
    "paper": replace(_CONTEXT, arguments={"invariant": False}, augment=False),
    "vae": replace(_CONTEXT, model="vae.VAE", batches="images", augment=False),
}


def presets(batches: str) -> dict[str, str]:
    """Return the methods that train on these batches, by preset. The first is also "default"."""
    first, *rest = (name for name, method in METHODS.items() if method.batches == batches)
    return {"default": first} | {name: name for name in rest}


def method_of(model_name: str, arguments: dict[str, Any] | None = None) -> str:
    """Return a method that has this model: one with the same plain arguments, if there is any."""
    names = [name for name, method in METHODS.items() if method.model_name == model_name]
    if not names:
        raise ValueError(
            f"no method has a model called {model_name}. If it is yours, add it first: "
            f'groupdis.METHODS["mine"] = groupdis.Method({model_name})'
        )

    def agreement(name: str) -> int:
        own = METHODS[name].arguments.items()
        return sum((arguments or {}).get(key) == value for key, value in own)

    return max(names, key=agreement)
