"""The command line on ten times the usual data, and one rank against two. Run with `-m long`."""

import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image

from benchmarks.workloads import digits

pytestmark = pytest.mark.long
GROUPDIS = ["-m", "groupdis"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GROUPDIS_CACHE", str(tmp_path / "cache"))


def python(*arguments: Any, **how: Any) -> tuple[float, str]:
    start = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **how
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return time.perf_counter() - start, result.stdout + result.stderr


def step_seconds(printed: str) -> float:
    """Read the mean over the run from the progress bar's last line."""
    return 1 / float(re.findall(r"([\d.]+)step/s", printed)[-1])


def write_folder(root: Path, count: int) -> None:
    """Groups of six digits that share a brightness."""
    images = digits()[0].images[:, 0].numpy()
    for number in range(count):
        group = root / str(number // 6)
        if number % 6 == 0:
            group.mkdir(parents=True)
        picture = images[number % len(images)] * (0.3 + number // 6 % 71 / 100)
        Image.fromarray(picture.astype(np.uint8)).save(group / f"{number}.png", compress_level=1)


@pytest.mark.parametrize("count", [60_000, 600_000])
def test_a_folder_of_files(count: int, tmp_path: Path, row: Callable) -> None:
    data, run = tmp_path / "data", tmp_path / "run"
    write_folder(data, count)
    load = "-c", "import sys, groupdis; groupdis.load_images(sys.argv[1])", data
    seconds = {"first load": python(*load)[0], "cached load": python(*load)[0]}
    printed = python(*GROUPDIS, "train", data, "--out", run, "--steps", 600, "--no-report")[1]
    seconds["encode"] = python(*GROUPDIS, "encode", run, data, "--out", tmp_path / "codes.npz")[0]
    seconds["evaluate and report"] = python(*GROUPDIS, "evaluate", run, data)[0]
    cells = {name: f"{value:.1f}" for name, value in seconds.items()}
    row(
        "Whole commands on a folder of PNG files, s",
        {"images": f"{count:,}", **cells, "step, ms": f"{step_seconds(printed) * 1e3:.1f}"},
    )


def test_more_data_than_private_memory(tmp_path: Path, row: Callable) -> None:
    cap, count = 2_000_000_000, 250_000
    ramps = np.add.outer(np.arange(count), np.arange(64)).astype(np.uint8)
    images = np.broadcast_to(ramps[:, None, None], (count, 3, 64, 64))
    np.savez(tmp_path / "data.npz", images=images, groups=np.arange(count) // 6)
    seconds, _ = python(
        *GROUPDIS,
        *(
            "train",
            tmp_path / "data.npz",
            "--out",
            tmp_path / "run",
            "--steps",
            50,
            "--device",
            "cpu",
        ),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    row(
        "Reading, 50 steps and the report under a cap on private memory",
        {
            "data, GB": f"{images.size / 1e9:.1f}",
            "cap, GB": f"{cap / 1e9:.1f}",
            "s": f"{seconds:.0f}",
        },
    )


@pytest.mark.parametrize("batch", [64, 256])
def test_two_ranks(batch: int, tmp_path: Path, row: Callable) -> None:
    def seconds(ranks: int, size: int) -> float:
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        job = "examples/train_cmnist.py", "--no-report", "--device", "cpu", "--batch-size", size
        length = "--steps", 40_000 // batch, "--out", tmp_path / f"{ranks}-{size}"
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        return step_seconds(
            python(*torchrun, f"--nproc-per-node={ranks}", *job, *length, env=one_core)[1]
        )

    alone, shared, doubled = seconds(1, batch), seconds(2, batch), seconds(2, 2 * batch)
    row(
        "Images a second on two ranks against one, a core each",
        {
            "batch": str(batch),
            "one rank, ms a step": f"{alone * 1e3:.1f}",
            "two ranks share that batch": f"{alone / shared:.2f}x",
            "each rank has that batch": f"{2 * alone / doubled:.2f}x",
        },
    )
