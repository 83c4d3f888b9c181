"""Inputs and comparisons for the ops' sample cases, so that one test can cover them all."""

import torch

from groupdis import ops
from groupdis.ops._cases import CASES

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}

MATRIX_CASES = [case for case in CASES if isinstance(case.operands, int)]


def affordable_rows(case, wanted):
    """Ops over all pairs are spared the longest batches, which cost their square."""
    return min(wanted, 270) if case.quadratic else wanted


def random_operands(case, rows, width, dtype=torch.float64, device="cpu"):
    shapes = case.shapes(rows, width)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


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
