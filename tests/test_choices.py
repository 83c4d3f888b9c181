"""Every automatic choice is made by its rule, is shown, and can be overruled; and daily options."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import groupdis
from groupdis import METHODS, GroupAAE, Method, PlainAAE, ThesisAAE, data, maps, recipes
from groupdis.maps import flow
from groupdis.models import GroupModel, phase
from groupdis.models.group_aae import FLOW
from groupdis.nn import GaussianPrior
from groupdis.training import runs
from tests.test_cli import run
from tests.trainers import IMAGES, LABELS, same_weights, tiny, trained

SMALL = IMAGES[:, :, ::4, ::4]


def noise(count):
    return torch.randint(256, (count, 1, 4, 4), dtype=torch.uint8)


def train(images=SMALL, groups=LABELS, **how):
    return groupdis.train(images, groups, **{"steps": 3, "progress": False, "report": False} | how)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.npz"
    np.savez(path, images=SMALL, groups=LABELS)
    return path


@pytest.mark.parametrize(
    ("images", "groups", "asked", "augmented"),
    [
        (4999, 99, None, True),
        (5000, 99, None, False),
        (4999, 999, None, True),
        (4999, 99, False, False),
        (5000, 99, True, True),
    ],
)
def test_few_images_are_augmented(images, groups, asked, augmented):
    trainer = recipes.grouped(noise(images), torch.arange(images) % groups, augment=asked)
    assert (trainer.source.plan(1, torch.Generator()).maps is not None) == augmented
    assert trainer.model.choices["augment"][0] == ("on" if augmented else "off")


def test_groups_get_their_own_warps_but_a_batch_is_mirrored_as_one():
    source = data.GroupedImages(IMAGES, LABELS, 6, 3, vary=True)
    warps = source.plan(200, torch.Generator().manual_seed(0)).maps.unflatten(1, (6, 3))
    assert (warps == warps[:, :, :1]).all()
    assert (warps[:, 0] != warps[:, 1]).all()
    mirrored = (warps[..., :2].det() < 0).flatten(1)
    assert (mirrored == mirrored[:, :1]).all()
    assert 80 < mirrored[:, 0].sum() < 120


@pytest.mark.parametrize(("images", "steps"), [(12_000, 4000), (30_000, 10_000), (90_000, 20_000)])
def test_more_images_get_more_steps(images, steps):
    assert recipes.plan("aae", noise(images), torch.arange(images) % 99).settings.steps == steps


@pytest.mark.parametrize(
    ("images", "leak", "noise", "suits"),
    [
        (5000, 0.6, 0.1, True),
        (4999, 2, 0.1, False),
        (5000, 0.1, 0.1, False),
        (5000, 2, 1.4, False),
        (5000, 2, 9, False),
    ],
)
def test_a_flow_suits_a_stubborn_leak_of_a_clear_group(images, leak, noise, suits):
    def draw(count):
        traits = torch.randn(count, 2)
        own = torch.cat([torch.randn(count, 2) + leak * traits, traits], dim=1)
        return own, own + noise * torch.randn(count, 4)

    assert flow.Flow(2, 2, FLOW).suits(maps.Fitting(draw, 1, images))[0] == suits


@pytest.mark.parametrize(
    ("groups", "flow", "light"), [(10, None, True), (11, None, False), (10, False, False)]
)
def test_the_discrepancy_yields_to_a_flow_in_large_groups(groups, flow, light):
    source = data.GroupedImages(noise(5000), torch.arange(5000) % groups)
    model = GroupAAE((1, 4, 4), network={"hidden": [8]}, fit_flow=flow)
    batch = data.Feed(source).load(0)
    full = model.phases()[0](batch)["discrepancy"]
    model.begin(source)
    share = (model.phases()[0](batch)["discrepancy"] / full).item()
    assert share == pytest.approx(0.025 if light else 1)
    assert model.choices["pressure"][0] == ("light" if light else "full")


@pytest.mark.parametrize(
    ("step", "chance", "share"), [(50, 0.15, 0.25), (50, 0.7, 1), (10, 0.15, 0.5)]
)
def test_the_pressure_eases_where_an_image_hardly_shows_its_group(step, chance, share):
    """At step 10 the rising weights are half way up, and the group code is given time."""
    trainer = recipes.grouped(noise(64), torch.arange(64) % 8, steps=100, device="cpu")
    model, trainer.steps_done = trainer.model, step
    trainer.history = [[step, *(-math.log(chance) * (n == "contrast") for n in model.loss_weights)]]
    with trainer.running() as make_step:
        make_step()
    for name in ("spread", "discrepancy", "leak"):
        assert model.weights_of([name])[0].item() == pytest.approx(share * model.loss_weights[name])
    assert model.contrast_weight.item() == pytest.approx(40 if step == 10 else 40 * share)
    assert ("easing" in model.choices) == (share == 0.25)
    model.set_progress(0.5)
    assert model.contrast_weight == 40


def test_the_mask_keeps_a_wide_group_dimension_however_noisy():
    mask, signal = maps.Mask(2, 3), torch.tensor([1, 0.5, 1, 0.5, 0.01])
    noise = torch.tensor([0.01, 1, 0.01, 1, 1])
    for _ in range(400):
        mask.observe(signal.sqrt() * torch.randn(256, 5), noise.log().expand(256, 5))
    mask.fit(None)
    assert mask.kept.tolist() == [1, 0, 1, 1, 0]


def test_snapping_suits_thin_codes_and_takes_a_new_groups_offset_out():
    def job(codes):
        def draw(count):
            return (torch.cat([codes(count), torch.zeros(count, 1)], dim=1),) * 2

        return maps.Fitting(draw, 1, 9999, (torch.ones(13), noise))

    def ring(count):
        angles = 7 * torch.rand(count, 1)
        return torch.cat([angles.cos(), angles.sin(), 0.01 * torch.randn(count, 10)], dim=1)

    snap, noise = maps.Snap(12), torch.full((13,), 0.005)
    assert not snap.suits(job(lambda count: torch.randn(count, 12)))[0]
    assert snap.suits(job(ring))[0]
    snap.fit(job(ring))
    poses, group = ring(50), torch.randn(50, 1)
    snapped = snap(torch.cat([poses + 0.5 * torch.eye(12)[2], group], dim=1))
    assert (snapped[:, :12] - poses).abs().max() < 0.1
    assert torch.equal(snapped[:, 12:], group)
    noise[0] = 1e-4  # a sharp dimension must not decide alone which codes are near
    snap.fit(job(ring))
    moved = snap(torch.cat([1.2 * poses, group], dim=1))[:, :12]
    assert (moved - poses).abs().max() < 0.1


def test_training_itself_chooses_the_flow_where_the_group_decides_the_instances():
    """Each group lights pixels of its own, so what varies in an image tells its group."""
    groups, pixels = torch.arange(5000) % 8, torch.zeros(5000, 8, 8)
    pixels[torch.arange(5000), groups] = 0.5 + torch.rand(5000, 1) / 2
    arguments = {"loss_weights": {"discrepancy": 0, "leak": 0}, "fit_swapper": False}
    model = train(pixels, groups, steps=500, hold_out="none", arguments=arguments)
    assert model.choices["flow"][0] == "on", model.choices


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_precision_governs_the_flow_too(precision, monkeypatch):
    seen, mapped = set(), flow.Flow._mapped

    def watched(self, *codes):
        seen.add(self.couplings[0][0].weight.dtype)
        return mapped(self, *codes)

    monkeypatch.setattr(flow.Flow, "_mapped", watched)
    monkeypatch.setattr(groupdis.ops, "fast_at_bfloat16", lambda device: precision == "fp32")
    train(flow="on", precision=precision, arguments={"fit_swapper": False})
    assert seen == {torch.float32 if precision == "fp32" else torch.bfloat16}


def test_the_maps_can_be_left_out_and_outlast_a_loss_call():
    assert not any(
        step.in_use
        for step in train(arguments={"mask": False, "narrow": False, "snap": False}).maps.values()
    )
    model = train(flow=True)
    before = model.encode(SMALL)
    for _ in range(3):
        model.train().phases()[0](data.GroupBatch(SMALL[:64] / 255, LABELS[:64]))
    torch.testing.assert_close(model.encode(SMALL), before, rtol=0, atol=0)
    model.begin(data.GroupedImages(SMALL, LABELS))
    assert not torch.equal(model.encode(SMALL).instance, before.instance)


def test_choices_are_printed_saved_and_reported(archive, tmp_path):
    flags = "--steps", 2, "--augment", "off", "--flow", "--hold-out", "groups", "--width", 0.5
    printed = run("train", archive, "--out", tmp_path, *flags)
    choices, page = groupdis.load(tmp_path).choices, (tmp_path / "report.html").read_text()
    assert {"hold out", "augment", "batch", "steps", "precision", "mask", "flow"} <= choices.keys()
    assert choices["augment"] == ("off", "as asked")
    for name, (value, why) in choices.items():
        assert f"{name}: {value} ({why})" in printed
        assert f"<td>{name}</td><td>{value}</td>" in page
    assert "convolutions [8], layers [128]" in printed
    # Python resumes what the command began, with its options.
    groupdis.train(archive, out=tmp_path, resume=True, report=False)
    assert groupdis.load(tmp_path).choices == choices
    assert groupdis.train(archive, out=tmp_path, resume=True, steps=3).maps["flow"].in_use


@pytest.mark.parametrize(
    ("by", "count", "held", "overlap"),
    [
        ("auto", 10, 20, True),
        ("auto", 20, 40, False),
        ("groups", 10, 80, False),
        ("images", 20, 20, True),
        ("none", 20, 0, False),
    ],
)
def test_what_is_held_out(by, count, held, overlap):
    training, validation = groupdis.load_images(noise(200), np.arange(200) % count).split(by=by)
    assert (len(training), len(validation)) == (200 - held, held)
    assert torch.isin(validation.groups, training.groups).any() == overlap


def test_a_report_without_held_out_images_judges_nothing(tmp_path):
    train(hold_out="none", out=tmp_path, report=True)
    assert len(runs.read_seen(tmp_path)) == len(SMALL)
    verdicts = json.loads((tmp_path / "metrics.json").read_text())["verdicts"]
    assert {verdict["result"] for verdict in verdicts.values()} == {"not measured"}


def test_init_goes_on_from_a_runs_weights(archive, tmp_path):
    first = train(model="gvae", group_dims=3, hold_out="none", out=tmp_path / "first")
    still = train(SMALL[:50], LABELS[:50], init=tmp_path / "first", learning_rate=1e-30)
    assert still.arguments == json.loads(json.dumps(first.arguments)) | {
        name: still.arguments[name] for name in ("image_shape", "network")
    }
    torch.testing.assert_close(still.encode(SMALL), first.encode(SMALL))
    untouched = copy.deepcopy(first)
    assert not same_weights(second := train(init=first), first)
    assert len(second.seen) == len(SMALL)
    for name, other in [("model", "mlvae"), ("encoder", torch.nn.Flatten())]:
        with pytest.raises(ValueError, match=f"its {name} cannot be changed"):
            train(init=first, **{name: other})
    assert same_weights(first, untouched)

    flags = "train", archive, "--steps", 2, "--out", tmp_path / "second"
    assert "group_dims cannot be changed" in run(
        *flags, "--init", tmp_path / "first", "--group-dims", 4, status=1
    )
    # The first run has seen the images that the second holds out.
    assert "No image was held out" in run(*flags, "--init", tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    assert "Reached step 3" in run(*flags, "--resume", "--steps", 3, "--no-report")


def test_tensorboard_gets_scores_and_swaps_as_training_goes(tmp_path):
    model = train(out=tmp_path, steps=120, tensorboard=True)
    log = EventAccumulator(str(tmp_path / "tensorboard"), {"images": 0}).Reload()
    for name in ("reconstruction", "validation/psnr", "validation/retrieval_group"):
        assert [event.step for event in log.Scalars(name)] == [50, 100, 120]
    assert len(log.Images("validation/swaps")) == 3
    assert same_weights(model, train(steps=120))


class Plain(GroupModel):
    def __init__(self, image_shape, instance_dims=2, group_dims=2, **parts):
        super().__init__(image_shape, instance_dims, group_dims, outputs=1, **parts)
        self.declare_losses(reconstruction=1)

    def phases(self):
        return [self._losses]

    @phase
    def _losses(self, batch):
        logits = self.decoder(self.head(batch))
        return {"reconstruction": groupdis.ops.reconstruction_loss(logits, batch.images)}


def test_a_users_method_takes_one_line(archive, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(METHODS, "mine", Method(Plain))
        assert "mine" in run("train", "--help")
        run("train", archive, "--model", "mine", "--steps", 2, "--out", tmp_path)
        assert isinstance(groupdis.load(tmp_path), Plain)
    with pytest.raises(ValueError, match="no method has a model called Plain"):
        groupdis.load(tmp_path)
    assert "beta does not apply" in run(
        "train", archive, "--beta", 2, "--out", tmp_path / "b", status=1
    )


def test_the_flags_of_the_released_class_name_the_other_algorithms():
    assert type(GroupAAE((1, 8, 8), separate=False, flow=None)) is ThesisAAE
    assert type(GroupAAE((1, 8, 8), 2, 3, separate=False, pool=False)) is PlainAAE
    assert same_weights(copy.deepcopy(trained()), tiny().fit(progress=False))


def test_a_run_with_a_wider_gaussian_prior_opens(tmp_path):
    model = train(arguments={"prior": GaussianPrior(32, 2)}, out=tmp_path)
    assert same_weights(groupdis.load(tmp_path), model)
