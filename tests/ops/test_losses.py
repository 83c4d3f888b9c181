import math

import pytest
import torch

from groupdis import ops
from tests.ops.cases import DTYPES, assert_matches_float64, assert_near


@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_by_hand(backend, device):
    zeros = torch.zeros(4, 3, 2, device=device)
    third = torch.full((2,), math.log(3), device=device)
    with ops.backend(backend):
        assert ops.reconstruction_loss(zeros, zeros).item() == pytest.approx(6 * math.log(2))
        assert ops.reconstruction_loss(zeros, zeros + 2, "gaussian").item() == 12
        assert ops.generator_loss(third).item() == pytest.approx(math.log(4 / 3))
        assert ops.discriminator_loss(zeros, third).item() == pytest.approx(math.log(8))
        assert ops.generator_loss(zeros[:0]).item() == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("logit", [-100, -30, -1e-3, 0, 17, 80, 100])
def test_extreme_logits_keep_their_relative_accuracy(dtype, logit, device):
    x = torch.tensor([[logit]], dtype=dtype, device=device, requires_grad=True)
    wrong, right = (math.log1p(math.exp(sign * x.item())) for sign in (1, -1))
    near = {"rel": 1e-12 if dtype is torch.float64 else 2e-6, "abs": 1e-44}
    assert ops.generator_loss(x).item() == pytest.approx(right, **near)
    assert ops.discriminator_loss(-x, x).item() == pytest.approx(2 * wrong, **near)
    loss = ops.reconstruction_loss(x, torch.ones_like(x))
    assert loss.item() == pytest.approx(right, **near)
    assert loss.dtype is torch.promote_types(dtype, torch.float32)
    loss.backward()
    expected = torch.tensor([[-1 / (1 + math.exp(x.item()))]], dtype=torch.float64).to(x)
    torch.testing.assert_close(x.grad, expected, rtol=1e-2 if x.itemsize == 2 else 2e-6, atol=1e-44)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channels_last_logits_with_a_float32_target(dtype, device):
    logits = torch.randn(3, 3, 5, 7).to(device, dtype, memory_format=torch.channels_last)
    target = torch.rand(3, 3, 5, 7, device=device)
    assert_matches_float64(
        lambda x: (ops.reconstruction_loss(x, target),), [logits.requires_grad_()]
    )


def test_a_second_backward_pass_is_unaffected_by_the_first(device):
    x = torch.randn(4, 5, device=device, requires_grad=True)
    loss = ops.reconstruction_loss(x, torch.zeros_like(x))
    for factor in (1, 3, 1):
        (grad,) = torch.autograd.grad(loss * factor, x, retain_graph=True)
        assert_near(grad, factor * x.sigmoid() / 4, 1e-5)
        grad.zero_()


def test_loss_scaling_rescues_float16_gradients(device):
    x = torch.full((4096,), 12.0, dtype=torch.float16, device=device, requires_grad=True)
    (ops.generator_loss(x) * 2**20).backward()
    assert_near(x.grad, torch.full((4096,), -256 / (1 + math.exp(12))), 2e-3)


def test_a_sum_of_three_levels(device):
    x = torch.ones(1, 2048 * 2048 + 5, dtype=torch.bfloat16, device=device)
    assert ops.reconstruction_loss(x, -x, "gaussian").item() == 2 * x.numel()
