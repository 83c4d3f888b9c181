"""Whole training steps against the same model in plain PyTorch, eager and compiled."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from benchmarks.baselines import AsListed
from benchmarks.measure import DEVICE, threads
from benchmarks.steps import compare
from benchmarks.workloads import OWN_BATCH, PRECISIONS, digits, workload
from groupdis.nn import Network
from groupdis.ops._native import instruction_set

long = pytest.mark.long


def raced(name: str, race: Callable, laps: int, precisions: list[str], **how) -> list[dict]:
    trainers = {precision: workload(name, precision=precision, **how) for precision in precisions}
    source = trainers[precisions[0]].source
    as_listed = name == "thesis" and not how.get("model")
    listed = AsListed(digits()[0].images, source.batch_size, 2e-4) if as_listed else None
    described = {
        "recipe": name,
        "images": "x".join(map(str, source.image_shape)),
        "batch": str(source.batch_size),
    }
    return [described | cells for cells in compare(trainers, race, laps, listed)]


@pytest.mark.parametrize("side", [28, 64, pytest.param(128, marks=long)])
def test_own_default_step(side: int, race: Callable, row: Callable) -> None:
    shape = None if side == 28 else (3, side, side)
    for cells in raced("default", race, 15, PRECISIONS, shape=shape):
        row("The default training step, ms", cells)


@pytest.mark.parametrize("name", ["context", "thesis", pytest.param("fixed CNN", marks=long)])
def test_own_step_of_another_recipe(name: str, race: Callable, row: Callable) -> None:
    for cells in raced(name, race, 11, PRECISIONS):
        row("Other recipes' steps, ms", cells)


AVX2_ALONE = """
import json
from benchmarks.measure import raced_alone
from benchmarks.test_steps import raced
print(json.dumps(raced("default", raced_alone, 15, ["fp32"])))
"""


@long
@pytest.mark.skipif(DEVICE.type != "cpu" or instruction_set != "avx512", reason="needs AVX-512")
def test_default_step_with_avx2_alone(tmp_path: Path, row: Callable) -> None:
    """Both sides are held to AVX2, which each library reads from a variable when it loads."""
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    # The compiler's cache would hand back code that was written for AVX-512.
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    environment = os.environ | limits | cache | {"ATEN_CPU_CAPABILITY": "avx2"}
    printed = subprocess.check_output([sys.executable, "-c", AVX2_ALONE], env=environment)
    (cells,) = json.loads(printed.splitlines()[-1])
    row("The default training step, ms", cells | {"precision": "fp32, AVX2 alone"})


@long
@pytest.mark.parametrize("name", [name for name in OWN_BATCH if name != "fixed CNN"])
def test_batch_of_1024(name: str, race: Callable, row: Callable) -> None:
    for cells in raced(name, race, 5, PRECISIONS, batch=1024):
        row("Steps at a large batch, ms", cells)


# By name: the recipe, its threads, and how it is changed.
UNTUNED = {
    "as it is": ("default", 2, {"batch": 20, "shape": (1, 45, 83)}),
    "as it is, wide images": ("default", 1, {"batch": 8, "shape": (5, 20, 200)}),
    "CNN of 12, 20, 50": ("default", 1, {"batch": 200, "network": ((12, 20, 50), (100,))}),
    "CNN of 96, 192, 384": ("default", 2, {"batch": 32, "network": ((96, 192, 384), (512,))}),
    "MLP of 333 and 77": ("thesis", 2, {"batch": 37, "network": ((), (333, 77), "relu", 0.2)}),
    "CNN of 5": ("context", 2, {"batch": 9, "network": ((5,), (40,), "silu")}),
}


@long
@pytest.mark.parametrize("name", UNTUNED)
def test_untuned_step(name: str, race: Callable, row: Callable) -> None:
    recipe, count, how = UNTUNED[name]
    how = dict(how)
    if "network" in how:
        how["model"] = {"network": Network(*how.pop("network"))}
    with threads(count):
        for cells in raced(recipe, race, 9, PRECISIONS, **how):
            row("Steps of other shapes, ms", {"network": name, "threads": str(count)} | cells)
