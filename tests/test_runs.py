import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import groupdis
from groupdis._files import CONFIG, METRICS, REPORT
from groupdis.evaluation import Evaluation, write_report
from groupdis.training import runs
from tests.trainers import IMAGES, KINDS, same_weights, tiny, trained


def interrupt_at(trainer, step):
    def schedule(progress):
        if trainer.steps_done == step:
            signal.raise_signal(signal.SIGINT)
        return 1.0

    trainer.model.schedules["reconstruction"] = schedule
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_load_gives_back_the_model(kind, device, tmp_path):
    model = tiny(kind, device=device.type).fit(tmp_path, progress=False).cpu()
    loaded = groupdis.load(tmp_path)
    assert not loaded.training
    assert same_weights(model, loaded)
    images = IMAGES[:3].expand(-1, *model.image_shape)
    torch.testing.assert_close(loaded.encode(images), model.encode(images), rtol=0, atol=0)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_a_run_of_format_1_still_opens():
    folder = Path(__file__).parent / "format_1"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        model = groupdis.load(folder / name)
        codes = model.encode(IMAGES[:1, :, 8:20, 8:20].expand(-1, *model.image_shape))
        picture = (
            model.decode(*codes)
            if isinstance(codes, tuple)
            else model.decode(model.transition(codes, 1))
        )
        latent = torch.cat(codes, 1) if isinstance(codes, tuple) else codes
        assert [*latent[0].tolist(), *picture[0, 0, 5].tolist()] == pytest.approx(
            expected, abs=1e-5
        )


@pytest.mark.parametrize("name", ["aae", "thesis", "context"])
def test_an_unfinished_run_of_format_1_resumes(name, tmp_path):
    """Each was stopped at step 3 of 6, and has the codes that its release then gave."""
    folder = Path(__file__).parent / "format_1/unfinished"
    run = shutil.copytree(folder / name, tmp_path / name)
    images, before = np.load(folder / "data.npz")["images"], runs.read_tensors(run / runs.STATE)
    with pytest.warns(UserWarning, match="unfinished"):
        codes = groupdis.encode(run, images[:2])
    for code, expected in json.loads((folder / "codes.json").read_text())[name].items():
        np.testing.assert_allclose(codes[code], expected, atol=1e-5)
    arguments = json.loads((folder / "arguments.json").read_text())[name]
    # Its release took no notice of a split.
    np.savez(tmp_path / "data.npz", **np.load(folder / "data.npz"), split=["train", "test"] * 12)
    how = {"model": name, "arguments": arguments, "resume": True, "report": False}
    groupdis.train(tmp_path / "data.npz", out=run, **how)
    after = runs.read_tensors(run / runs.STATE)
    assert after.keys() >= before.keys()
    assert after["count/decoder"] == after["steps_done"] == 6
    assert groupdis.load(run).preparation.format_1


@pytest.mark.parametrize("kind", ["default", "thesis", "paper_with_a_function"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resuming_after_ctrl_c_ends_bit_for_bit(kind, precision, device, tmp_path):
    settings = {"steps": 9, "precision": precision, "device": device.type}
    with pytest.raises(KeyboardInterrupt):
        interrupt_at(tiny(kind, **settings), 3).fit(tmp_path, progress=False)
    resumed, unbroken = tiny(kind, **settings), tiny(kind, **settings)
    resumed.fit(tmp_path, resume=True, progress=False)
    assert same_weights(groupdis.load(tmp_path), unbroken.fit(progress=False))
    assert resumed.history == unbroken.history


def test_a_run_is_never_overwritten(tmp_path):
    first = tiny().fit(tmp_path, progress=False)
    with pytest.raises(FileExistsError, match="already holds a run"):
        tiny(seed=1).fit(tmp_path, progress=False)
    assert same_weights(first, groupdis.load(tmp_path))


def test_resuming_takes_more_steps_but_nothing_else(tmp_path):
    tiny().fit(tmp_path, progress=False)
    other_data = tiny()
    other_data.source.images = IMAGES.flip(0)
    changes = {
        "data": other_data,
        "seed": tiny(seed=1),
        "network": tiny("thesis"),
        "6 steps": tiny(steps=2),
    }
    for name, trainer in changes.items():
        with pytest.raises(ValueError, match=name if name != "network" else "cannot resume"):
            trainer.fit(tmp_path, resume=True, progress=False)
    longer = tiny(steps=8)
    longer.fit(tmp_path, resume=True, progress=False)
    assert longer.losses()["step"] == [6, 8]


def test_scores_last_as_long_as_the_weights_they_describe(tmp_path):
    tiny().fit(tmp_path, progress=False)
    write_report(tmp_path, Evaluation(scores={"psnr": 1.0}))
    for steps, kept in [(6, True), (7, False)]:
        tiny(steps=steps).fit(tmp_path, resume=True, progress=False)
        assert ("scores" in json.loads((tmp_path / METRICS).read_text())) == kept
        assert (tmp_path / REPORT).exists() == kept


def test_a_nan_loss_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    trainer = tiny(steps=150, checkpoint_seconds=0)
    trainer.model.schedules["reconstruction"] = lambda progress: 1 if progress < 0.5 else torch.nan
    with pytest.raises(FloatingPointError, match="'reconstruction' is not finite by step 100"):
        trainer.fit(tmp_path, progress=False)
    with pytest.warns(UserWarning, match="unfinished, at step 50 of 150"):
        assert all(weight.isfinite().all() for weight in groupdis.load(tmp_path).parameters())


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    tiny().fit(tmp_path, progress=False)

    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        runs.write_tensors(tmp_path / runs.WEIGHTS, {"other": torch.ones(1)})
    assert same_weights(trained(), groupdis.load(tmp_path))
    assert not list(tmp_path.glob("*partial"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (runs.WEIGHTS, lambda raw: raw[:-9], "model.safetensors is damaged"),
        (runs.WEIGHTS, lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum is wrong"),
        (CONFIG, lambda raw: raw[:40], "config.json is damaged"),
        (CONFIG, lambda raw: raw.replace(b'"format": 3', b'"format": 4'), "has format 4"),
        (CONFIG, lambda raw: raw.replace(b'"group_dims": 15', b'"group_dims": 9'), "disagree"),
    ],
)
def test_a_damaged_run_is_named(name, change, message, tmp_path):
    tiny().fit(tmp_path, progress=False)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        groupdis.load(tmp_path)
