"""More than 2^31 elements. Inputs are expanded from one row, so each output takes 4.3 GB."""

import os

import pytest
import torch

from groupdis import ops

pytestmark = pytest.mark.skipif(
    not os.environ.get("GROUPDIS_TEST_HUGE"), reason="takes 14 GB; set GROUPDIS_TEST_HUGE=1"
)
ROWS, WIDTH = 2**21 + 3, 1024


def filled(value, device):
    return torch.full((1, WIDTH), value, dtype=torch.bfloat16, device=device).expand(ROWS, WIDTH)


def test_pooling(device):
    z = filled(1, device).contiguous()
    z[-1] = 3
    groups = (torch.arange(ROWS, device=device) >= ROWS - 2).long()
    assert ops.group_mean(z, groups, 2)[[0, -3, -2, -1], -1].tolist() == [1, 1, 2, 2]
    assert ops.pool_gaussians(z, filled(0, device), groups, "average", 2)[0][:, -1].tolist() == [
        1,
        2,
    ]


def test_sampling(device):
    mu, zero = filled(2, device).requires_grad_(), filled(0, device)
    z, kl = ops.sample_pool(
        mu, zero, torch.arange(ROWS, device=device) // 4, 8, noise=filled(1, device)
    )
    assert z[-1].unique().tolist() == [3]
    del z
    assert kl[-1] == 2 * WIDTH
    assert torch.autograd.grad(kl.sum(), mu)[0][-1].unique().tolist() == [2]


def test_losses(device):
    logits = filled(0, device).contiguous()
    logits[-1, -1] = -(2.0**31)
    assert ops.generator_loss(logits).item() == pytest.approx(1.6931, abs=1e-3)
    loss = ops.reconstruction_loss(logits.requires_grad_(), logits.detach().neg(), "gaussian")
    assert loss.item() == pytest.approx(2.0**63 / ROWS, rel=1e-5)
    assert torch.autograd.grad(loss, logits)[0][-1, -1].item() == pytest.approx(-2048, rel=1e-2)


def test_bias_activation(device):
    x = filled(-1, device)
    assert ops.bias_activation(x, x[0] * -3)[-1].unique().tolist() == [2]
