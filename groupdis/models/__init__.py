"""The models: nn.Modules that know their losses."""

from groupdis.models.base import Model
from groupdis.models.context_vae import ContextVAE
from groupdis.models.group_aae import GroupAAE
from groupdis.models.group_vae import GroupVAE
from groupdis.models.grouped import Codes, GroupModel
from groupdis.models.vae import VAE

MODELS: dict[str, type[Model]] = {
    model.__name__: model for model in (GroupAAE, GroupVAE, ContextVAE, VAE)
}

__all__ = ["MODELS", "VAE", "Codes", "ContextVAE", "GroupAAE", "GroupModel", "GroupVAE", "Model"]
