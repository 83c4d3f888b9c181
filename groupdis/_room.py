"""How much memory this process may still take, and a plain error where that is too little."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

# A container's limit and use, under cgroups 2 and 1. Its cached files can be dropped, and are free.
_CONTAINERS = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
]


def free_bytes(device: torch.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    held = psutil.Process().memory_info()
    amounts = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for kind, used in [
        (resource.RLIMIT_AS, held.vms),
        (resource.RLIMIT_DATA, getattr(held, "data", 0)),
    ]:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            amounts.append(limit - used)
    for limit_file, use_file, name in _CONTAINERS:
        with suppress(OSError, ValueError, KeyError):  # there is no container, or no limit
            use = dict(map(str.split, Path(use_file).read_text().splitlines()))
            amounts.append(int(Path(limit_file).read_text()) - int(use[name]))
    return max(0, min(amounts))


def require_room(needed: float, free: float, job: str, advice: str, room: str = "memory") -> None:
    if needed > free:
        raise MemoryError(
            f"{job} would take about {needed / 1e9:,.1f} GB of {room}, "
            f"and {free / 1e9:,.1f} GB is free. {advice}"
        )


@contextmanager
def exhaustion_explained(advice: str) -> Iterator[None]:
    """For what an estimate cannot foresee, such as another program taking the memory."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise MemoryError(f"memory ran out. {advice}") from error
