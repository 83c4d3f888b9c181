"""The CPU's own products at sizes where they block their sums and share them over threads."""

from functools import partial

import pytest
import torch

from groupdis import ops
from tests.ops.test_stacks import SMOOTH, doubling, halving, mlp, stack_inputs

STACKS = {
    "wide MLP": (partial(mlp, SMOOTH), (100, 2352), (2352, 333, 400), ()),
    "long MLP": (partial(mlp, SMOOTH), (1001, 31), (31, 128, 20), ()),
    "one row": (partial(mlp, SMOOTH), (1, 1500), (1500, 900, 70), ()),
    "mostly zeros": (partial(mlp, SMOOTH), (401, 777), (777, 333, 300), ()),
    "encoder": (partial(halving, SMOOTH * 2), (37, 3, 28, 28), (3, 16, 32, 64), (4, 4)),
    "wide encoder": (partial(halving, SMOOTH), (7, 70, 9, 8), (70, 160, 100), (4, 4)),
    "one image": (partial(halving, SMOOTH), (1, 3, 90, 70), (3, 20, 70), (4, 4)),
    "decoder": (partial(doubling, SMOOTH, [(1, 0)] * 2), (19, 64, 7, 9), (64, 16, 3), (4, 4)),
    "one picture": (partial(doubling, SMOOTH, [(0, 1)] * 2), (1, 50, 20, 9), (50, 21, 1), (4, 4)),
}
every_stack = pytest.mark.parametrize("name", STACKS)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def thinned(values, share):
    return values * (torch.rand(values.shape, dtype=torch.float32) < share)


def results(name, dtype, computed_in=None):
    function, shape, widths, taps = STACKS[name]
    torch.manual_seed(0)
    inputs = stack_inputs(shape, widths, taps, dtype, transposed=function.func is doubling)
    share = 0.2 if name == "mostly zeros" else 1
    inputs = [x.to(computed_in or dtype) for x in (thinned(inputs[0], share), *inputs[1:])]
    (out,) = function(*inputs)
    upstream = thinned(torch.randn(out.shape), share).to(dtype).to(out.dtype)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


@every_stack
@every_dtype
def test_results_are_about_as_near_float64_as_pytorchs(name, dtype):
    ours = results(name, dtype)
    with ops.backend("torch"):
        theirs, exact = results(name, dtype), results(name, dtype, torch.float64)
    for own, other, wanted in zip(ours, theirs, exact, strict=True):
        rounding = torch.finfo(dtype).eps * wanted.norm()
        assert (own - wanted).norm() <= 1.5 * (other - wanted).norm() + rounding


@every_stack
@every_dtype
def test_the_bits_do_not_depend_on_the_number_of_threads(name, dtype):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(results(name, dtype))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*found, strict=True))


def linear_and_gradients(x, weight, upstream):
    inputs = [t.clone().requires_grad_() for t in (x, weight, weight.new_ones(len(weight)))]
    out = ops.linear(*inputs)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("share", [0, 0.05, 0.25])
@pytest.mark.parametrize("sizes", [(3, 1, 256), (65, 640, 257), (130, 257, 575), (800, 319, 512)])
@pytest.mark.parametrize("odd", [1, torch.inf, torch.nan])
def test_skipping_zeros_changes_no_value(sizes, share, dtype, odd):
    """Small whole numbers add up exactly, in any order."""
    rows, inputs, outputs = sizes
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    x, weight, upstream = (torch.randint(-3, 4, shape).to(dtype) for shape in shapes)
    weight[-1, -1] = odd
    given = thinned(x, share), weight, thinned(upstream, share)
    ours = linear_and_gradients(*given)
    with ops.backend("torch"):
        theirs = linear_and_gradients(*given)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
