"""The terms of the objectives, each a module that works alone, in any training loop.

An image's *fellows* are the other images of its group in the batch.
"""

from groupdis.losses.adversary import AdversarialPrior
from groupdis.losses.clustering import ClusterAgreement
from groupdis.losses.contrast import GroupContrast, ViewContrast
from groupdis.losses.critic import PairCritic
from groupdis.losses.fellows import Discrepancy, Spread
from groupdis.losses.kl import FellowsKL, GaussianKL, MixtureKL, PooledKL
from groupdis.losses.ranks import whole_batch, whole_groups
from groupdis.nn.wrappers import ReconstructionLoss

__all__ = [
    "AdversarialPrior",
    "ClusterAgreement",
    "Discrepancy",
    "FellowsKL",
    "GaussianKL",
    "GroupContrast",
    "MixtureKL",
    "PairCritic",
    "PooledKL",
    "ReconstructionLoss",
    "Spread",
    "ViewContrast",
    "whole_batch",
    "whole_groups",
]
