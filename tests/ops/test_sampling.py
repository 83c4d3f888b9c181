import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from groupdis import ops
from tests.ops.cases import DTYPES, TOLERANCE, assert_near


def drawn_noise(rows, width, dtype=torch.float32, device="cpu"):
    zeros = torch.zeros(rows, width, dtype=dtype, device=device)
    return ops.reparameterize(zeros, zeros)[0]


def philox(counter, key):
    """Philox-4x32-10 in plain integers."""
    (a, b, c, d), (key0, key1), mask = counter, key, 2**32 - 1
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key0, second & mask, first >> 32 ^ d ^ key1, first & mask
        key0, key1 = key0 + 0x9E3779B9 & mask, key1 + 0xBB67AE85 & mask
    return a, b, c, d


def test_noise_is_box_muller_of_philox(device):
    """Pins the stream, so that every instruction set and CUDA are shown to draw the same."""
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    key, rows, width, quarter = 0x1234_5678_9ABC_DEF0, 3, 75, 24
    words = np.array(
        [
            [philox((i, 0, row, 0), (key % 2**32, key >> 32)) for i in range(quarter)]
            for row in range(rows)
        ]
    )
    uniform = ((words >> 1) + 0.5) / 2**31
    radius = np.sqrt(-2 * np.log(uniform[..., ::2])) * (1 - 2 * (words[..., 1::2] & 1))
    points = radius * np.exp(1j * np.pi * (uniform[..., 1::2] - 0.5))
    expected = points.view(np.float64).transpose(0, 2, 1).reshape(rows, -1)[:, :width]
    for dtype in (torch.float32, torch.float64):
        zeros = torch.zeros(rows, width, dtype=dtype, device=device)
        source = torch.tensor([key], device=device)
        z = torch.ops.groupdis.sample(zeros, zeros, source, None, None, None, 0, -1, False)[0]
        assert_near(z, torch.from_numpy(expected), 1e-5)


def test_noise_is_standard_normal_and_independent(device):
    noise = drawn_noise(4000, 30, device=device).cpu().double()
    ordered = noise.flatten().sort().values
    gap = Normal(0, 1).cdf(ordered) - torch.linspace(0, 1, len(ordered))
    assert gap.abs().max() < 1.95 / len(ordered) ** 0.5  # Kolmogorov-Smirnov at 0.001
    for values in (noise, noise.square()):
        neighbours = torch.cat([values[1:], values[:-1]], 1)
        assert (neighbours.T.corrcoef() - torch.eye(60)).abs().max() < 0.08


def test_noise_follows_the_seed(device):
    torch.manual_seed(3)
    first, second = drawn_noise(5, 7, device=device), drawn_noise(5, 7, device=device)
    torch.manual_seed(3)
    assert torch.equal(first, drawn_noise(5, 7, device=device))
    assert not (first == second).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 31, 33, 1025])
def test_drawn_noise_acts_like_passed_noise(dtype, width, device):
    inputs = [torch.randn(6, width).to(device, dtype).requires_grad_() for _ in range(2)]
    groups = torch.tensor([0, 1, 0, 1, 2, 0], device=device)
    torch.manual_seed(1)
    noise = drawn_noise(6, width, dtype, device)
    results = []
    for given in (None, noise):
        torch.manual_seed(1)
        z, kl = ops.sample_pool(*inputs, groups, width // 2, 3, given)
        results.append([z, kl, *torch.autograd.grad(z.float().square().sum() + kl.sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_kl_agrees_with_torch_distributions(backend, device):
    mu, logvar, prior_mu, prior_logvar = torch.randn(4, 6, 5, dtype=torch.float64, device=device)
    posterior = Normal(mu, (logvar / 2).exp())
    with ops.backend(backend):
        plain = ops.reparameterize(mu, logvar)[1]
        moved = ops.reparameterize(mu, logvar, prior_mu=prior_mu, prior_logvar=prior_logvar)[1]
    assert_near(plain, kl_divergence(posterior, Normal(0 * mu, 1)).sum(1), 1e-12)
    prior = Normal(prior_mu, (prior_logvar / 2).exp())
    assert_near(moved, kl_divergence(posterior, prior).sum(1), 1e-12)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_extreme_log_variances(dtype, device):
    logvar = torch.tensor([[30.0], [-30], [30], [-30]], dtype=dtype, device=device)
    prior = {"prior_mu": torch.ones_like(logvar), "prior_logvar": logvar[[0, 0, 1, 1]]}
    mu, noise = torch.zeros_like(logvar), torch.full_like(logvar, 2**-7)
    for extra in ({}, prior):
        z, kl = ops.reparameterize(mu, logvar, noise, **extra)
        with ops.backend("torch"):
            wide = {name: value.double() for name, value in extra.items()}
            exact = ops.reparameterize(mu.double(), logvar.double(), noise.double(), **wide)
        torch.testing.assert_close(z, exact[0].to(dtype), rtol=TOLERANCE[dtype], atol=0)
        torch.testing.assert_close(kl.double(), exact[1], rtol=1e-5, atol=1e-6)
