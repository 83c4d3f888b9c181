import pytest
import torch

from groupdis import ops
from tests.ops.cases import DTYPES, assert_near

SHAPES = [(0,), (1,), (31,), (3, 1025), (4, 3, 4, 4), *[(2,)] * 60]  # more than one launch holds


@pytest.mark.parametrize("backend", ops.BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.5)])
def test_agrees_with_stock_adamw(backend, dtype, betas, device):
    wide = torch.promote_types(dtype, torch.float32)
    exact = [torch.randn(shape).to(device, wide) for shape in SHAPES]
    exact[4] = exact[4].to(memory_format=torch.channels_last)
    stock = [weight.to(torch.float64, copy=True) for weight in exact]
    optimizer = torch.optim.AdamW(stock, 2**-6, betas, weight_decay=0.125)
    weights = [weight.to(dtype) for weight in exact]
    masters = exact if dtype is not wide else []
    means, squares = ([torch.zeros_like(weight) for weight in exact] for _ in range(2))
    for step in range(1, 5):
        grads = [torch.randn(shape).to(device, dtype) for shape in SHAPES]
        for weight, grad in zip(stock, grads, strict=True):
            weight.grad = grad.double()
        optimizer.step()
        rate, count = torch.tensor([2**-6, step], device=device)
        with ops.backend(backend):
            ops.adam_(weights, grads, masters, means, squares, rate, count, betas, 1e-8, 0.125)
    for weight, master, wanted in zip(weights, exact, stock, strict=True):
        assert_near(master, wanted, 1e-6 if wide is torch.float32 else 1e-8)
        assert torch.equal(weight, master.to(dtype))


def test_a_nan_gradient_reaches_the_weight(device):
    weight, mean, square = torch.zeros(3, 2, device=device)
    grad, one = torch.tensor([torch.nan, 1], device=device), torch.ones((), device=device)
    ops.adam_([weight], [grad], [], [mean], [square], one, one)
    assert weight.isnan().tolist() == [True, False]


@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_each_weight_may_have_its_own_count_and_any_address(backend, device):
    state = torch.rand(4, 2, 35, device=device)
    steps, rate = list(torch.tensor([1.0, 9.0], device=device)), state.new_tensor(0.1)
    together, apart = state.clone(), state.clone()
    with ops.backend(backend):
        weights, grads, means, squares = map(list, together)
        ops.adam_(weights, grads, [], means, squares, rate, steps)
        for i, step in enumerate(steps):
            weights, grads, means, squares = ([part[i]] for part in apart)
            ops.adam_(weights, grads, [], means, squares, rate, step)
    assert_near(together, apart, 1e-6)
