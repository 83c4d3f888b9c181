"""Gives benchmarks a `race` and a `row` fixture, and ends the run with their tables."""

import platform
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from benchmarks.measure import DEVICE, Job, Race
from groupdis.ops._native import instruction_set
from groupdis.training.memory import freed_memory_kept

_tables: dict[str, list[dict[str, str]]] = defaultdict(list)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Training steps come first, and so do their tables."""
    items.sort(key=lambda item: item.path.name != "test_steps.py")


@pytest.fixture(autouse=True)
def _fresh_start() -> None:
    torch.manual_seed(0)
    # One function is compiled for each phase, precision and way to run it.
    torch._dynamo.config.recompile_limit = 64
    torch.compiler.reset()  # or torch.compile would stop specialising to each size


@pytest.fixture(autouse=True)
def _one_allocator() -> Iterator[None]:
    """Every rival keeps its freed memory, as our trainer does, so none pays for page faults."""
    with freed_memory_kept():
        yield


@pytest.fixture
def race(benchmark: Any) -> Callable[..., dict[str, float]]:
    """Return each job's median seconds. They also go into --benchmark-json, as extra_info."""

    def run(jobs: dict[str, Job], laps: int = 21, turn_seconds: float = 0.01) -> dict[str, float]:
        rivals = Race(jobs, turn_seconds)
        benchmark.pedantic(rivals.lap, rounds=laps)
        benchmark.extra_info["seconds"] = rivals.medians()
        return rivals.medians()

    return run


@pytest.fixture
def row() -> Callable[[str, dict[str, str]], None]:
    def add(table: str, cells: dict[str, str]) -> None:
        _tables[table].append(cells)

    return add


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if not _tables:
        return
    write = terminalreporter.write_line
    hardware = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else f"{platform.machine()} CPU ({instruction_set}), {torch.get_num_threads()} threads"
    )
    write(f"\n{hardware}, torch {torch.__version__}")
    for title, rows in _tables.items():
        columns = list({name: None for cells in rows for name in cells})
        lines = [columns, *([cells.get(name, "") for name in columns] for cells in rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        write(f"\n{title}\n")
        for line in lines:
            write("| " + " | ".join(map(str.ljust, line, widths)) + " |")
