"""One trainer for every model, with its CUDA graph, ranks and run folder."""

from groupdis.training.runs import load
from groupdis.training.settings import Settings
from groupdis.training.trainer import Trainer

__all__ = ["Settings", "Trainer", "load"]
