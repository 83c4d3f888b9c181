"""No command replaces a file that groupdis did not write, leaves half of one, or a stale result."""

import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import groupdis
from groupdis import _files, recipes
from groupdis.data import Preparation
from groupdis.training import results, room
from tests.test_cli import run
from tests.trainers import IMAGES, tiny

FORMAT_1 = Path(__file__).parent / "format_1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """White ink on nothing, in 16 bits of which 12 are used, would be lost by any fixed choice."""
    root = tmp_path_factory.mktemp("photos")
    for number, image in enumerate(IMAGES[:24, 0, ::2, ::2].numpy()):
        (folder := root / "abc"[number % 3]).mkdir(exist_ok=True)
        values = np.dstack([image | 255, image]) if number % 2 else image.astype(np.uint16) * 16
        Image.fromarray(values).save(folder / f"{number:02}.png")
    return root


@pytest.fixture(scope="module")
def trained_run(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    printed = run("train", photos, "--out", out, "--steps", 2)
    assert "Groups: a, b, c." in printed
    assert "span 12 bits, from 0 to 4095; what is transparent lies on black" in printed
    return out


@pytest.fixture
def saved(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_every_route_uses_the_runs_preparation(saved, photos, tmp_path):
    model, dark = groupdis.load(saved), np.full((1, 1, 14, 14), 800, np.uint16)
    assert model.preparation == Preparation(1, 14, 14, bits=12, background="black")
    expected = model.encode(torch.full((1, 1, 14, 14), 50, dtype=torch.uint8)).group
    for given in (model, saved):
        np.testing.assert_allclose(groupdis.encode(given, dark)["group"], expected, atol=1e-6)
    with pytest.raises(ValueError, match="like=model"):
        groupdis.encode(model, groupdis.load_images(dark))
    assert "What the model sees" in (saved / "report.html").read_text()
    assert {*saved.glob("*.png")} < {*results.report_files(saved)}

    run("export", saved, "--out", tmp_path)
    assert _files.is_ours(tmp_path / "decoder.onnx")
    notes = {p.key: p.value for p in onnx.load(tmp_path / "encoder.onnx").metadata_props}
    assert Preparation(**json.loads(notes["preparation"])) == model.preparation


@pytest.mark.parametrize(
    ("command", "out", "name"),
    [
        *(("train", "", name) for name in ("config.json", "metrics.json", "swap_grid.png")),
        *(("evaluate", "", name) for name in ("metrics.json", "report.html", "losses.png")),
        *(("encode", name, name) for name in ("codes.csv", "codes.npz")),
        *(("swap", name, name) for name in ("grid.png", "grid.jpg")),
        ("export", "", "decoder.onnx"),
    ],
)
def test_a_users_file_is_replaced_only_when_asked(command, out, name, saved, photos, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / name).write_text('{"losses": {"step": [1]}, "model": "groupdis"}')
    inputs = {"train": [photos], "swap": [saved, photos / "a/00.png"], "export": [saved]}
    arguments = [command, *inputs.get(command, [saved, photos]), "--out", folder / out]
    before = contents(folder)
    assert f"{name} exists, and groupdis did not write it" in run(*arguments, status=1)
    assert contents(folder) == before
    if command in ("encode", "swap") or (command, name) == ("evaluate", "metrics.json"):
        run(*arguments, "--overwrite")
        assert contents(folder)[folder / name] != before[folder / name]
        run(*arguments)  # now it is ours


def test_codes_that_a_user_has_saved_or_added_to_are_theirs(saved, photos, tmp_path):
    np.savez(tmp_path / "a.npz", **groupdis.encode(saved, photos))
    run("encode", saved, photos, "--out", tmp_path / "a.csv")
    (tmp_path / "a.csv").write_bytes((tmp_path / "a.csv").read_bytes().replace(b"\r", b',"x"\r'))
    for name in ("a.npz", "a.csv"):
        assert "did not write" in run("encode", saved, photos, "--out", tmp_path / name, status=1)
    with pytest.warns(UserWarning, match="a picture that groupdis drew"):
        groupdis.load_images(saved / "swap_grid.png")
    flags = "--out", saved, "--resume", "--fit", "pad"
    assert "its fit was auto and is now pad" in run("train", photos, *flags, status=1)


def test_a_full_disk_keeps_the_old_file(saved, photos, tmp_path, monkeypatch):
    arguments = "swap", saved, photos / "a/00.png", photos / "b/01.png", "--out", tmp_path / "a.png"
    run(*arguments)
    before = contents(tmp_path)

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert "a.png" in run(*arguments[:3], *arguments[4:], status=1)
    assert contents(tmp_path) == before


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (target := tmp_path / "a.json").write_bytes(_files.signed_json({}))
    target.chmod(0o600)
    (link := tmp_path / "b.json").symlink_to(target)
    _files.write_files({link: _files.signed_json({"new": 1})})
    assert link.is_symlink()
    assert "new" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_second_writer_is_refused_while_a_run_trains(tmp_path):
    errors = []

    def second():
        try:
            tiny(steps=300).fit(tmp_path, resume=True, progress=False)
        except BlockingIOError as error:
            errors.append(str(error))

    def meanwhile(step, losses):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    tiny().fit(tmp_path, progress=False, on_log=meanwhile)
    assert errors == [f"{tmp_path} is in use: another process is writing to it"]
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["steps"] == 6
    assert not list(tmp_path.glob(".*"))


def test_resuming_leaves_no_result_of_the_old_weights(saved, photos):
    run("evaluate", saved, photos)
    (saved / "notes.png").write_text("mine")
    run("train", photos, "--out", saved, "--resume", "--steps", 3, "--no-report")
    left = {path.name for path in saved.rglob("*") if path.suffix != ".safetensors"}
    assert left == {"config.json", "metrics.json", "notes.png"}
    assert "scores" not in json.loads((saved / "metrics.json").read_text())


def test_an_unsigned_report_of_format_1_is_known_by_its_page(saved):
    signed, unsigned = (saved / "losses.png").read_bytes(), FORMAT_1 / "group/metrics.json"
    Image.open(saved / "losses.png").save(saved / "losses.png")
    assert not _files.is_ours(saved / "losses.png")
    page = (saved / "report.html").read_bytes()
    old, new = map(_files.base64.b64encode, (signed, (saved / "losses.png").read_bytes()))
    (saved / "report.html").write_bytes(page.replace(old, new))
    assert _files.is_ours(saved / "losses.png")
    assert _files.is_ours(unsigned)
    assert groupdis.load(unsigned.parent).preparation == Preparation.of_format_1((3, 12, 12))


def test_results_inside_the_data_never_become_data(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    assert "holds images of" in run("train", data, "--out", data / "a", status=1)
    run("train", data, "--out", data, "--steps", 2)
    assert groupdis.load_images(data).paths == groupdis.load_images(photos).paths


@pytest.mark.parametrize(
    "flags", [("--image-size", 1024), ("--instance-dims", 10**7), ("--batch-size", 10**6)]
)
def test_what_cannot_fit_is_refused_before_any_work(flags, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda device: 10**9)
    monkeypatch.setattr(Preparation, "apply", None)
    model = "context" if flags[0] == "--batch-size" else "aae"
    printed = run("train", photos, "--out", tmp_path / "run", "--model", model, *flags, status=1)
    assert "and 1.0 GB is free" in printed
    assert "--image-size, --batch-size, --width or the codes' sizes" in printed
    assert not list(tmp_path.iterdir())


def test_the_room_that_the_swapper_takes_later_is_counted(monkeypatch):
    """Its fit was seen to hold 17 MB for each such image, and a step 5 MB."""
    monkeypatch.setattr(room, "free_bytes", lambda device: 160 * 10**6)
    data = torch.zeros(64, 1, 256, 256, dtype=torch.uint8), torch.arange(64) % 8
    how = {"batch_size": 12, "members": 4, "device": "cpu"}
    recipes.plan("aae", *data, {"fit_swapper": False}, **how).require_room()
    with pytest.raises(MemoryError, match="GB is free"):
        recipes.plan("aae", *data, **how).require_room()


def test_a_run_that_never_made_a_step_does_not_block_its_folder(tmp_path):
    trainer = tiny()
    trainer.model.schedules["reconstruction"] = lambda _: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(MemoryError, match=r"memory ran out. Lower --image-size"):
        trainer.fit(tmp_path, progress=False)
    assert (tmp_path / "config.json").exists()
    recipes.vae(IMAGES, steps=1).fit(tmp_path, progress=False)
    assert isinstance(groupdis.load(tmp_path), groupdis.VAE)
