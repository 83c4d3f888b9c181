from functools import partial

import pytest
import torch

from groupdis import ops, reference
from tests.ops.cases import DTYPES, TOLERANCE, assert_matches_float64, assert_near


def leaves(*shapes, dtype, device):
    """Small integers, whose sums are exact, so that rounding cannot move one across zero."""
    return [torch.randint(-2, 3, s).to(device, dtype).requires_grad_() for s in shapes]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_bias_activation(dtype, activation, device):
    for shape in [
        (0, 4),
        (3, 0),
        (1, 1),
        (33, 31),
        (33, 24),
        (3, 1025),
        (2100, 3),
        (2101, 2),
        (2100, 17),
        (2, 5, 3, 4),
        (2, 1, 3, 3),
    ]:
        inputs = leaves(shape, shape[1:2], dtype=dtype, device=device)
        assert_matches_float64(lambda x, b: (ops.bias_activation(x, b, activation),), inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ops.linear, [(17, 9), (33, 9), (33,)]),
        (ops.linear, [(0, 9), (1, 9), (1,)]),
        (ops.halving_conv, [(2, 3, 6, 10), (9, 3, 4, 4), (9,)]),
        (ops.halving_conv, [(2, 1, 7, 2), (4, 1, 4, 4), (4,)]),
        (ops.doubling_conv, [(2, 5, 3, 4), (5, 9, 4, 4), (9,)]),
        (ops.doubling_conv, [(3, 5, 3, 17), (5, 3, 4, 4), (3,)]),
        (partial(ops.doubling_conv, extra=(1, 0)), [(2, 5, 3, 4), (5, 9, 4, 4), (9,)]),
        (partial(ops.doubling_conv, extra=(1, 1)), [(2, 5, 3, 4), (5, 2, 4, 4), (2,)]),
        (ops.doubling_conv, [(2, 8, 1, 1), (8, 1, 4, 4), (1,)]),
        (ops.doubling_conv, [(0, 8, 2, 2), (8, 1, 4, 4), (1,)]),
    ],
)
def test_layers(op, shapes, activation, dtype, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    inputs = leaves(*shapes, dtype=dtype, device=device)
    assert_matches_float64(lambda *x: (op(*x, activation),), inputs, slack=2)


def test_an_output_without_activation_may_be_changed_in_place(device):
    inputs = leaves((4, 3), (5, 3), (5,), dtype=torch.float32, device=device)
    assert_matches_float64(lambda *x: (ops.linear(*x).relu_(),), inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
@pytest.mark.parametrize("width", [1, 33, 1025])
def test_dropout_uses_one_mask_both_ways(dtype, activation, width, device):
    x, bias = leaves((19, width), (width,), dtype=dtype, device=device)
    torch.manual_seed(5)
    mask = ops.bias_activation(torch.ones_like(x), torch.zeros_like(bias), "relu", 0.5).double()
    torch.manual_seed(5)
    out = ops.bias_activation(x, bias, activation, 0.5)
    expected = reference.bias_activation(x.double(), bias.double(), activation) * mask
    assert_near(out, expected, TOLERANCE[dtype])
    weights = torch.randn_like(out)
    grads = torch.autograd.grad(out, (x, bias), weights)
    for actual, wanted in zip(
        grads, torch.autograd.grad(expected, (x, bias), weights.double()), strict=True
    ):
        assert_near(actual, wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_dropout_rate_and_scale(dropout, device):
    ones = torch.ones(500, 100, device=device)
    first, second = (ops.bias_activation(ones, ones[0] * 0, "relu", dropout) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - dropout)])
    assert (first == 0).float().mean().item() == pytest.approx(dropout, abs=0.01)
    both = ((first == 0) & (second == 0)).float().mean().item()
    assert both == pytest.approx(dropout**2, abs=0.01)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_nan_goes_through_relu(dropout, device):
    x = torch.full((4, 9), torch.nan, device=device)
    assert ops.bias_activation(x, torch.zeros(9, device=device), "relu", dropout).isnan().all()
