"""Python's usual values, and the usual states of a process."""

import multiprocessing
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

import groupdis
from groupdis import data, evaluation, ops
from groupdis.nn import Network
from tests.test_cli import run
from tests.trainers import IMAGES, KINDS, LABELS, same_weights, tiny, trained

SMALL = IMAGES[:100, :, ::2, ::2]


def train(**how):
    return groupdis.train(SMALL, LABELS[:100], **{"steps": 3, "progress": False} | how)


def test_numpy_numbers_work_wherever_pythons_do(tmp_path):
    def made(whole, real, name):
        network = Network(np.array([4, 8]) if whole is not int else (4, 8), [whole(16)])
        return train(
            **{name: whole(n) for name, n in [("steps", 3), ("seed", 1), ("batch_size", 16)]},
            **{"image_size": whole(12), "group_dims": whole(4), "channels": whole(1)},
            learning_rate=real(2**-8),
            betas=(real(0.5), real(0.75)),
            arguments={"network": network, "loss_weights": {"contrast": real(2)}},
            out=tmp_path / name,
            report=False,
        )

    assert same_weights(made(np.int64, np.float32, "numpy"), made(int, float, "python"))
    configs = [(tmp_path / name / "config.json").read_text() for name in ("numpy", "python")]
    assert configs[0] == configs[1]
    x, ids = torch.randn(6, 4), torch.arange(6) % 2
    assert torch.equal(ops.group_mean(x, ids, np.int64(2)), ops.group_mean(x, ids, 2))


def test_every_path_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    np.savez(tmp_path / "data.npz", images=SMALL, groups=LABELS[:100])
    Image.fromarray(SMALL[0, 0].numpy()).save(tmp_path / "a.png")
    groupdis.train("~/data.npz", out="~/run", steps=2, report=False, progress=False)
    assert len(groupdis.encode("~/run", ["~/a.png"])["group"]) == 1
    evaluation.write_report("~/report", groupdis.evaluate("~/run", "~/data.npz"), run="~/run")
    run("encode", "~/run", "~/a.png", "--out=~/codes.npz")
    assert {"run", "report", "codes.npz"} < {path.name for path in tmp_path.iterdir()}
    assert not list(work.iterdir())


@pytest.mark.parametrize("kind", ["default", "context"])
def test_codes_are_contiguous_and_decode_takes_them(kind):
    model = trained(kind)
    arrays = groupdis.encode(model, IMAGES[:5])
    codes = {name: arrays[name] for name in model.code_dims}
    np.testing.assert_equal(safetensors.numpy.load(safetensors.numpy.save(codes)), codes)
    own = model.encode(IMAGES[:5].expand(-1, *model.image_shape).numpy())
    own = own if isinstance(own, tuple) else [own]
    assert all(code.is_contiguous() for code in own)
    torch.testing.assert_close(model.decode(**codes), model.decode(*own))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_outside_the_unit_range_is_refused(kind):
    trainer = tiny(kind)
    batch = trainer.feed.load(0)
    for phase in trainer.model.phases():
        with pytest.raises(ValueError, match=r"must lie in \[0, 1\], got values from -1"):
            phase(batch._replace(images=2 * batch.images.float() - 1))
    batch.images.sub_(1)
    with pytest.raises(ValueError, match="must lie in"):
        trainer.model.phases()[0](batch)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() is dtype
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "another default device": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.fixture(scope="module")
def usual():
    return groupdis.encode(train(), SMALL)


@pytest.mark.parametrize("state", STATES)
def test_the_state_of_torch_changes_nothing(state, usual, tmp_path):
    with STATES[state]():
        train(out=tmp_path, report=state in ("float64", "inference mode"))
        np.testing.assert_equal(groupdis.encode(groupdis.load(tmp_path), SMALL), usual)


def test_a_worker_of_a_pool_can_read_files(tmp_path, monkeypatch):
    for number in range(64):
        Image.new("L", (4, 4), number).save(tmp_path / f"{number:02}.png")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert data.load_images(tmp_path).images()[:, 0, 0, 0].tolist() == list(range(64))


def test_a_log_gets_a_few_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr("groupdis._progress._SECONDS_BETWEEN", 0)
    tiny(steps=200).fit()
    printed = capsys.readouterr().err
    assert "\r" not in printed
    assert 2 <= len(printed.splitlines()) <= 12
    assert "200 of 200" in printed.splitlines()[-1]
