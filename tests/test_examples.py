"""The examples and the docs' code, run as a user runs them."""

import itertools
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import groupdis
from tests.test_data import write_mnist
from tests.trainers import IMAGES

ROOT = Path(__file__).parents[1]


def example(name, folder, *flags):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "examples" / name, *map(str, flags)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def scores(result, run):
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads((run / "metrics.json").read_text())["scores"]


def test_the_main_job_separates_digit_from_colour(tmp_path):
    result = example("train_cmnist.py", tmp_path)
    found = scores(result, tmp_path / "runs/cmnist")
    assert "sample of MNIST" in result.stdout
    assert "native kernels" in result.stdout
    assert found["digit_from_instance"] > 0.9
    assert found["color_from_group"] > 0.95
    assert found["digit_from_group"] < 0.25
    assert found["color_from_instance"] < 0.1
    assert found["swap_psnr"] > max(20, found["psnr"] - 1)
    assert Image.open(tmp_path / "runs/cmnist/swap_grid.png").size == (660, 540)


def test_the_context_vae_learns_its_transitions(tmp_path):
    found = scores(
        example("train_context_vae.py", tmp_path, "--steps", 500, "--out", "run"), tmp_path / "run"
    )
    assert found["linear_probe"] > 0.92
    assert found["transition_psnr"] > max(15, found["reencoded_psnr"] - 1.5)
    assert groupdis.load(tmp_path / "run").actions == groupdis.data.PAPER_ACTIONS


def test_flags_and_run_folders(tmp_path):
    write_mnist(tmp_path)
    flags = ["--data", ".", "--preset", "thesis", "--backend", "torch", "--no-report", "--steps"]
    (tmp_path / "runs/cmnist").mkdir(parents=True)
    assert "into runs/cmnist-2" in example("train_cmnist.py", tmp_path, *flags, 1).stdout
    assert "Reached step 2" in example("train_cmnist.py", tmp_path, *flags, 2, "--resume").stdout
    assert (
        "Reached step 2" in example("train_cmnist.py", tmp_path, "--no-report", "--resume").stdout
    )
    refused = example("train_cmnist.py", tmp_path, *flags, 2, "--out", "runs/cmnist-2")
    assert refused.returncode == 1
    assert "already holds a run" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_the_experiments_fill_their_table(tmp_path):
    write_mnist(tmp_path)
    flags = ["--data", ".", "--steps", 3, "--latent", 3, "--out", "all"]
    result = example("context_experiments.py", tmp_path, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(json.loads((tmp_path / "all/scores.json").read_text())) >= 7
    assert (tmp_path / "all/orbits-3.png").exists()


def test_the_thesis_experiments_answer_their_questions(tmp_path):
    write_mnist(tmp_path)
    flags = ["--data", ".", "--steps", 2, "--only", "default", "--only", "mlvae-by-digit"]
    result = example("thesis_experiments.py", tmp_path, *flags, "--out", "all")
    assert result.returncode == 0, result.stderr[-3000:]
    tables = json.loads((tmp_path / "all/scores.json").read_text())
    assert [len(row) for row in tables["questions"].values()] == [4, 4]
    assert "swap_shows_digit" in tables["digit"]["mlvae-by-digit"]
    assert (tmp_path / "all/learning_curves.png").exists()


def test_the_faces_example_scores_what_the_names_tell(tmp_path):
    for person, azimuth in itertools.product(range(5), range(-60, 61, 20)):
        (tmp_path / f"faces/p{person}").mkdir(parents=True, exist_ok=True)
        pixels = IMAGES[person, 0] * torch.linspace(-azimuth / 130, azimuth / 130, 28).add(0.5)
        name = f"faces/p{person}/p_A{azimuth:+04}E+00.png"
        Image.fromarray(pixels.byte().numpy()).save(tmp_path / name)
    found = scores(
        example("train_faces.py", tmp_path, "faces", "--steps", 3), tmp_path / "runs/faces"
    )
    assert found["identification_error_by_pixels"] == 0
    assert 10 < found["mean_training_face_PSNR"] < found["relit_PSNR"]


def test_the_glyphs_differ_in_what_the_instance_code_learns(tmp_path):
    found = scores(example("train_glyphs.py", tmp_path, "--steps", 150), tmp_path / "runs/glyphs")
    assert found["light_from_instance"] > 0.8


def test_the_ablation_has_a_row_for_each_map_and_method(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES[:, :, ::4, ::4], groups=torch.arange(256) // 8)
    flags = "a.npz", "--steps", 2, "--only", "default", "--only", "gvae"
    result = example("../scripts/ablate.py", tmp_path, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    assert {"default", "no mask", "gvae"} <= set(re.findall(r"^\| (.*?) \|", result.stdout, re.M))


@pytest.mark.parametrize(("name", "limit"), [("own_model.py", 200), ("with_lightning.py", 500)])
def test_in_other_peoples_code(name, limit, tmp_path):
    if "lightning" in name and not find_spec("lightning"):
        pytest.skip("needs the lightning extra")
    result = example(name, tmp_path, "--steps", 150)
    assert result.returncode == 0, result.stderr[-3000:]
    assert float(result.stdout.rpartition("step 1")[2].split()[2]) < limit  # untrained: over 540


PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    with mock.patch.dict(groupdis.METHODS):
        exec(re.sub(r"(?<=steps)( ?= ?)\d+", r"\g<1>3", code), {"__name__": "docs"})
