"""Whole training steps, batch building included, against plain PyTorch and against the floor."""

from collections.abc import Callable

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baselines import AsListed, AtItsBest, at_its_best
from benchmarks.measure import DEVICE, Job, copying, peak_bytes
from benchmarks.workloads import OWN_BATCH, PRECISIONS, digits, workload
from groupdis import Trainer
from groupdis.nn import Network
from groupdis.training.graph import WARMUP_STEPS

SIDE = 8192 if DEVICE.type == "cuda" else 1536  # of the square product that sets the best rate


def work(trainer: Trainer) -> tuple[int, int]:
    """Return a step's floating-point operations in products, and its optimiser's bytes."""
    plain, updated = AtItsBest(trainer), []
    plain.optimizer.register_step_pre_hook(
        lambda *_: updated.extend(p.numel() for p in plain.model.parameters() if p.grad is not None)
    )
    with FlopCounterMode(display=False) as counter:
        plain()
    # Weight and both moments are read and written. In bf16, gradient and working copy are halves.
    return counter.get_total_flops(), 28 * sum(updated)


def products(dtype: torch.dtype) -> dict[str, Job]:
    a, b = torch.randn(2, SIDE, SIDE, device=DEVICE).to(dtype)
    jobs: dict[str, Job] = {"mm": lambda: a @ b.T}
    if DEVICE.type == "cpu" and torch.backends.mkldnn.is_available():
        jobs["onednn"] = lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return jobs


def kernels(job: Job) -> int:
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        job()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in run.events())


def compare(trainer: Trainer, listed: Job | None, race: Callable, laps: int) -> dict[str, str]:
    flops, optimizer_bytes = work(trainer)
    best, library = at_its_best(trainer), products(trainer.dtype)
    working_copy = sum(2 * p.numel() for p in trainer.model.parameters()) * (
        trainer.dtype.itemsize == 2
    )
    # While our trainer runs, freed memory stays with the process, for the baselines too.
    with trainer.running() as step:
        step()  # libraries allocate their workspaces
        peak = peak_bytes(step) + working_copy  # before a CUDA graph takes memory of its own
        for _ in range(WARMUP_STEPS + 1):
            for job in (step, *best.values()):
                job()
        jobs = {"ours": step, **best, **library, "copy": copying(optimizer_bytes)}
        time = race(jobs | ({"listed": listed} if listed else {}), laps)
        fastest = min(best, key=time.__getitem__)
        counts = (
            {"kernels, ours / (b)": f"{kernels(step)} / {kernels(best[fastest])}"}
            if DEVICE.type == "cuda"
            else {}
        )
        plain_peak = peak_bytes(best[fastest if "graph" not in fastest else "eager"])
    ours = time["ours"]
    floor = flops / (2 * SIDE**3) * min(time[name] for name in library) + time["copy"]
    return {
        "ours": f"{ours * 1e3:.2f}",
        "(a)": f"{time['listed'] * 1e3:.2f}" if listed else "",
        **{f"(b) {name}": f"{time[name] * 1e3:.2f}" for name in best},
        "floor": f"{floor * 1e3:.2f}",
        "vs (a)": f"{time['listed'] / ours:.2f}x" if listed else "",
        "vs (b)": f"{time[fastest] / ours:.2f}x",
        "(b) / floor": f"{time[fastest] / floor:.2f}",
        "ours / floor": f"{ours / floor:.2f}",
        "memory / (b)'s": f"{peak / plain_peak:.2f}",
        **counts,
    }


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("large", [False, True], ids=["own", "1024"])
@pytest.mark.parametrize("name", OWN_BATCH)
def test_step(name: str, large: bool, precision: str, race: Callable, row: Callable) -> None:
    batch = 1024 if large else OWN_BATCH[name]
    trainer = workload(name, batch, precision)
    listed = AsListed(digits()[0].images, batch, 2e-4) if name == "thesis" else None
    cells = compare(trainer, listed, race, 5 if large else 21)
    row("Training steps, ms", {"recipe": name, "batch": str(batch), "precision": precision} | cells)


UNTUNED = {
    "MLP of 333 and 77": ("thesis", 37, 2, Network((), (333, 77), "relu", 0.2)),
    "CNN of 12, 20, 50": ("default", 200, 1, Network((12, 20, 50), (100,), "leaky_relu")),
    "CNN of 5": ("context", 9, 2, Network((5,), (40,), "silu")),
}


@pytest.mark.long
@pytest.mark.parametrize("name", UNTUNED)
def test_untuned_step(name: str, race: Callable, row: Callable) -> None:
    recipe, batch, threads, network = UNTUNED[name]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        cells = compare(workload(recipe, batch, "auto", {"network": network}), None, race, 21)
    finally:
        torch.set_num_threads(before)
    described = {"recipe": recipe, "network": name, "batch": str(batch), "threads": str(threads)}
    row("Steps of other shapes, ms", described | {k: v for k, v in cells.items() if v})
