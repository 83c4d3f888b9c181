"""What is fitted after training must not mind being replayed as a graph."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

from groupdis import GroupAAE, maps, ops
from groupdis.data import Digits, GroupedImages
from groupdis.evaluation import digits, probes
from groupdis.models import swapping
from groupdis.nn import Network
from groupdis.nn.graph import WARMUP_STEPS, Inspector
from groupdis.nn.optimizer import descend
from groupdis.nn.recording import Recorded, Recording
from tests.trainers import IMAGES, LABELS


def flow(device):
    torch.manual_seed(0)
    codes = torch.randn(200, 5).to(device)
    fitted = maps.Flow(3, 2, Network(hidden=(8,))).to(device)
    fitted.fit(maps.Fitting(lambda most: (codes, codes), steps=40, images=200))
    return fitted(codes)


def probe_of(targets, kind=probes.mlp_probe):
    def probe(device):
        codes = torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
        parts = (probes.Labelled(part.to(device), targets(part)) for part in codes.split(200))
        return torch.tensor(kind(*parts))

    return probe


def reader(device):
    network = digits.Reader(Digits(IMAGES, LABELS), device).network
    return network(IMAGES[:9].to(device) / 255)


def swapper(device):
    torch.manual_seed(0)
    model = GroupAAE((1, 7, 7), network=Network(hidden=(8,))).to(device)
    images = IMAGES[:, :, ::4, ::4]
    swapping.fit_swapper(model, GroupedImages(images, LABELS), 30, False, torch.float32)
    return model.swap(images[:4], images[4:8])


SOLVED = [
    probe_of(targets, kind)
    for targets in (lambda x: (x.sum(1) > x[:, 0].square()).long(), torch.sin)
    for kind in (probes.linear_probe, probes.neighbour_probe)
]
FITS = [flow, probe_of(lambda x: (x.prod(1) > 0).long()), probe_of(torch.sin), reader, swapper]


class AsAGraph:
    """After the warm-up it repeats the calls of one step, without that step's Python."""

    def __init__(self, step, device):
        self.step, self.inspector, self.count = step, Inspector(device), 0
        self.recording = Recording()

    def __call__(self):
        self.count += 1
        if self.count <= WARMUP_STEPS + 1:
            with self.inspector if self.count <= WARMUP_STEPS else self.recording:
                self.step()
        else:
            assert not self.inspector.obstacle
            self.recording.repeat()


@pytest.mark.parametrize("fit", FITS, ids=["flow", "classes", "numbers", "reader", "swapper"])
@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_replay_changes_nothing(fit, backend, monkeypatch):
    graphs = []

    def briefly(model, loss, steps, *rest, **named):
        return descend(model, loss, min(steps, 30), *rest, **named)

    for module in (digits, probes):
        monkeypatch.setattr(module, "descend", briefly)
    with ops.backend(backend):
        replayed = fit("cpu")
        monkeypatch.setattr("groupdis.nn.optimizer.graphed", lambda step, device: step)
        expected = fit("cpu")
        assert torch.equal(replayed, expected)
        monkeypatch.setattr(
            "groupdis.nn.optimizer.graphed", lambda *a: graphs.append(AsAGraph(*a)) or graphs[-1]
        )
        assert torch.equal(fit("cpu"), expected)
    assert [graph.count for graph in graphs] == [30]


@pytest.mark.parametrize(("reads_a_number", "runs"), [(False, 1), (True, 3)])
def test_a_recorded_step_runs_its_python_again_only_if_it_reads_a_number(reads_a_number, runs):
    total, ran = torch.zeros(()), []

    def step():
        ran.append(total.item() if reads_a_number else None)
        total.add_(1)

    repeated = Recorded(step)
    for _ in range(3):
        repeated()
    assert (total.item(), len(ran)) == (3, runs)


def test_the_swappers_fit_runs_a_users_code_in_every_step():
    model, calls = GroupAAE((1, 28, 28), network=Network(hidden=(8,))), []
    model.encoder.register_forward_hook(lambda *given: calls.append(None))
    swapping.fit_swapper(model, GroupedImages(IMAGES, LABELS), 6, False, torch.float32)
    assert len(calls) == 6


def test_replay_changes_nothing_in_the_linear_probe(monkeypatch):
    replayed, graphs = SOLVED[0]("cpu"), []
    monkeypatch.setattr(probes, "graphed", lambda step, device: step)
    expected = SOLVED[0]("cpu")
    monkeypatch.setattr(probes, "graphed", lambda *a: graphs.append(AsAGraph(*a)) or graphs[-1])
    assert SOLVED[0]("cpu") == replayed == expected > 0.7
    assert graphs[0].count > WARMUP_STEPS + 1


@pytest.mark.parametrize("classes", [0, 7])
def test_the_linear_and_neighbour_probes_agree_with_scikit_learn(classes, device):
    codes = torch.randn(1400, 5)
    codes = (codes - codes[:1000].mean(0)) / codes[:1000].std(0, correction=0)
    targets = codes @ torch.randn(5, classes or 2) + torch.randn(1400, classes or 2)
    targets = targets.argmax(1) if classes else targets
    train, test = map(probes.Labelled, codes.to(device).split(1000), targets.split(1000))
    peers = {probes.linear_probe: Ridge(), probes.neighbour_probe: KNeighborsRegressor(25)}
    if classes:
        peers = {probes.linear_probe: LogisticRegression(class_weight="balanced")}
    for probe, peer in peers.items():
        predicted = peer.fit(codes[:1000].numpy(), train.targets.numpy()).predict(codes[1000:])
        expected = probes.score(test.targets, torch.tensor(predicted))
        assert probe(train, test) == pytest.approx(expected, abs=5e-3 if classes else 1e-4)
