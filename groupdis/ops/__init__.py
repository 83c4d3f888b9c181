"""Fused ops with autograd. docs/ops.md has the rules that they all follow."""

from groupdis.ops._backend import BACKENDS, backend, fast_at_bfloat16, has_kernels
from groupdis.ops.adam import adam_
from groupdis.ops.images import gather_images
from groupdis.ops.layers import (
    ACTIVATIONS,
    bias_activation,
    contested_mlp,
    doubling_conv,
    doubling_convs,
    halving_conv,
    halving_convs,
    laid_out,
    linear,
    mlp,
)
from groupdis.ops.losses import (
    LIKELIHOODS,
    adversarial_losses,
    discriminator_loss,
    generator_loss,
    reconstruction_loss,
)
from groupdis.ops.pairs import compare_fellows, group_discrepancy, pair_loss
from groupdis.ops.pictures import blend_warped, likeness_loss
from groupdis.ops.pooling import group_mean, pool_gaussians
from groupdis.ops.sampling import reparameterize, sample_fellows, sample_pool
from groupdis.ops.statistics import standardize, track_signal_

__all__ = [
    "ACTIVATIONS",
    "BACKENDS",
    "LIKELIHOODS",
    "adam_",
    "adversarial_losses",
    "backend",
    "bias_activation",
    "blend_warped",
    "compare_fellows",
    "contested_mlp",
    "discriminator_loss",
    "doubling_conv",
    "doubling_convs",
    "fast_at_bfloat16",
    "gather_images",
    "generator_loss",
    "group_discrepancy",
    "group_mean",
    "halving_conv",
    "halving_convs",
    "has_kernels",
    "laid_out",
    "likeness_loss",
    "linear",
    "mlp",
    "pair_loss",
    "pool_gaussians",
    "reconstruction_loss",
    "reparameterize",
    "sample_fellows",
    "sample_pool",
    "standardize",
    "track_signal_",
]
