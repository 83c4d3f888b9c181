"""Split images that come in groups into a group code and an instance code."""

from pkgutil import extend_path

# In a checkout this folder hides the installed package, which is where the compiled kernels are.
__path__ = extend_path(__path__, __name__)
__version__ = "0.1.0"

from groupdis import data, nn, ops, recipes
from groupdis.models import VAE, ContextVAE, GroupAAE
from groupdis.training import Settings, Trainer, load

__all__ = [
    "VAE",
    "ContextVAE",
    "GroupAAE",
    "Settings",
    "Trainer",
    "data",
    "load",
    "nn",
    "ops",
    "recipes",
]
