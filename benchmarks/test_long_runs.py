"""Time to a fixed PSNR, and memory over 10,000 steps. These run with `-m long`."""

import os
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor

from benchmarks.baselines import AsListed, at_its_best
from benchmarks.measure import DEVICE, Job, seconds_per_call
from benchmarks.workloads import OWN_BATCH, PRECISIONS, digits, workload
from groupdis import ops
from groupdis.data import random_colors
from groupdis.pictures import psnr

pytestmark = pytest.mark.long
GOALS = {"thesis": 15.5, "default": 21.0, "fixed CNN": 21.0}  # dB
STRIDE, MOST_STEPS = 25, 2000


@pytest.mark.parametrize("name", GOALS)
def test_time_to_psnr(name: str, row: Callable) -> None:
    train, test = digits()
    images = ops.gather_images(test.images, torch.arange(500), colors=random_colors(500)).to(DEVICE)

    def through(model: torch.nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: model.decode(*model.encode(x))

    trainer = workload(name, OWN_BATCH[name], "auto")
    rivals: dict[str, tuple[Job, Callable]] = {
        way: (job, through(job.model)) for way, job in at_its_best(trainer).items()
    }
    if name == "thesis":
        listed = AsListed(train.images, 100, trainer.settings.learning_rate)
        rivals["the listings, in fp32"] = listed, listed.reconstruct
    cells = {}
    with trainer.running() as step:
        rivals = {"ours": (step, through(trainer.model))} | rivals
        seconds = dict.fromkeys(rivals, 0.0)
        for job, _ in rivals.values():
            job()  # compiling is not counted
        for done in range(STRIDE, MOST_STEPS, STRIDE):
            for way, (job, reconstruct) in rivals.items():
                if way not in cells:
                    seconds[way] += STRIDE * seconds_per_call(job, STRIDE)
                    if psnr([(reconstruct(images), images)]) >= GOALS[name]:
                        cells[way] = f"{seconds[way]:.1f} ({done})"
    reached = {way: cells.get(way, "not reached") for way in rivals}
    row(
        "Seconds (and steps) to a fixed PSNR",
        {"recipe": name, "precision": PRECISIONS[-1], "dB": str(GOALS[name]), **reached},
    )


def megabytes_held() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.memory_reserved() / 1e6
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def test_memory_over_10_000_steps(row: Callable) -> None:
    cells = {}
    with workload("default", 64, "auto", steps=10_000).running() as step:
        for done in range(1, 10_001):
            step()
            if done in (100, 1000, 5000, 10_000):
                cells[f"step {done}"] = f"{megabytes_held():.0f}"
    row("Memory held by the process in a default run, MB", cells)
