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
    "encoder": (partial(halving, SMOOTH * 2), (37, 3, 28, 28), (3, 16, 32, 64), (4, 4)),
    "wide encoder": (partial(halving, SMOOTH), (7, 70, 9, 8), (70, 160, 100), (4, 4)),
    "one image": (partial(halving, SMOOTH), (1, 3, 90, 70), (3, 20, 70), (4, 4)),
    "decoder": (partial(doubling, SMOOTH, [(1, 0)] * 2), (19, 64, 7, 9), (64, 16, 3), (4, 4)),
    "one picture": (partial(doubling, SMOOTH, [(0, 1)] * 2), (1, 50, 20, 9), (50, 21, 1), (4, 4)),
}
every_stack = pytest.mark.parametrize("name", STACKS)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def results(name, dtype, computed_in=None):
    function, shape, widths, taps = STACKS[name]
    torch.manual_seed(0)
    inputs = stack_inputs(shape, widths, taps, dtype, transposed=function.func is doubling)
    inputs = [x.to(computed_in or dtype) for x in inputs]
    (out,) = function(*inputs)
    upstream = torch.randn(out.shape).to(dtype).to(out.dtype)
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
