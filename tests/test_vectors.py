"""Feature vectors in place of images."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.utils.data import TensorDataset

import groupdis
from examples import pretrained_features
from groupdis import METHODS
from tests.test_cli import run
from tests.test_own_networks import assert_onnx_agrees

generator = np.random.default_rng(0)
GROUPS, POSE = np.arange(1200) // 12, generator.normal(size=(1200, 2))
CAUSES = np.hstack([POSE, generator.normal(size=(100, 2))[GROUPS]])
# Columns of very different ranges, and a constant one.
UNITS = np.append(10.0 ** generator.integers(-4, 5, 19), 0)
VECTORS = (CAUSES @ generator.normal(size=(4, 20)) + 50) * UNITS + 7 * (UNITS == 0)


def test_vectors_of_any_range_are_separated_and_come_back(tmp_path):
    np.savez(tmp_path / "data.npz", vectors=VECTORS, groups=GROUPS, pose=POSE)
    printed = run("train", tmp_path / "data.npz", "--out", tmp_path / "run", "--steps", 800)
    assert "1,200 vectors in 100 groups, of 20 values each" in printed
    scores = json.loads((tmp_path / "run/metrics.json").read_text())["scores"]
    assert scores["pose_from_instance"] > 0.9
    assert scores["within_group_share_group"] < 0.05
    assert scores["fellow_swap_explained"] > 0.9 > scores["stranger_swap_explained"]

    run("encode", tmp_path / "run", tmp_path / "data.npz", "--out", tmp_path / "codes.npz")
    codes, model = np.load(tmp_path / "codes.npz"), groupdis.load(tmp_path / "run")
    errors = (model.decode(codes["instance"], codes["group"]).numpy() - VECTORS).std(0)
    assert (errors <= 0.3 * VECTORS.std(0)).all()
    assert_onnx_agrees(model, VECTORS[:3].astype(np.float32), tmp_path)
    with pytest.raises(ValueError, match=r"takes vectors of shape \(20,\), got 5 images"):
        groupdis.encode(model, np.zeros((5, 8, 8)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_method_that_needs_no_warp_takes_them(method, precision, device):
    how = {"model": method, "steps": 3, "precision": precision, "device": device.type}
    if METHODS[method].batches == "actions":
        with pytest.raises(ValueError, match="cannot be used on vectors"):
            groupdis.train(VECTORS, GROUPS, **how)
        return
    model = groupdis.train(TensorDataset(torch.tensor(VECTORS), torch.tensor(GROUPS)), **how)
    codes = groupdis.encode(model, VECTORS)
    made = model.decode(*(codes[name] for name in model.code_dims)).cpu().numpy()
    np.testing.assert_allclose(made.mean(0), VECTORS.mean(0), rtol=0.1)


@pytest.mark.parametrize(
    ("vectors", "how", "message"),
    [
        (np.where(np.arange(1200)[:, None] == 5, np.nan, VECTORS), {}, "vector 5 holds NaN"),
        (VECTORS * 1e40, {}, "beyond float32"),
        (VECTORS.astype(int), {}, "must hold floats"),
        (VECTORS * 0, {}, "vectors are alike"),
        (VECTORS, {"image_size": 8}, "have no height"),
        (VECTORS, {"arguments": {"likelihood": "bernoulli"}}, "likelihood must be"),
    ],
)
def test_bad_vectors_are_named(vectors, how, message):
    with pytest.raises(ValueError, match=message):
        groupdis.train(vectors, GROUPS, **how)


def test_the_examples_linear_erasure_gives_all_groups_one_mean():
    few = groupdis.load_images(CAUSES[:36] @ generator.normal(size=(4, 4)), GROUPS[:36])
    left = pretrained_features.erased(few, few.images()).view(3, 12, 4)
    torch.testing.assert_close(left.mean(1), few.images().mean(0).expand(3, 4), atol=1e-4, rtol=0)
    assert torch.linalg.matrix_rank(left.flatten(0, 1) - left.mean((0, 1)), atol=1e-3) == 2


def test_the_example_compares_three_kinds_of_features(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained_features, "Pretrained", lambda name: torch.nn.Flatten())
    for name, rows in [("train", slice(300)), ("test", slice(300, 420))]:
        images = generator.random((1200, 4, 4))[rows]
        np.savez(
            tmp_path / name, images=images, groups=GROUPS[rows], view=np.arange(1200)[rows] % 3
        )
    files = [str(tmp_path / f"{name}.npz") for name in ("train", "test")]
    printed = CliRunner().invoke(pretrained_features.main, [*files, "--steps=2"]).output
    assert "| features | view_from_instance | group_from_instance |" in printed
    assert all(f"| {name} | 0." in printed for name in ("raw", "LEACE", "groupdis"))
