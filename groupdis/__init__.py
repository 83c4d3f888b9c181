"""Split images that come in groups into a group code and an instance code."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# In a checkout this folder hides the installed package, which is where the compiled kernels are.
__path__ = extend_path(__path__, __name__)
__version__ = "0.1.0"

if TYPE_CHECKING:
    from groupdis import data, evaluation, losses, nn, ops, recipes
    from groupdis.data import load_images
    from groupdis.encoding import encode
    from groupdis.evaluation import evaluate
    from groupdis.methods import METHODS, Method
    from groupdis.models import VAE, ContextVAE, GroupAAE, GroupVAE, PlainAAE, ThesisAAE
    from groupdis.training import Settings, Trainer, load
    from groupdis.workflow import train

__all__ = [
    "METHODS",
    "VAE",
    "ContextVAE",
    "GroupAAE",
    "GroupVAE",
    "Method",
    "PlainAAE",
    "Settings",
    "ThesisAAE",
    "Trainer",
    "data",
    "encode",
    "evaluate",
    "evaluation",
    "load",
    "load_images",
    "losses",
    "nn",
    "ops",
    "recipes",
    "train",
]

_HOMES = {
    "data": "load_images",
    "evaluation": "evaluate",
    "methods": "METHODS Method",
    "models": "VAE ContextVAE GroupAAE GroupVAE PlainAAE ThesisAAE",
    "training": "Settings Trainer load",
    "encoding": "encode",
    "workflow": "train",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line answers --help without loading torch."""
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"groupdis.{home}"), name)
    if name in (*__all__, *_HOMES, "maps", "reference"):
        return import_module(f"groupdis.{name}")
    raise AttributeError(f"module 'groupdis' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
