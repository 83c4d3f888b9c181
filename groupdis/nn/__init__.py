"""Modules: the fused ops, the networks built from them, and priors."""

from groupdis.nn.layers import Dense, DoublingConv, HalvingConv
from groupdis.nn.networks import MLP, Decoder, Encoder, Network
from groupdis.nn.pretrained import Pretrained
from groupdis.nn.priors import GaussianMixturePrior, GaussianPrior, SampledPrior
from groupdis.nn.wrappers import (
    DiscriminatorLoss,
    GeneratorLoss,
    GroupMean,
    PoolGaussians,
    ReconstructionLoss,
    Reparameterize,
    SamplePool,
)

__all__ = [
    "MLP",
    "Decoder",
    "Dense",
    "DiscriminatorLoss",
    "DoublingConv",
    "Encoder",
    "GaussianMixturePrior",
    "GaussianPrior",
    "GeneratorLoss",
    "GroupMean",
    "HalvingConv",
    "Network",
    "PoolGaussians",
    "Pretrained",
    "ReconstructionLoss",
    "Reparameterize",
    "SamplePool",
    "SampledPrior",
]
