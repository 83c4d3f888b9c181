"""Every op, forward plus backward, against its twin run eagerly and under torch.compile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

from benchmarks.measure import DEVICE, Job, copying, peak_bytes
from groupdis import ops, reference


class Case(NamedTuple):
    operands: int  # float tensors that get a gradient
    call: Callable  # (ops or reference, groups, num_groups, target, *operands)
    small: tuple[int, ...] = (128, 30)
    large: tuple[int, ...] = (32768, 32)


PIXELS = {"small": (100, 2352), "large": (1024, 2352)}
LOGITS = {"small": (128, 1), "large": (1 << 20, 1)}
CASES = {
    "group_mean": Case(1, lambda f, g, n, t, z: f.group_mean(z, g, n)),
    "reparameterize": Case(2, lambda f, g, n, t, *x: f.reparameterize(*x)),
    "reparameterize, prior": Case(
        4, lambda f, g, n, t, *x: f.reparameterize(*x[:2], prior_mu=x[2], prior_logvar=x[3])
    ),
    "sample_pool": Case(2, lambda f, g, n, t, m, v: f.sample_pool(m, v, g, m.shape[1] // 2, n)),
    "pool_gaussians, product": Case(
        2, lambda f, g, n, t, *x: f.pool_gaussians(*x, g, "product", n)
    ),
    "pool_gaussians, average": Case(
        2, lambda f, g, n, t, *x: f.pool_gaussians(*x, g, "average", n)
    ),
    "discriminator_loss": Case(2, lambda f, g, n, t, *x: f.discriminator_loss(*x), **LOGITS),
    "generator_loss": Case(1, lambda f, g, n, t, x: f.generator_loss(x), **LOGITS),
    "reconstruction, Bernoulli": Case(
        1, lambda f, g, n, t, x: f.reconstruction_loss(x, t), **PIXELS
    ),
    "reconstruction, Gaussian": Case(
        1, lambda f, g, n, t, x: f.reconstruction_loss(x, t, "gaussian"), **PIXELS
    ),
    "bias_activation, dropout": Case(
        1, lambda f, g, n, t, x: f.bias_activation(x, t[0], "relu", 0.5), (100, 1000), (1024, 1024)
    ),
    "sample_fellows": Case(
        2, lambda f, g, n, t, *x: f.sample_fellows(*x, g, x[0].shape[1] // 2, n)[:4]
    ),
    "compare_fellows": Case(1, lambda f, g, n, t, x: f.compare_fellows(x, g, 0.2, n)),
    "standardize": Case(1, lambda f, g, n, t, x: f.standardize(x, 0.03)),
    "pair_loss": Case(
        2,
        lambda f, g, n, t, *x: f.pair_loss(*x, g, "distance", 0.1, "own", True)[0],
        large=(2048, 32),
    ),
    "group_discrepancy": Case(
        1, lambda f, g, n, t, x: f.group_discrepancy(x, g, 3.0), large=(2048, 32)
    ),
    "likeness_loss": Case(
        1, lambda f, g, n, t, x: f.likeness_loss(x, t), (32, 3, 28, 28), (32, 3, 128, 128)
    ),
    "blend_warped": Case(
        1,
        lambda f, g, n, t, x: f.blend_warped(t[:, :3], t[:, 2:5], t[:, 4:], x, 1.0),
        (32, 7, 28, 28),
        (32, 7, 128, 128),
    ),
}
RUNS = [(name, "small", 8) for name in CASES]
RUNS += [pytest.param(name, "large", 8, marks=pytest.mark.long) for name in CASES]
RUNS += [pytest.param("group_mean", "large", n, marks=pytest.mark.long) for n in (1, 32768)]


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def both_ways(function: Callable, inputs: list[Tensor]) -> tuple[Job, list[Tensor]]:
    outputs = function(*inputs)
    weights = [
        torch.randn_like(out) if out.ndim else torch.ones_like(out)
        for out in (outputs if isinstance(outputs, tuple) else [outputs])
    ]
    return lambda: torch.autograd.grad(function(*inputs), inputs, weights), weights


@pytest.mark.parametrize(("name", "size", "members"), RUNS)
def test_op(name: str, size: str, members: int, race: Callable, row: Callable) -> None:
    case = CASES[name]
    shape = getattr(case, size)
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for _ in range(case.operands)]
    target = torch.rand(shape, device=DEVICE)
    count = shape[0] // members
    groups = torch.randperm(shape[0], device=DEVICE) % count

    def through(module: Any) -> Callable:
        return lambda *operands: case.call(module, groups, count, target, *operands)

    ours, weights = both_ways(through(ops), inputs)
    # Each operand, output and gradient crosses the memory bus once.
    moved = 2 * sum(x.nbytes for x in inputs + weights) + name.startswith("recon") * target.nbytes
    jobs = {
        "ours": ours,
        "eager": both_ways(through(reference), inputs)[0],
        "compiled": both_ways(torch.compile(through(reference), fullgraph=True), inputs)[0],
        "empty": both_ways(Empty.apply, [inputs[0][:1, :1].detach().requires_grad_()])[0],
        "copy": copying(moved),
    }
    time = race(jobs)
    best = min(("eager", "compiled"), key=time.__getitem__)
    limit = "empty" if size == "small" else "copy"
    row(
        f"Ops at {'training' if size == 'small' else 'large'} sizes: forward plus backward, µs",
        {
            "op": name + (f", groups of {members}" if members != 8 else ""),
            "shape": f"{shape[0]}x{shape[1]}",
            **{rival: f"{time[rival] * 1e6:.0f}" for rival in ("ours", "eager", "compiled", limit)},
            "speed-up": f"{time[best] / time['ours']:.2f}x",
            f"ours / {limit}": f"{time['ours'] / time[limit]:.2f}",
            "memory / twin's": f"{peak_bytes(ours) / peak_bytes(jobs[best]):.2f}",
        },
    )
