"""Timing and peak memory of rival implementations, taken side by side."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

Job = Callable[[], object]

DEVICE = torch.device(
    os.environ.get("GROUPDIS_BENCH_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
)


def seconds_per_call(job: Job, calls: int) -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


class Race:
    """Jobs take turns, so that a machine whose speed drifts slows them all alike."""

    def __init__(self, jobs: dict[str, Job], turn_seconds: float) -> None:
        self.jobs = jobs
        self.calls = {}
        for name, job in jobs.items():
            seconds = seconds_per_call(job, 1)
            if seconds < 1:  # the first call may have been a cold one
                seconds = min(seconds_per_call(job, 1) for _ in range(3))
            self.calls[name] = max(1, round(turn_seconds / seconds))
        self.times: dict[str, list[float]] = {name: [] for name in jobs}

    def lap(self) -> None:
        for name, job in self.jobs.items():
            self.times[name].append(seconds_per_call(job, self.calls[name]))

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}


def raced_alone(jobs: dict[str, Job], laps: int, turn_seconds: float) -> dict[str, float]:
    """What the `race` fixture does, for a process that pytest does not run."""
    rivals = Race(jobs, turn_seconds)
    for _ in range(laps):
        rivals.lap()
    return rivals.medians()


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def peak_bytes(job: Job) -> int:
    """Return the most tensor memory that `job` holds at once, beyond what existed before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        job()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def copying(moved_bytes: int) -> Job:
    """Return a job that reads and writes `moved_bytes` in all."""
    source = torch.rand(max(moved_bytes // 8, 1), device=DEVICE)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)
