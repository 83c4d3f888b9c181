import pytest
import torch

from groupdis import ops
from tests.ops.cases import DTYPES, TOLERANCE, assert_near


@pytest.fixture(params=ops.BACKENDS)
def _backend(request):
    with ops.backend(request.param):
        yield


@pytest.mark.usefixtures("_backend")
def test_group_mean_by_hand(device):
    z = torch.tensor([[1.0, 10], [5, 7], [3, 20]], device=device)
    out = ops.group_mean(z, torch.tensor([2, 0, 2], device=device), 4)
    assert out.tolist() == [[2, 15], [5, 7], [2, 15]]


@pytest.mark.usefixtures("_backend")
@pytest.mark.parametrize(("rule", "mean", "variance"), [("product", 0.5, 0.75), ("average", 1, 2)])
def test_gaussians_by_hand(rule, mean, variance, device):
    mu = torch.tensor([[0.0], [7], [2]], device=device)
    logvar = torch.tensor([[1.0], [5], [3]], device=device).log()
    groups = torch.tensor([2, 0, 2], device=device)
    pooled_mu, pooled_logvar = ops.pool_gaussians(mu, logvar, groups, rule, 3)
    assert pooled_mu.flatten().tolist() == pytest.approx([7, 0, mean])
    assert pooled_logvar.exp().flatten().tolist() == pytest.approx([5, 1, variance])
    without_count = ops.pool_gaussians(mu, logvar, groups * 10 - 5, rule)
    assert without_count[0].flatten().tolist() == pytest.approx([7, mean])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", ["product", "average"])
@pytest.mark.parametrize("size", [30, 200])
def test_extreme_log_variances(dtype, rule, size, device):
    logvar = torch.tensor([[size, -size, size], [size, -size, -size]], dtype=dtype, device=device)
    mu, groups = torch.randn_like(logvar), torch.zeros(2, dtype=torch.long, device=device)
    with ops.backend("torch"):
        expected = ops.pool_gaussians(mu.double(), logvar.double(), groups, rule)
    pooled = ops.pool_gaussians(mu, logvar.requires_grad_(), groups, rule)
    for actual, wanted in zip(pooled, expected, strict=True):
        assert_near(actual, wanted, TOLERANCE[dtype])
    pooled[1].sum().backward()
    # Shifting every log-variance by one shifts the pooled one by one.
    assert logvar.grad.sum(0).tolist() == pytest.approx([1, 1, 1], abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_sum_stays_accurate(dtype, device):
    z = (100 + torch.randn(50_000, 2)).to(device, dtype)
    out = ops.group_mean(z, torch.zeros(len(z), dtype=torch.long, device=device), 1)
    assert_near(out, z.double().mean(0).expand_as(z), 1e-6 if dtype is torch.float32 else 2e-3)
