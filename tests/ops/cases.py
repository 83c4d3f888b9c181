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

    def rows(self, wanted):
        """Ops over all pairs are spared the longest batches, which cost their square."""
        return min(wanted, 270) if self.name.startswith("pairs") else wanted

    @property
    def cancelling(self):
        """The size of terms that cancel exactly when rows, or their gradients, are all alike."""
        return 1.0 if self.name.startswith(("pairs", "standardize")) else 0.0

    def inputs(self, rows, width, dtype=torch.float64, device="cpu"):
        return [
            torch.randn(rows, width).to(device, dtype).requires_grad_()
            for _ in range(self.operands)
        ]

    def __call__(self, groups, num_groups, *operands):
        result = self.call(groups, num_groups, *operands)
        return result if isinstance(result, tuple) else (result,)


def sample_fellows(groups, num_groups, mu, logvar, noise, prior_mu, prior_logvar):
    prior = {"prior_mu": prior_mu, "prior_logvar": prior_logvar}
    return ops.sample_fellows(mu, logvar, groups, mu.shape[1] // 3, num_groups, noise, **prior)[:4]


def pairs_cosine(groups, num_groups, queries, keys):
    # A further column, since the cosine of single numbers has no gradient to compare.
    queries, keys = (torch.nn.functional.pad(x, (0, 1), value=1) for x in (queries, keys))
    return ops.pair_loss(queries, keys, groups, "cosine", 3, balanced=False).loss


def game(groups, num_groups, first, second):
    one, other = torch.cat([first, second]).view(-1, 1), torch.cat([second, -first]).view(-1, 1)
    return ops.adversarial_losses([(one, other), (2 * other, one)])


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
    Case("leave_out", 1, lambda g, n, z: ops.group_mean(z, g, n, leave_out=True)),
    Case("sample_fellows", 5, sample_fellows),
    Case("compare_fellows", 1, lambda g, n, x: ops.compare_fellows(x, g, 0.7, n)[:3]),
    Case("standardize", 1, lambda g, n, x: ops.standardize(x, 0.1)),
    Case("pairs_dot", 2, lambda g, n, *x: ops.pair_loss(*x, g, "dot", 0.3, "uniform").loss),
    Case("pairs_distance", 2, lambda g, n, *x: ops.pair_loss(*x, g, "distance", 0.02).loss),
    Case("pairs_cosine", 2, pairs_cosine),
    Case("game", 2, game),
]


def assert_near(actual, expected, tolerance, least_typical=0.0):
    """Every element is within `tolerance` of its own size plus the typical size."""
    assert actual.shape == expected.shape
    expected = expected.detach().cpu().double()
    typical = max(expected.abs().mean().item() if expected.numel() else 0.0, least_typical)
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, rtol=tolerance, atol=tolerance * typical + 1e-14
    )


def assert_matches_float64(function, inputs, slack=1, least_typical=0.0):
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
        assert_near(actual, wanted, tolerance, least_typical)
