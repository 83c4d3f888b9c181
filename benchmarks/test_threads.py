"""What a second thread gains, and what another program on one of the cores costs."""

import os
import subprocess
import sys
from collections.abc import Callable

import pytest
import torch

from benchmarks.measure import DEVICE, Job, seconds_per_call, threads
from benchmarks.workloads import PRECISIONS, workload

pytestmark = pytest.mark.skipif(
    DEVICE.type != "cpu" or torch.get_num_threads() < 2, reason="needs a CPU with two cores"
)
every_case = pytest.mark.parametrize(
    ("side", "precision"), [(side, precision) for side in (28, 64) for precision in PRECISIONS]
)


@every_case
def test_two_threads_against_one(side: int, precision: str, race: Callable, row: Callable) -> None:
    def on(count: int, step: Job) -> Job:
        def ten_steps() -> None:
            with threads(count):
                for _ in range(10):
                    step()

        return ten_steps

    with workload("default", precision=precision, shape=(3, side, side)).running() as step:
        time = race({"one": on(1, step), "two": on(2, step)}, 11)
    cells = {name: f"{seconds * 100:.2f}" for name, seconds in time.items()}
    row(
        "The default step by number of threads, ms",
        {"images": f"3x{side}x{side}", "precision": precision, **cells}
        | {"speed-up": f"{time['one'] / time['two']:.2f}x"},
    )


@every_case
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to pin a process to a core")
def test_beside_a_busy_core(side: int, precision: str, row: Callable) -> None:
    """These are means, not medians: it is the rare long stall that costs."""
    core = max(os.sched_getaffinity(0))
    spin = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile True: pass"
    with workload("default", precision=precision, shape=(3, side, side)).running() as step:
        calls = round(1 / seconds_per_call(step, 20))
        before = seconds_per_call(step, calls)
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as rival:
            try:
                rival.stdout.readline()
                busy = seconds_per_call(step, 2 * calls)
            finally:
                rival.kill()
        seconds_per_call(step, calls)  # the threads take up sharing again
        quiet = (before + seconds_per_call(step, calls)) / 2
    row(
        "The default step while another program keeps one core busy, ms",
        {"images": f"3x{side}x{side}", "precision": precision, "quiet": f"{quiet * 1e3:.2f}"}
        | {"busy": f"{busy * 1e3:.2f}", "busy / quiet": f"{busy / quiet:.2f}"},
    )
