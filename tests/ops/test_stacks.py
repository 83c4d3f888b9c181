"""Stacks of layers against float64, over shapes that reach every kind of tile and edge."""

from functools import partial
from itertools import pairwise, repeat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from groupdis import ops
from tests.ops.cases import DTYPES, TOLERANCE, assert_matches_float64, assert_near

SMOOTH = ["silu", "none"]  # rounding cannot move an input across a kink of these


def stack_inputs(shape, widths, taps, dtype, device="cpu", transposed=False):
    """An input, and a weight and a bias for each layer, which keep the values near 1."""
    tensors = [torch.randn(shape)]
    for a, b in pairwise(widths):
        weight = torch.randn(*((a, b) if transposed else (b, a)), *taps)
        tensors += weight / (weight.numel() / b) ** 0.5, torch.randn(b)
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def as_layers(parameters, *columns):
    return list(zip(parameters[::2], parameters[1::2], *columns, strict=False))


def mlp(activations, x, *parameters, dropout=0.0):
    return (ops.mlp(x, as_layers(parameters, activations, repeat(dropout))),)


def halving(activations, x, *parameters, flatten=False):
    return (ops.halving_convs(x, as_layers(parameters, activations), flatten),)


def doubling(activations, extras, x, *parameters, unflatten=None):
    return (ops.doubling_convs(x, as_layers(parameters, activations, extras), unflatten),)


@pytest.fixture(params=["own", "library"])
def _either_route(request, monkeypatch):
    """The route that a GPU takes to its libraries is run on the CPU too."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "library":
        monkeypatch.setattr(ops.layers, "_all_our_own", lambda x: False)
        monkeypatch.setattr(ops.layers, "_SMALL_ROWS", -1)
        monkeypatch.setattr(ops.layers, "_NARROW_PAIRS", -1)


@pytest.mark.usefixtures("_either_route")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mlps(dtype, device):
    for rows, widths in [
        (1, (35, 70, 1)),
        (2, (1, 3, 17)),
        (9, (40, 16, 72, 8)),  # rows that CUDA moves in packs
        (25, (259, 33, 49, 6, 5)),
        (260, (8, 3)),  # rows that CUDA sums in slices
        (0, (2, 3)),
    ]:
        inputs = stack_inputs((rows, widths[0]), widths, (), dtype, device)
        assert_matches_float64(partial(mlp, SMOOTH * 3), inputs, slack=4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 9, 300])
def test_an_mlp_gives_the_same_without_gradients(rows, dtype, device):
    inputs = stack_inputs((rows, 7), (7, 40, 3, 9, 17, 56, 2), (), dtype, device)
    (taped,) = mlp(["silu", "relu"] * 3, *inputs)
    with torch.no_grad():
        (untaped,) = mlp(["silu", "relu"] * 3, *inputs)
    # On CUDA, the order of a sum may follow the alignment of its buffer.
    slack = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(untaped, taped, rtol=slack, atol=slack)


def test_without_gradients_an_mlp_holds_two_layers_at_a_time():
    inputs = stack_inputs((1000, 1), (1, *[50] * 8, 1), (), torch.float32)
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        mlp(["silu"] * 9, *inputs)
    sizes = [e.nbytes() for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert sum(size for size in sizes if size > 0) == 4 * 1000 * (2 * 50 + 1)


def test_an_mlp_of_more_layers_than_one_launch_holds(device):
    inputs = stack_inputs((25, 5), (5, 2) * 7, (), torch.float64, device)
    assert_matches_float64(partial(mlp, SMOOTH * 7), inputs)


@pytest.mark.usefixtures("_either_route")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_convolutions(dtype, device):
    for count, channels in [(1, (3, 16, 5)), (5, (1, 9, 35)), (0, (2, 3, 4)), (19, (3, 8, 24))]:
        inputs = stack_inputs((count, channels[0], 11, 6), channels, (4, 4), dtype, device)
        assert_matches_float64(partial(halving, ["silu"] * 2, flatten=count == 5), inputs, slack=4)
        shape, extras = (channels[-1], 2, 1), [(1, 1), (1, 0)]
        inputs = stack_inputs((count, 2 * shape[0]), channels[::-1], (4, 4), dtype, device, True)
        assert_matches_float64(partial(doubling, SMOOTH, extras, unflatten=shape), inputs, slack=4)


@given(
    channels=st.lists(st.integers(1, 8) | st.integers(1, 90), min_size=2, max_size=4),
    sides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    extras=st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=3, max_size=3),
    count=st.integers(1, 11),
    activations=st.lists(st.sampled_from(ops.ACTIVATIONS), min_size=3, max_size=3),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_convolutions(channels, sides, extras, count, activations, layout):
    torch.manual_seed(0)
    inputs = stack_inputs(
        (count, channels[0], *sides), channels, (4, 4), torch.float64, "cpu", True
    )
    inputs = [t.to(memory_format=layout) if t.ndim == 4 else t for t in inputs]
    assert_matches_float64(partial(doubling, activations, extras), inputs)
    shape = doubling(activations, extras, *inputs)[0].shape
    inputs = stack_inputs(shape, channels[::-1], (4, 4), torch.float64)
    assert_matches_float64(partial(halving, activations), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@given(
    channels=st.tuples(st.integers(1, 8) | st.integers(1, 90), st.integers(1, 90)),
    sides=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    count=st.integers(1, 11),
)
def test_sums_of_small_integers_are_exact(dtype, channels, sides, count):
    torch.manual_seed(0)
    (big, small), odd = channels, (sides[0] % 2, sides[1] % 2)
    shapes = [
        (small, big, 4, 4),
        (count, big, *sides),
        (count, small, sides[0] // 2, sides[1] // 2),
    ]
    weight, above, below = (torch.randint(-1, 2, shape).double() for shape in shapes)
    for op, *given_values, upstream in [
        (ops.halving_conv, above, weight, weight[:, 0, 0, 0], below),
        (partial(ops.doubling_conv, extra=odd), below, weight, weight[0, :, 0, 0], above),
    ]:
        results = []
        for backend, kind in [("native", dtype), ("torch", torch.float64)]:
            inputs = [value.to(kind, copy=True).requires_grad_() for value in given_values]
            with ops.backend(backend):
                out = op(*inputs)
            results.append([out, *torch.autograd.grad(out, inputs, upstream.to(kind))])
        assert all(torch.equal(a, b.to(dtype)) for a, b in zip(*results, strict=True))


@pytest.mark.usefixtures("_either_route")
@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
@pytest.mark.parametrize("rows", [5, 200])
def test_dropout_in_a_stack_is_that_of_its_layers(activation, rows, device):
    inputs = stack_inputs((rows, 7), (7, 35, 4), (), torch.float64, device)

    def one_by_one(x, *parameters):
        for weight, bias in as_layers(parameters):
            x = ops.bias_activation(x @ weight.T, bias, activation, 0.3)
        return (x,)

    results = []
    for function in (partial(mlp, [activation] * 2, dropout=0.3), one_by_one):
        torch.manual_seed(3)
        (out,) = function(*inputs)
        results.append([out, *torch.autograd.grad(out, inputs, torch.randn_like(out))])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-11)


@pytest.mark.usefixtures("_either_route")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_goes_in_and_out_beside_16_bit_weights(dtype, device):
    x, *parameters = stack_inputs((9, 5), (5, 8, 3), (), dtype, device)
    layers, wide = as_layers(parameters, SMOOTH, [0, 0]), x.detach().float().requires_grad_()
    assert ops.mlp(wide, layers).dtype is dtype
    actual, expected = ops.mlp(wide, layers, wide=True), ops.mlp(x, layers)
    assert actual.dtype is torch.float32
    assert_near(actual, expected, TOLERANCE[dtype])
    (actual.sum() + expected.sum()).backward()
    assert_near(wide.grad, x.grad, TOLERANCE[dtype])


@pytest.mark.usefixtures("_either_route")
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_each_side_of_a_contest_trains_its_own_part(dropout, device):
    x, *parameters = inputs = stack_inputs((9, 5), (5, 8, 3), (), torch.float64, device)
    first, second = torch.randn(2, 9, 3, dtype=torch.float64, device=device)
    torch.manual_seed(1)
    dropped, whole = (mlp(SMOOTH, *inputs, dropout=rate)[0] for rate in (dropout, 0))
    expected = (
        *torch.autograd.grad(whole, x, second),
        *torch.autograd.grad(dropped, parameters, first),
    )
    torch.manual_seed(1)
    outputs = ops.contested_mlp(x, as_layers(parameters, SMOOTH, [dropout] * 2))
    assert torch.autograd.grad(outputs[0], x, first, True, allow_unused=True) == (None,)
    actual = torch.autograd.grad(outputs, inputs, (first, second))
    for found, wanted in zip((*outputs, *actual), (dropped, whole, *expected), strict=True):
        assert_near(found, wanted, 1e-11)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_stays_in_its_row(dtype, device):
    for function, shape, taps in [(mlp, (4, 3), ()), (halving, (4, 3, 5, 5), (4, 4))]:
        x, *parameters = stack_inputs(shape, (3, 5, 2), taps, dtype, device)
        x.data[2] = torch.nan
        (out,) = function(["relu", "silu"], x, *parameters)
        (grad,) = torch.autograd.grad(out, x, out)
        for result in (out, grad):
            assert result.flatten(1).isnan().any(1).tolist() == [False, False, True, False]
