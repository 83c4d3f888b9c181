"""Races a trainer's whole step, batch building included, against plain PyTorch."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baselines import AtItsBest, at_its_best
from benchmarks.measure import DEVICE, Job, peak_bytes
from groupdis import Trainer, ops
from groupdis.nn.graph import WARMUP_STEPS

SIDE = 8192 if DEVICE.type == "cuda" else 1152  # of the square product that sets the peak rate
TURN_SECONDS = 0.04  # several steps in a row, as in a real run


def arithmetic(trainer: Trainer) -> int:
    """Return the floating-point operations in a step's products."""
    with FlopCounterMode(display=False) as counter:
        AtItsBest(trainer)()
    return counter.get_total_flops()


def without_replay(trainer: Trainer) -> Trainer:
    """A copy that runs every step's Python, as a user's own loop or a model with hooks does."""
    settings = replace(trainer.settings, graph=False)
    return Trainer(copy.deepcopy(trainer.model), trainer.source, settings)


def products(dtype: torch.dtype) -> dict[str, Job]:
    a, b = torch.randn(2, SIDE, SIDE, device=DEVICE).to(dtype)
    return {"library product": lambda: a @ b.T, "our product": lambda: ops.linear(a, b, b[0])}


def kernels(job: Job) -> int:
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        job()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in run.events())


def compare(
    trainers: dict[str, Trainer], race: Callable, laps: int, listed: Job | None = None
) -> list[dict[str, str]]:
    """Race all precisions at once. Return a row for each, and one for each side's best."""
    jobs: dict[str, Job] = {"listed": listed} if listed else {}
    ways, flops, peaks = {}, {}, {}
    # While our trainers run, freed memory stays with the process, for the baselines too.
    with ExitStack() as stack:
        for precision, trainer in trainers.items():
            flops[precision], ways[precision] = arithmetic(trainer), at_its_best(trainer)
            unrecorded = stack.enter_context(without_replay(trainer).running())
            step = stack.enter_context(trainer.running())
            step()  # libraries allocate their workspaces
            copies = sum(p.nbytes for p in trainer.optimizer.parameters.values() if p.itemsize == 2)
            peaks[precision] = peak_bytes(step) + copies  # before a graph takes memory of its own
            rivals = {"ours": step, "graph=False": unrecorded, **ways[precision]}
            for job in [*rivals.values()] * (WARMUP_STEPS + 1):
                job()
            jobs |= {
                f"{precision} {n}": job for n, job in (rivals | products(trainer.dtype)).items()
            }
        time = race(jobs, laps, TURN_SECONDS)

        rows, ours, theirs = [], {}, {}
        for precision, best in ways.items():
            own = {name.removeprefix(f"{precision} "): seconds for name, seconds in time.items()}
            fastest = min(best, key=own.__getitem__)
            ours[precision], theirs[precision] = own["ours"], own[fastest]
            per_flop = min(own["library product"], own["our product"]) / (2 * SIDE**3)
            plain_peak = peak_bytes(best["eager" if "graph" in fastest else fastest])
            cells = {
                "precision": precision,
                **{name: f"{own[name] * 1e3:.2f}" for name in ("ours", "graph=False", *best)},
                "speed-up": f"{own[fastest] / own['ours']:.2f}x",
                "ours / arithmetic": f"{own['ours'] / (flops[precision] * per_flop):.1f}",
                "memory / theirs": f"{peaks[precision] / plain_peak:.2f}",
            }
            if listed:
                cells["against the listings in fp32"] = f"{time['listed'] / own['ours']:.2f}x"
            if DEVICE.type == "cuda":
                counts = kernels(jobs[f"{precision} ours"]), kernels(best[fastest])
                cells["kernels, ours / theirs"] = "{} / {}".format(*counts)
            rows.append(cells)
    if len(rows) > 1:
        own_best, their_best = (min(side, key=side.__getitem__) for side in (ours, theirs))
        ratio = theirs[their_best] / ours[own_best]
        rows.append({"precision": f"best: {own_best}, {their_best}", "speed-up": f"{ratio:.2f}x"})
    return rows
