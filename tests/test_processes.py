"""Real processes: several ranks on loopback, and signals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import groupdis
from groupdis.training import runs
from tests.trainers import IMAGES, LABELS, same_weights

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]


def start(*arguments):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | ENVIRONMENT, **pipes)


def finish(process):
    try:
        printed = process.communicate(timeout=240)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, printed[-3000:]
    return printed


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def steps_done(run):
    return int(runs.read_tensors(run / runs.STATE)["steps_done"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_resumes_bit_for_bit(number, tmp_path):
    job = ["-m", "tests.jobs", "long"]
    process = start(*job, tmp_path / "broken")
    wait_for(tmp_path / "broken" / runs.STATE, process)
    process.send_signal(number)
    process.communicate()
    assert process.returncode == -number
    assert steps_done(tmp_path / "broken") < 200
    both = start(*job, tmp_path / "broken", "resume"), start(*job, tmp_path / "whole")
    for process in both:
        finish(process)
    assert same_weights(*(groupdis.load(tmp_path / name) for name in ("broken", "whole")))


def test_two_ranks_match_one_process(tmp_path):
    finish(start("-m", "tests.jobs", "same_noise", tmp_path / "1"))
    finish(start(*TORCHRUN, "-m", "tests.jobs", "same_noise", tmp_path / "2"))
    for kind in ("default", "thesis", "own", "mlvae", "context"):
        one, two = (runs.read_tensors(tmp_path / n / kind / runs.STATE) for n in "12")
        torch.testing.assert_close(one["history"], two["history"], rtol=1e-4, atol=1e-4)
        for name in filter(lambda name: name.startswith("mean/"), one):  # the averaged gradients
            torch.testing.assert_close(one[name], two[name], rtol=1e-3, atol=1e-3)
    # BatchNorm sees each rank's own rows, but the ranks end with one model.
    ranks = (runs.read_tensors(tmp_path / f"2/normed-{rank}.safetensors") for rank in "01")
    torch.testing.assert_close(*ranks, rtol=0, atol=0)


def test_two_ranks_match_one_process_under_lightning(tmp_path):
    pytest.importorskip("lightning")
    finish(start("-m", "tests.jobs", "lightning", tmp_path / "1", 1))
    finish(start(*TORCHRUN, "-m", "tests.jobs", "lightning", tmp_path / "2", 2))
    torch.testing.assert_close(*(runs.read_tensors(tmp_path / n) for n in "12"), rtol=0, atol=1e-5)


def test_a_killed_rank_ends_the_job_and_the_run_goes_on(tmp_path):
    job = start(*TORCHRUN, "-m", "tests.jobs", "long", tmp_path, "", "second rank dies")
    job.communicate(timeout=240)
    assert job.returncode != 0
    assert steps_done(tmp_path) == 50
    finish(start("-m", "tests.jobs", "long", tmp_path, "resume"))
    assert steps_done(tmp_path) == 200


def test_torchrun_runs_the_command_on_unequal_groups(tmp_path):
    groups = LABELS.clamp(max=2)
    groups[:2] = torch.tensor([8, 9])
    np.savez(tmp_path / "data.npz", images=IMAGES[..., ::4, ::4], groups=groups)
    train = ["-m", "groupdis", "train", tmp_path / "data.npz", "--out", tmp_path / "run"]
    finish(start(*train, "--steps", 2, "--no-report", "--device", "cpu"))
    printed = finish(start(*TORCHRUN, *train, "--steps", 60, "--resume", "--device", "cpu"))
    assert printed.count("on each of 2 ranks") == printed.count("The report is") == 1
    assert steps_done(tmp_path / "run") == 60
