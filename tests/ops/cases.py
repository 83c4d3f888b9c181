"""Every differentiable op as a function of float matrices, so that one test can cover them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from groupdis import ops

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass
class Case:
    name: str
    operands: int
    call: Callable  # (groups, num_groups, *operands)

    def __str__(self):
        return self.name

    def inputs(self, rows, width, dtype=torch.float64, device="cpu"):
        return [
            torch.randn(rows, width).to(device, dtype).requires_grad_()
            for _ in range(self.operands)
        ]

    def __call__(self, groups, num_groups, *operands):
        result = self.call(groups, num_groups, *operands)
        return result if isinstance(result, tuple) else (result,)


CASES = [
    Case("group_mean", 1, lambda g, n, z: ops.group_mean(z, g, n)),
    Case("reparameterize", 3, lambda g, n, *x: ops.reparameterize(*x)),
    Case(
        "reparameterize_prior",
        5,
        lambda g, n, *x: ops.reparameterize(*x[:3], prior_mu=x[3], prior_logvar=x[4]),
    ),
    Case(
        "sample_pool",
        3,
        lambda g, n, mu, lv, noise: ops.sample_pool(mu, lv, g, (mu.shape[1] + 1) // 2, n, noise),
    ),
    Case("product", 2, lambda g, n, *x: ops.pool_gaussians(*x, g, "product", n)),
    Case("average", 2, lambda g, n, *x: ops.pool_gaussians(*x, g, "average", n)),
    Case("bernoulli", 2, lambda g, n, x, t: ops.reconstruction_loss(x, t)),
    Case("gaussian", 2, lambda g, n, x, t: ops.reconstruction_loss(x, t, "gaussian")),
    Case("discriminator", 2, lambda g, n, real, fake: ops.discriminator_loss(real, fake[1:])),
    Case("generator", 1, lambda g, n, fake: ops.generator_loss(fake)),
]


def assert_near(actual, expected, tolerance):
    """Every element is within `tolerance` of its own size plus the typical size."""
    assert actual.shape == expected.shape
    expected = expected.detach().cpu().double()
    typical = expected.abs().mean().item() if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, rtol=tolerance, atol=tolerance * typical + 1e-14
    )


def assert_matches_float64(function, inputs, slack=1):
    """Compare outputs and gradients with the twin's, computed in float64 on the same values."""
    tolerance = slack * TOLERANCE[inputs[0].dtype]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    with ops.backend("torch"):
        expected = function(*exact)
    # A scale like a GradScaler's keeps float16 gradients of means clear of underflow.
    weights = [torch.randn_like(out) if out.ndim else torch.full_like(out, 96) for out in outputs]
    grads = torch.autograd.grad(outputs, inputs, weights)
    expected_grads = torch.autograd.grad(expected, exact, [w.double() for w in weights])
    for actual, wanted in zip((*outputs, *grads), (*expected, *expected_grads), strict=True):
        assert_near(actual, wanted, tolerance)
