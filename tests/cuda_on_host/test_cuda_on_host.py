"""Runs the op tests on the real CUDA kernels, compiled for the host under ASan and UBSan."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from groupdis._sources import write_op_headers

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TORCH = Path(torch.__file__).parent

ORDERS = ["reverse", "reverse", "forward"]  # of threads, in which each barrier is seen to matter

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)


def compile_for_host(library, *flags):
    command = [
        "g++",
        "-std=c++17",
        "-Og",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        *flags,
        f"-I{ROOT / 'csrc'}",
    ]
    command += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    command += ["-DTORCH_TARGET_VERSION=0x020a000000000000", "-isystem", TORCH / "include"]
    command += [HERE / "kernels.cpp", f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", library]
    subprocess.run(command, check=True)
    return library


def python_on(library, order, *arguments):
    # With ASan loaded first, tensors get guard zones too. It needs the C++ runtime beside it.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GROUPDIS_TEST_KERNELS": str(library),
        "GROUPDIS_THREAD_ORDER": order,
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """The kernels as they are, and the losses without each of the barriers."""
    folder = tmp_path_factory.mktemp("cuda_on_host")
    write_op_headers(ROOT / "csrc", folder)
    jobs = {"intact": [folder / "intact.so", f"-I{folder}"]}
    barriers = [
        (header, line)
        for header in sorted(ROOT.glob("csrc/cuda/*.h"))
        for line in header.read_text().splitlines()
        if "__syncthreads();" in line
    ]
    assert len(barriers) == len(ORDERS)
    for number, (header, line) in enumerate(barriers):
        (folder / f"{number}/cuda").mkdir(parents=True)
        (folder / f"{number}/cuda" / header.name).write_text(header.read_text().replace(line, ""))
        jobs[number] = [folder / f"{number}.so", "-DONLY_LOSSES", f"-I{folder / str(number)}"]
    with ThreadPoolExecutor(2) as pool:
        return dict(
            zip(jobs, pool.map(lambda job: compile_for_host(*job), jobs.values()), strict=True)
        )


def test_the_op_tests_pass_in_every_thread_order(libraries):
    def run(order):
        # Every dtype is run in one order; the order of threads does not depend on the dtype.
        chosen = "not cuda" if order == "shuffled" else "not cuda and not 16 and not 64"
        arguments = ["-m", "pytest", "-qxs", "-p", "no:cacheprovider", "tests/ops", "-k", chosen]
        return python_on(libraries["intact"], order, *arguments)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, ["shuffled", "forward", "reverse"]):
            assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


LOSS_CHECK = """
import tests.conftest, torch
from groupdis import ops, reference
real, fake = torch.randn(2, 1025)
error = ops.discriminator_loss(real, fake) - reference.discriminator_loss(real, fake)
logits = torch.randn(2, 64, 1)
game = ops.adversarial_losses([logits])[1] - reference.generator_loss(logits[1, 32:])
print("right" if error.abs() + game.abs() < 1e-5 else "wrong")
"""


@pytest.mark.parametrize(
    ("library", "order"), [("intact", "reverse"), ("intact", "forward"), *enumerate(ORDERS)]
)
def test_a_removed_barrier_is_caught(libraries, library, order):
    verdict = python_on(libraries[library], order, "-c", LOSS_CHECK).stdout.strip()
    assert verdict == ("right" if library == "intact" else "wrong")


def test_a_default_step_makes_at_most_120_launches(libraries):
    result = python_on(libraries["intact"], "forward", "-m", "tests.cuda_on_host.launches")
    assert result.returncode == 0, result.stderr[-3000:]
    launches = json.loads(result.stdout)
    assert launches["groupdis::sample"] > 0 < launches["groupdis::conv_layers"]
    assert sum(launches.values()) <= 120, launches


def test_a_bad_id_trips_an_assert_that_names_the_op(libraries):
    code = "import tests.conftest, torch, groupdis\n"
    code += "groupdis.ops.group_mean(torch.ones(2, 3), torch.tensor([0, 2]), 2)"
    result = python_on(libraries["intact"], "forward", "-c", code)
    assert result.returncode == -signal.SIGABRT
    assert "group_mean: group id out of range" in result.stderr
