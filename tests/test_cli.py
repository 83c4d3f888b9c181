import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import groupdis
from groupdis import ops, reference
from groupdis.cli import main
from groupdis.evaluation.verdicts import Verdict
from groupdis.export import export_onnx
from groupdis.maps import Fitting
from tests.trainers import IMAGES, LABELS, trained

NAMES = ["=1+1", "<b>", "Zoë B", "007", "7"]


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for digit, name in enumerate(NAMES):
        (root / name).mkdir()
        for number, image in enumerate(IMAGES[digit == LABELS][:12]):
            picture = Image.fromarray(image[0].numpy()).resize((37 + number % 2, 53))
            picture.save(root / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def saved(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    printed = run(
        "train", photos, "--out", out, "--steps", 50, "--image-size", "17x12", "--tensorboard"
    )
    assert "60 images in 5 groups, as grey of height 17 and width 12" in printed
    return out


def test_a_run_has_a_self_contained_report_and_a_log(saved):
    page = (saved / "report.html").read_text()
    assert page.index("Not measured") < page.index("<h2>Scores")
    sources = re.findall(r'(?:src|href)="(.{5})', page)
    assert len(sources) >= 8
    assert set(sources) == {"data:"}
    assert list((saved / "tensorboard").glob("events.*"))


def test_encode_gives_an_image_one_code_however_it_is_asked(saved, photos, tmp_path):
    run("encode", saved, photos, "--out", tmp_path / "all.npz")
    run("encode", saved, photos, "--out", tmp_path / "all.csv")
    run("encode", saved, photos / "7/3.png", "--out", tmp_path / "one.npz")
    every, one = np.load(tmp_path / "all.npz"), np.load(tmp_path / "one.npz")
    row = every["paths"].tolist().index("7/3.png")
    for code in ("instance", "group"):
        np.testing.assert_allclose(one[code][0], every[code][row], atol=1e-5)
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert [float(cells["group_0"]) for cells in rows] == every["group"][:, 0].tolist()
    assert not any(cell.startswith("=") for cells in rows for cell in cells.values())


def test_swap_and_evaluate(saved, photos, tmp_path):
    run("swap", saved, photos / "7/3.png", photos / "007/0.png", "--out", tmp_path / "grid.png")
    assert Image.open(tmp_path / "grid.png").size == (3 * 28, 3 * 38)
    assert "reconstruction PSNR" in run("evaluate", saved, photos, "--out", tmp_path)
    again, first = (json.loads((at / "metrics.json").read_text()) for at in (tmp_path, saved))
    assert again["scores"] == pytest.approx(first["scores"])


def test_evaluate_scores_only_unseen_images_and_keeps_the_first_report(saved, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "more")
    shutil.copytree(saved, tmp_path / "more/runs/first")  # its figures are no data
    (tmp_path / "more/!new").mkdir()
    for number in range(9):
        Image.effect_noise((37, 53), 50).save(tmp_path / f"more/!new/{number}.png")
    before = (saved / "report.html").read_bytes()
    assert "fitted on 50 images and scored on 19" in run("evaluate", saved, tmp_path / "more")
    assert (saved / "report.html").read_bytes() == before
    assert "Losses" in (saved / "evaluation-1/report.html").read_text()


def test_using_a_run_warns_if_it_failed(saved, photos, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "run", ignore=shutil.ignore_patterns("evaluation-*"))
    encode = ["encode", copy, photos / "7/3.png", "--out", tmp_path / "codes.npz"]
    assert "Warning" not in run(*encode)
    metrics = json.loads((copy / "metrics.json").read_text())
    # As version 0.1.0 saved it.
    metrics["verdicts"] = {"group_in_instance": {"result": "fail", "reason": "It leaks."}}
    (copy / "evaluation-1").mkdir()
    (copy / "evaluation-1/metrics.json").write_text(json.dumps(metrics))
    assert "failed its evaluation. It leaks." in run(*encode)
    (copy / "metrics.json").write_text(json.dumps({"losses": {"step": [99]}}))  # it was resumed
    assert "Warning" not in run(*encode)
    (copy / "metrics.json").write_text(json.dumps(metrics))
    assert "It leaks." in run("swap", copy, photos / "7/3.png", "--out", tmp_path / "grid.png")
    with pytest.warns(UserWarning, match="It leaks."):
        groupdis.encode(copy, photos / "7/3.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("groupdis.export.export_onnx", lambda model, out, overwrite: [out])
        assert "It leaks." in run("export", copy, "--out", tmp_path)


def test_check_sets_the_exit_status_and_angles_stay_circular(tmp_path):
    def turntable(name, objects):
        """Noise in front of a background that tells the objects apart."""
        groups, angles = np.repeat(objects, 100), np.arange(100 * len(objects)) * 30 % 360
        pixels = np.random.default_rng(objects).random((len(groups), 4, 4)) / 4
        pixels += (groups % 4 / 4)[:, None, None]
        np.savez(tmp_path / name, images=pixels, groups=groups, Yaw=angles)
        return tmp_path / name

    out = tmp_path / "run"
    flags = ["--out", out, "--steps", 2, "--no-report", "--circular"]
    data = turntable("old.npz", [0, 1])
    assert "cannot be circular" in run("train", data, *flags, "pitch", status=1)
    run("train", data, *flags, "Yaw=360")
    new = turntable("new.npz", [4, 5, 6, 7])
    printed = run("evaluate", out, new, "--check", status=3)  # an untrained encoder leaks
    assert "FAIL. On unseen groups" in printed
    assert "from 400 images" in printed
    assert "Yaw from instance code (R², keep)" in printed
    assert re.search("PCA with as many dimensions, dB +[0-9]", printed)
    found = groupdis.evaluation.Evaluation({"group_in_instance": Verdict("pass", "")})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groupdis, "evaluate", lambda *_, **__: found, raising=False)
        run("evaluate", out, new, "--check")
        found.verdicts["instance_in_group"] = Verdict("fail", "")
        run("evaluate", out, new)


@pytest.mark.parametrize("model", ["mlvae", "context"])
def test_the_other_models(model, tmp_path):
    groups = {} if model == "context" else {"groups": LABELS}
    np.savez(tmp_path / "data.npz", images=IMAGES[:, 0, ::2, ::2], **groups)
    run("train", tmp_path / "data.npz", "--out", tmp_path / "run", "--model", model, "--steps", 2)
    run("encode", tmp_path / "run", tmp_path / "data.npz", "--out", tmp_path / "codes.npz")
    codes = np.load(tmp_path / "codes.npz")
    assert codes["z" if model == "context" else "group"].shape[0] == len(IMAGES)


@pytest.mark.parametrize("kind", ["default", "context", "with maps"])
def test_onnx_files_agree_with_the_model(kind, tmp_path):
    if kind == "with maps":
        model, latent = trained(), torch.randn(99, 30).exp()
        wanted = dict.fromkeys(["mask", "flow", "snap"], True)
        model.maps.fit(
            Fitting(lambda count: (latent, latent), 7, 99, (latent[0], latent[1])), wanted
        )
    else:
        model = trained(kind)
    encoder, decoder, *_ = map(onnxruntime.InferenceSession, export_onnx(model, tmp_path))
    for count in (1, 7):
        images = (IMAGES[:count] / 255).expand(-1, *model.image_shape)
        expected = model.encode(images)
        expected = expected if isinstance(expected, tuple) else [expected]
        codes = encoder.run(None, {"images": images.numpy()})
        np.testing.assert_allclose(np.hstack(codes), torch.cat(expected, 1), atol=1e-4)
        (made,) = decoder.run(None, dict(zip(model.code_dims, codes, strict=True)))
        np.testing.assert_allclose(made, model.decode(*expected), atol=1e-4)


def test_doctor_passes_and_catches_a_wrong_kernel(monkeypatch):
    assert "Every kernel agrees" in run("doctor")
    monkeypatch.setattr(reference, "generator_loss", lambda x: ops.discriminator_loss(x, x))
    assert re.search("FAILED +cpu +generator_loss", run("doctor", status=1))


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "groupdis", "train", "--help"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=groupdis.__path__[0] + "/.."
    )
    assert "--image-size" in result.stdout
    assert "torch" not in result.stderr


def archive(images=None, groups=(0, 0, 1, 1)):
    def write(root):
        pixels = np.zeros((4, 8, 8)) + (0 if images is None else images)
        np.savez(root / "data.npz", images=pixels, groups=groups)
        return root / "data.npz"

    return write


def files(**contents):
    def write(root):
        for name in ("a/0.png", "a/1.png", "b/0.png", "b/1.png"):
            (root / name).parent.mkdir(exist_ok=True)
            Image.effect_noise((30, 30), 50).save(root / name)
        if "csv" in contents:
            (root / "list.csv").write_text(contents["csv"])
            return root / "list.csv"
        contents["change"](root / "b/1.png")
        return root

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (files(change=lambda path: path.write_bytes(path.read_bytes()[:300])), "1.png.*truncated"),
        (files(change=lambda path: path.write_text("<html>")), "1.png is damaged"),
        (files(change=Image.new("1", (9000, 9000)).save), "1.png has more than the limit"),
        (files(change=lambda path: path.rename(path.parents[1] / "x.png")), "x.png is in no group"),
        (files(csv="file,group\na/0.png,a"), "no column called 'path'"),
        (files(csv="path,person\na/0.png,a"), "'group' column"),
        (files(csv="path,group\na/9.png,a"), "a/9.png: No such file"),
        (lambda root: root, "has no PNG"),
        (lambda root: root / "missing", "missing does not exist"),
        (archive(groups=[3] * 4), "data.npz is in one group"),
        (archive(groups=range(4)), "every group in .*data.npz has one image"),
        (archive(groups=[0, 1]), "4 images but 2 of 'groups'"),
        (archive(np.nan), "data.npz: some pixels are NaN"),
        (archive(255), "data.npz: .* from 255 to 255"),
        (archive(-1), "data.npz: .* from -1"),
    ],
)
def test_bad_input_gets_one_message_before_any_training(write, message, tmp_path):
    (tmp_path / "data").mkdir()
    printed = run("train", write(tmp_path / "data"), "--out", tmp_path / "run", status=1)
    assert re.fullmatch(f"Error: .*{message}.*\n", printed)
    assert not (tmp_path / "run").exists()


def test_resuming_with_other_settings_is_refused(saved, photos):
    assert "already holds a run" in run("train", photos, "--out", saved, status=1)
    refused = run("train", photos, "--out", saved, "--resume", "--group-dims", 3, status=1)
    assert "group_dims was 16 and is now 3" in refused
