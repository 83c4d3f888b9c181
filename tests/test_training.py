import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from groupdis import GroupAAE, Settings, Trainer, ops, recipes, reference
from groupdis.data import ColoredImages, PlainImages
from groupdis.data.feed import reseed
from tests.ops.cases import assert_near
from tests.trainers import IMAGES, KINDS, TRAIN, same_weights, tiny, trained

CPU = torch.device("cpu")
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def _twins_draw_the_kernels_noise(monkeypatch):
    def standard_normal(like):
        with ops.backend("native"):
            return ops.reparameterize(torch.zeros_like(like), torch.zeros_like(like))[0]

    def drop(x, dropout):
        with ops.backend("native"):
            return x * ops.bias_activation(
                torch.ones_like(x), x.new_zeros(x.shape[1]), "none", dropout
            )

    monkeypatch.setattr(reference, "standard_normal", standard_normal)
    monkeypatch.setattr(reference, "drop", drop)


@every_kind
@pytest.mark.usefixtures("_twins_draw_the_kernels_noise")
def test_native_and_plain_training_agree(kind, device):
    trainers = [
        tiny(kind, steps=60, learning_rate=5e-4, device=device.type, backend=backend, graph=False)
        for backend in ops.BACKENDS
    ]
    start = copy.deepcopy(trainers[0].model.state_dict())
    native, plain = (trainer.fit(progress=False).state_dict() for trainer in trainers)
    assert_near(*(torch.tensor(trainer.history) for trainer in trainers), 1e-4)
    start = {name: tensor for name, tensor in start.items() if tensor.is_floating_point()}
    moved = sum((plain[name] - start[name]).square().sum() for name in start).sqrt()
    apart = sum((plain[name] - native[name]).square().sum() for name in start).sqrt()
    assert apart < 0.02 * moved


@every_kind
def test_a_stock_optimiser_in_a_loop_of_ones_own_does_the_same(kind):
    trainer = tiny(kind)
    model, settings = copy.deepcopy(trainer.model), trainer.settings
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=settings.betas, weight_decay=settings.weight_decay
    )
    for step in range(settings.steps):
        reseed(trainer.device, settings.seed, 2, step, 0)
        batch = trainer.feed.load(step)
        optimizer.param_groups[0]["lr"] = settings.rate_at(step)
        model.set_progress(step / settings.steps)
        for phase in model.phases():
            optimizer.zero_grad()
            model.total(phase(batch)).backward()
            optimizer.step()
    ours = trainer.fit(progress=False).parameters()
    pairs = zip(ours, model.parameters(), strict=True)
    gaps = [(a - b).abs().flatten() for a, b in pairs if a.requires_grad]
    # Adam blows up the rounding of a gradient that is truly zero.
    assert torch.cat(gaps).quantile(0.99) < 1e-5


def test_a_thesis_phase_computes_only_the_gradients_it_uses():
    trainer = tiny("thesis")
    model, batch = trainer.model, trainer.feed.load(0)
    expected = [{"encoder", "decoder"}, {"adversary"}, {"encoder"}]
    for phase, parts in zip(model.phases(), expected, strict=True):
        model.zero_grad()
        model.total(phase(batch)).backward()
        assert {n.split(".")[0] for n, p in model.named_parameters() if p.grad is not None} == parts


def test_adversaries_and_autoencoder_do_not_share_gradients():
    trainer = tiny()
    model, batch = trainer.model, trainer.feed.load(0)
    (phase,) = model.phases()
    for name in model.loss_weights:
        model.zero_grad()
        phase(batch)[name].backward()
        parts = {n.split(".")[0] for n, p in model.named_parameters() if p.grad is not None}
        adversary = {"discriminator": {"adversary"}, "pair_critic": {"critic"}}.get(name)
        assert parts == adversary if adversary else {"encoder"} <= parts <= {"encoder", "decoder"}


@pytest.mark.parametrize("kind", ["default", "thesis", "context", "mixture_vae"])
def test_bf16_follows_fp32_and_leaves_float32_weights(kind, device):
    trainers = [tiny(kind, steps=50, precision=p, device=device.type) for p in ("fp32", "bf16")]
    for trainer in trainers:
        model = trainer.fit(progress=False)
    exact, rounded = (trainer.losses()["reconstruction"][-1] for trainer in trainers)
    assert rounded == pytest.approx(exact, rel=0.02)
    assert rounded != exact
    weight = model.encoder.head.weight
    assert weight.dtype is torch.float32
    assert not torch.equal(weight, weight.bfloat16().float()), "the master weights were lost"


@pytest.mark.parametrize("kind", ["default", "thesis", "context"])
def test_bf16_products_agree_with_and_without_their_instructions(kind, monkeypatch):
    losses = []
    for products in (ops.layers._CPU_PRODUCTS, {torch.float32}):
        monkeypatch.setattr(ops.layers, "_CPU_PRODUCTS", products)
        trainer = tiny(kind, steps=3, precision="bf16")
        trainer.fit(progress=False)
        losses.append(trainer.losses()["reconstruction"][-1])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@every_kind
def test_a_seed_decides_the_run_and_the_callers_generator_is_untouched(kind):
    before = torch.get_rng_state()
    first = trained(kind, seed=4)
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(3)
    assert same_weights(first, trained(kind, seed=4))
    assert not same_weights(first, trained(kind, seed=5))


def test_schedules_act(device):
    trainer = tiny("thesis", steps=12, device=device.type)
    trainer.model.schedules = dict.fromkeys(trainer.model.loss_weights, lambda progress: 0.0)
    before = copy.deepcopy(trainer.model)
    assert same_weights(before, trainer.fit(progress=False))


def test_the_learning_rate_rises_and_falls():
    settings = Settings(10, 1.0, warmup_steps=2, decay_share=0.5)
    assert [settings.rate_at(step) for step in (0, 1, 5, 9)] == pytest.approx([0.5, 1, 1, 0.2])


@pytest.mark.parametrize("precision", ["fp32", "bf16"][: 1 + ops.fast_at_bfloat16(CPU)])
def test_a_default_step_makes_at_most_100_operator_calls(precision):
    """Views count too, and the step is one in which loss weights change."""
    calls = []

    class Counted(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    trainer = recipes.grouped(TRAIN.images, device="cpu", precision=precision, graph=False)
    with trainer.running() as step:
        step()
        with Counted():
            step()
    assert len(calls) <= 100
    assert torch.ops.groupdis.sample.default in calls
    assert not {torch.ops.aten.mm.default, torch.ops.aten.convolution.default} & set(calls)


class OneDevice(TorchDispatchMode):
    """On a GPU a CPU tensor in a step is an error, or a value frozen into the graph."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves((args, kwargs, result)):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                raise RuntimeError(f"{function} met a tensor on {tensor.device}")
        return result


def step_on_meta(trainer):
    with trainer.running() as step:
        step()  # the first plans batches, which is the host's job
        trainer.feed.load = lambda step: None
        with OneDevice():
            step()
    return trainer.steps_done


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "function" not in kind])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_a_step_neither_waits_for_the_device_nor_leaves_it(kind, precision, backend, monkeypatch):
    def fused_adamw(*lists, lr, **numbers):
        """torch has none for the meta device. It can be captured if all of these are there."""
        assert all(tensor.is_meta for tensor in tree_leaves((lists, lr)))

    monkeypatch.setattr(torch, "_fused_adamw_", fused_adamw)
    assert step_on_meta(tiny(kind, device="meta", precision=precision, backend=backend)) == 2


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda z: z * torch.tensor(2.0), "met a tensor on cpu"),
        (lambda z: z * z.sum().item(), "cannot be called on meta"),
    ],
)
def test_that_check_catches_a_planted_fault(plant, message):
    trainer = tiny(device="meta")
    trainer.model.encoder.register_forward_hook(lambda module, inputs, z: plant(z))
    with pytest.raises(RuntimeError, match=message):
        step_on_meta(trainer)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PlainImages(IMAGES.expand(-1, 3, -1, -1)), "needs grouped images"),
        (PlainImages(IMAGES), r"takes images of shape \(3, 28, 28\)"),
        (ColoredImages(IMAGES, 1, 8), "at least 2 groups of 2"),
    ],
)
def test_unsuitable_data_is_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(GroupAAE((3, 28, 28)), source, Settings(1))


def test_a_step_cannot_outlive_its_block():
    with tiny().running() as step:
        step()
    with pytest.raises(RuntimeError, match="after its"):
        step()


def test_a_missing_device_is_named():
    with pytest.raises(ValueError, match="device 'cuda:99' cannot be used"):
        tiny(device="cuda:99")
