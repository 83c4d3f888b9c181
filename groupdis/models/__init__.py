"""The models: nn.Modules that know their losses."""

from groupdis.models.base import Model
from groupdis.models.group_aae import Codes, GroupAAE

MODELS: dict[str, type[Model]] = {model.__name__: model for model in (GroupAAE,)}

__all__ = ["MODELS", "Codes", "GroupAAE", "Model"]
