"""Graph replay and the side stream. Only a GPU can run these."""

import copy

import pytest
import torch

from groupdis.data import Feed
from groupdis.nn.graph import WARMUP_STEPS
from tests.conftest import needs_gpu
from tests.ops.cases import assert_near
from tests.test_fits import FITS, SOLVED
from tests.trainers import KINDS, same_weights, tiny, trained

pytestmark = needs_gpu
GPU = {"device": "cuda", "steps": 20}
DELAY_CYCLES = 20_000_000  # about 10 ms: far longer than a tiny step


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_graphed_and_ungraphed_training_agree(kind, precision):
    """The recipes' learning rates and loss weights change from step to step here."""
    assert same_weights(
        *(trained(kind, graph=graph, precision=precision, **GPU) for graph in (True, False))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_twins_train_alike_under_replay(kind):
    """They sum with atomics, so their bits may differ."""
    trainers = [tiny(kind, graph=graph, backend="torch", **GPU) for graph in (True, False)]
    for trainer in trainers:
        trainer.fit(progress=False)
    assert_near(*(torch.tensor(trainer.history) for trainer in trainers), 1e-2)


@pytest.mark.parametrize("fit", FITS)
def test_graphed_and_ungraphed_fits_agree(fit, monkeypatch):
    replayed = fit("cuda")
    monkeypatch.setattr("groupdis.nn.optimizer.graphed", lambda step, device: step)
    assert_near(replayed, fit("cuda"), 1e-2)


@pytest.mark.parametrize("probe", SOLVED)
def test_probes_agree_across_devices(probe):
    assert_near(probe("cuda"), probe("cpu"), 1e-4)


def test_codes_agree_across_devices():
    model, images = trained(), torch.rand(64, 3, 28, 28)
    model.maps["snap"].anchors.normal_()
    model.maps["snap"].use(True)
    expected = torch.cat(model.encode(images), 1)
    assert_near(torch.cat(model.cuda().encode(images), 1), expected, 5e-5)


def test_two_replays_draw_different_noise():
    trainer = tiny("thesis", **GPU)
    seen = torch.zeros(100, 30, device="cuda")

    def keep(module, inputs):
        seen.copy_(inputs[0].detach())

    trainer.model.decoder.register_forward_pre_hook(keep)
    trainer.model.schedules = dict.fromkeys(trainer.model.loss_weights, lambda progress: 0.0)
    trainer.feed.load(0)
    trainer.feed.load = lambda step: None  # the same batch and weights every time
    with trainer.running() as step:
        for _ in range(WARMUP_STEPS + 1):
            step()
        first = seen.clone()
        step()
    assert not (first == seen).any()


def test_the_learning_rate_acts_under_replay():
    trainer = tiny(**GPU)
    with trainer.running() as step:
        for _ in range(20):
            step()
        before = copy.deepcopy(trainer.model.encoder)
        step()  # past the end of the schedule, where the rate is zero
    assert same_weights(before, trainer.model.encoder)


def test_loss_weights_act_under_replay():
    trainers = tiny(**GPU), tiny(**GPU)
    trainers[1].model.schedules["contrast"] = lambda progress: float(progress < 0.5)
    assert not same_weights(*(trainer.fit(progress=False) for trainer in trainers))


@pytest.mark.parametrize("kind", ["default", "context"])
def test_the_host_does_not_wait_between_logs(kind):
    with tiny(kind, **GPU).running() as step:
        for _ in range(WARMUP_STEPS + 1):
            step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(70):  # past the planning of new batches
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["default", "context", "paper_with_a_function"])
@pytest.mark.parametrize("delayed", ["main", "side"])
@pytest.mark.parametrize("resident", [True, False])
def test_overlap_changes_nothing_when_either_stream_lags(kind, delayed, resident):
    settings = GPU | {"steps": 70}  # past the planning of new batches
    trainer, plain = (tiny(kind, overlap=overlap, **settings) for overlap in (True, False))
    trainer.feed = Feed(trainer.source, "cuda", resident=resident)
    stream = trainer.feed.stream if delayed == "side" else torch.cuda.current_stream()
    for each in (trainer, plain):
        with each.running() as step:
            for _ in range(70):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(DELAY_CYCLES if each is trainer else 0)
                step()
    assert same_weights(trainer.model, plain.model)
