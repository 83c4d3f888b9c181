"""Fused ops with autograd. docs/ops.md has the rules that they all follow."""

from groupdis.ops import _shapes  # noqa: F401  (registers them)
from groupdis.ops._backend import BACKENDS, backend, has_kernels
from groupdis.ops._products import fast_at_bfloat16
from groupdis.ops.adam import adam_
from groupdis.ops.images import gather_images
from groupdis.ops.layers import (
    ACTIVATIONS,
    bias_activation,
    doubling_conv,
    halving_conv,
    linear,
    mlp,
)
from groupdis.ops.losses import LIKELIHOODS, discriminator_loss, generator_loss, reconstruction_loss
from groupdis.ops.pooling import group_mean, pool_gaussians
from groupdis.ops.sampling import reparameterize, sample_pool

__all__ = [
    "ACTIVATIONS",
    "BACKENDS",
    "LIKELIHOODS",
    "adam_",
    "backend",
    "bias_activation",
    "discriminator_loss",
    "doubling_conv",
    "fast_at_bfloat16",
    "gather_images",
    "generator_loss",
    "group_mean",
    "halving_conv",
    "has_kernels",
    "linear",
    "mlp",
    "pool_gaussians",
    "reconstruction_loss",
    "reparameterize",
    "sample_pool",
]
