"""A step that is repeated from its record does what the step itself would."""

import pytest
import torch

from groupdis import GroupVAE, Settings, Trainer, data
from groupdis.training.replay import Replayed
from tests.trainers import CNN, IMAGES, KINDS, LABELS, same_weights, tiny


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replay_gives_the_same_bits_without_running_the_model(kind, precision, monkeypatch):
    plain, replayed = (tiny(kind, precision=precision, graph=graph) for graph in (False, True))
    plain.fit(progress=False)
    phases, asked = type(plain.model).phases, []
    monkeypatch.setattr(type(plain.model), "phases", lambda m: asked.append(m) or phases(m))
    assert same_weights(plain.model, replayed.fit(progress=False))
    assert plain.history == replayed.history
    assert len(asked) == 1


def halve(module, inputs, out):
    return out / 2


def replace_bias(model):
    model.encoder.head.bias = torch.nn.Parameter(torch.zeros(60), requires_grad=False)


CHANGES = {
    "a hook": lambda model: model.decoder.register_forward_hook(halve),
    "a hook on a weight": lambda model: model.encoder.head.weight.register_hook(torch.neg),
    "an attribute": lambda model: setattr(model.encoder.mlp[0], "dropout", 0.5),
    "a method": lambda model: setattr(model.prior, "forward", lambda n: torch.ones(n, 30)),
    "a parameter": replace_bias,
    "freezing": lambda model: model.decoder.requires_grad_(False),
    "eval": lambda model: model.eval(),
    "a buffer's values": lambda model: model.prior.moments.fill_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(change):
    def run(graph, act):
        trainer = tiny(graph=graph)
        with trainer.running() as step:
            for number in range(6):
                if number == 3:
                    act(trainer.model)
                step()
        return trainer.model

    changed = run(True, CHANGES[change])
    assert same_weights(changed, run(False, CHANGES[change]))
    assert not same_weights(changed, run(True, lambda model: None))


def test_a_users_own_python_runs_in_every_step():
    class Counting(GroupVAE):
        def phases(self):
            asked.append(self)
            return super().phases()

    asked, source = [], data.GroupedImages(IMAGES, LABELS)
    model = Counting(source.image_shape, network=CNN)
    Trainer(model, source, Settings(4, device="cpu")).fit(progress=False)
    assert len(asked) == 4


@pytest.mark.parametrize("reads", ["a number", "an unknown tensor"])
def test_a_step_that_the_record_cannot_capture_runs_as_it_is(reads):
    total, outside = torch.ones(()), [torch.ones(())]

    def step():
        total.add_(total.item() if reads == "a number" else outside[0])

    replayed = Replayed(step, torch.nn.ModuleList(), lambda: [total], list)
    for _ in range(3):
        replayed()
        outside[0] = total.clone()
    assert total == 8


def test_autograd_learns_that_a_repeated_step_changed_the_weights():
    trainer = tiny()
    with trainer.running() as step:
        step()
        out = trainer.model.decoder(torch.ones(1, 30))
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
