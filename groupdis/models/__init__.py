"""The models: nn.Modules that know their losses."""

from groupdis.models.base import Model, phase
from groupdis.models.context_vae import ContextVAE
from groupdis.models.group_aae import GroupAAE
from groupdis.models.group_vae import GroupVAE
from groupdis.models.grouped import Codes, GroupModel
from groupdis.models.objective import Rising
from groupdis.models.thesis_aae import PlainAAE, ThesisAAE
from groupdis.models.vae import VAE

__all__ = [
    "VAE",
    "Codes",
    "ContextVAE",
    "GroupAAE",
    "GroupModel",
    "GroupVAE",
    "Model",
    "PlainAAE",
    "Rising",
    "ThesisAAE",
    "phase",
]
