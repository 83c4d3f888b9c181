"""Users' own encoders and decoders, and pretrained ones."""

import copy
import itertools
import random

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.models import resnet18

import groupdis
from groupdis import METHODS, GroupAAE, recipes
from groupdis.export import export_onnx
from groupdis.nn.graph import WARMUP_STEPS, Inspector
from tests.test_cli import run
from tests.test_runs import interrupt_at
from tests.trainers import IMAGES, LABELS, same_weights, tiny

CALLS = itertools.count()
SMALL, GROUPS = IMAGES[:60, :, ::2, ::2], LABELS[:60] % 5


def encoder():
    layers = nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 12), nn.BatchNorm1d(12))


def decoder():
    return nn.Sequential(nn.Linear(32, 196), nn.BatchNorm1d(196), nn.Unflatten(1, (1, 14, 14)))


def train(**how):
    usual = {"steps": 3, "progress": False, "report": False, "device": "cpu"}
    return groupdis.train(SMALL, GROUPS, **usual | how)


def assert_onnx_agrees(model, images, folder):
    encode, decode, *_ = map(onnxruntime.InferenceSession, export_onnx(model, folder))
    codes, expected = encode.run(None, {encode.get_inputs()[0].name: images}), model.encode(images)
    np.testing.assert_allclose(np.hstack(codes), torch.cat(expected, 1), atol=2e-4)
    (made,) = decode.run(None, dict(zip(model.code_dims, codes, strict=True)))
    np.testing.assert_allclose(made, model.decode(*expected), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("precision", "frozen"), [("fp32", False), ("bf16", False), ("bf16", True)]
)
def test_every_model_trains_saves_and_loads_them(method, precision, frozen, device, tmp_path):
    own = {"encoder": encoder().requires_grad_(not frozen), "decoder": decoder()}
    before = copy.deepcopy(own)
    model = train(model=method, precision=precision, device=device.type, out=tmp_path, **own).cpu()
    assert same_weights(own["encoder"], before["encoder"]) == frozen
    assert not same_weights(own["decoder"], before["decoder"])
    loaded = groupdis.load(tmp_path, encoder=encoder(), decoder=decoder())
    assert same_weights(loaded, model)
    state = copy.deepcopy(model.train())
    torch.testing.assert_close(model.encode(SMALL[:1]), loaded.encode(SMALL[:1]), rtol=0, atol=0)
    assert same_weights(model, state), "encoding changed BatchNorm's statistics"


def test_an_encoder_that_works_in_place_changes_nobodys_images():
    model = GroupAAE((1, 14, 14), encoder=nn.Sequential(nn.Threshold(2, -5, True), nn.Flatten()))
    images = SMALL / 255
    model.encode(images)
    assert model.phases()[0](groupdis.data.GroupBatch(images, GROUPS))["reconstruction"] > 0
    assert torch.equal(images, SMALL / 255)


def test_a_frozen_part_stays_as_it_is():
    own = encoder()
    own[:2].requires_grad_(False)
    before = copy.deepcopy(own)
    train(encoder=own)
    assert same_weights(own[:2], before[:2])
    assert own[6].running_mean.any()


@pytest.mark.parametrize("part", ["encoder", "encoder.convs.0", "decoder.mlp.1", "adversary"])
@pytest.mark.parametrize("kind", ["default", "plain"])
def test_a_frozen_built_in_part_stays_as_it_is_in_bf16(kind, part):
    trainer = tiny(kind)
    if "convs" in part and kind == "plain":
        part = "encoder.mlp.0"
    frozen = trainer.model.get_submodule(part).requires_grad_(False)
    before, settings = copy.deepcopy(frozen), tiny(kind, precision="bf16").settings
    groupdis.Trainer(trainer.model, trainer.source, settings).fit(progress=False)
    assert same_weights(frozen, before)


@pytest.mark.parametrize("frozen", [False, True])
def test_resuming_ends_bit_for_bit(frozen, tmp_path):
    start = encoder().requires_grad_(not frozen), decoder()

    def trainer():
        own = dict(zip(("encoder", "decoder"), copy.deepcopy(start), strict=True))
        return recipes.grouped(SMALL, GROUPS, model=own, steps=6, device="cpu")

    with pytest.raises(KeyboardInterrupt):
        interrupt_at(trainer(), 2).fit(tmp_path, progress=False)
    resumed = trainer().fit(tmp_path, resume=True, progress=False)
    assert same_weights(resumed, trainer().fit(progress=False))


def test_a_frozen_encoders_features_are_computed_once_and_change_nothing(monkeypatch):
    own, seen = encoder().requires_grad_(False), []
    own.register_forward_hook(lambda module, inputs, out: seen.append(len(out)))
    once = train(encoder=own, hold_out="none", steps=20)
    assert sum(seen) == 2 + len(SMALL)  # two blanks tell how many features it gives
    monkeypatch.setattr(GroupAAE, "changes_images", True)
    each_step = train(encoder=own, hold_out="none", steps=20)
    assert sum(seen) > 20 * 40
    torch.testing.assert_close(once.encode(SMALL), each_step.encode(SMALL), atol=1e-3, rtol=0)


def test_a_stock_resnet_trains_and_exports(tmp_path):
    colour = SMALL.expand(-1, 3, -1, -1).clone()
    colour[:, 0] //= 2
    how = {"steps": 2, "batch_size": 8, "report": False, "progress": False, "device": "cpu"}
    model = groupdis.train(colour, GROUPS, encoder=resnet18(num_classes=20), **how)
    assert_onnx_agrees(model, (colour[:3] / 255).numpy(), tmp_path)


def test_a_report_and_onnx_files_with_both_networks(tmp_path):
    model = train(encoder=encoder(), decoder=decoder(), out=tmp_path, report=True)
    assert (tmp_path / "swap_grid.png").exists()
    assert_onnx_agrees(model, (SMALL[:3] / 255).numpy(), tmp_path)
    with pytest.raises(ValueError, match=r"a Sequential.*groupdis.load\(run, encoder=module\)"):
        groupdis.load(tmp_path)
    with pytest.raises(ValueError, match=r"this encoder differs from that of .*, in 6\."):
        groupdis.load(tmp_path, encoder=encoder()[:-1], decoder=decoder())


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"encoder": nn.Conv2d(3, 4, 3)}, r"cannot take inputs of shape \(N, 1, 14, 14\)"),
        ({"encoder": nn.AdaptiveMaxPool2d(1, return_indices=True)}, "must return one tensor"),
        ({"decoder": nn.Linear(32, 196)}, r"shape \(1, 14, 14\), got \(196,\)"),
        ({"decoder": torch.relu}, "must be an nn.Module"),
    ],
)
def test_an_unsuitable_network_is_refused(own, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GroupAAE((1, 14, 14), **own)


def test_calling_a_model_encodes_with_gradients():
    model = GroupAAE((1, 14, 14), encoder=encoder()).eval()
    codes = model(SMALL[:4])
    torch.testing.assert_close(codes, model.encode(SMALL[:4]))
    swapped = model.decode(codes.instance, codes.group[:1])
    torch.testing.assert_close(model.swap(SMALL[:4], SMALL[:1]), swapped)
    codes.group.sum().backward()
    assert model.encoder.module[0].weight.grad.any()


@pytest.mark.parametrize(
    ("forward", "obstacle"),
    [
        (lambda x: x[torch.arange(2)] * torch.rand(()), ""),
        (lambda x: x * x.sum().item(), "waits for the device"),
        (lambda x: x[x > 0], "waits for the device"),
        (lambda x: x if random.random() < 2 else -x, "random numbers on the host"),
        (lambda x: x if np.random.rand() < 2 else -x, "random numbers on the host"),
        (lambda x: x * next(CALLS), "differ from step to step"),
        (lambda x: x.to("meta"), "not on the device"),
    ],
)
def test_what_a_graph_could_not_repeat_is_noticed(forward, obstacle):
    inspector, x = Inspector(torch.device("cpu")), torch.ones(2)
    for _ in range(WARMUP_STEPS):
        with inspector:
            forward(x)
    assert obstacle in inspector.obstacle
    assert bool(obstacle) == bool(inspector.obstacle)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_ordinary_network_is_no_obstacle_to_a_graph(precision):
    own = {"encoder": encoder(), "decoder": decoder()}
    trainer = recipes.grouped(SMALL, GROUPS, model=own, device="cpu", precision=precision)
    inspector = Inspector(trainer.device)
    with trainer.running():
        for step in range(WARMUP_STEPS):
            trainer.feed.load(step)
            with inspector:
                trainer._update()
    assert not inspector.obstacle


def test_a_pretrained_encoder_is_frozen_and_its_run_opens_by_itself(tmp_path, monkeypatch):
    timm, downloads = pytest.importorskip("timm"), []
    create = timm.create_model

    def without_download(name, pretrained, **how):
        downloads.append(pretrained)
        return create(name, **how)

    monkeypatch.setattr(timm, "create_model", without_download)
    np.savez(tmp_path / "data.npz", images=SMALL[:20], groups=GROUPS[:20])
    flags = (
        "train",
        tmp_path / "data.npz",
        "--steps",
        2,
        "--no-report",
        "--batch-size",
        8,
        "--encoder",
    )
    printed = run(*flags, "timm/test_resnet.r160_in1k", "--out", tmp_path / "run")
    assert "encoder test_resnet.r160_in1k (frozen)" in printed
    model, seen = groupdis.load(tmp_path / "run"), []
    assert downloads == [True, False]
    with model.encoder.module.network.register_forward_pre_hook(lambda _, x: seen.extend(x)):
        model.encode(torch.ones(1, 1, 14, 14))
    torch.testing.assert_close(seen[0], torch.ones(1, 3, 160, 160))  # its mean and std are 0.5
    assert_onnx_agrees(model, (SMALL[:2] / 255).numpy(), tmp_path)

    run(*flags[:-1], "--init", tmp_path / "run", "--train-encoder", "--out", tmp_path / "tuned")
    tuned = groupdis.load(tmp_path / "tuned").encoder.module.network.conv1[0].weight
    moved = (tuned - model.encoder.module.network.conv1[0].weight).abs().max()
    assert 0 < moved < 1e-5  # two steps of a warm-up, at a share of the rate
    assert "timm cannot give" in run(*flags, "no such", "--out", tmp_path / "none", status=1)
