import math

import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal, Uniform
from torch.distributions import kl_divergence as kl

from groupdis import VAE, ContextVAE, GroupAAE, GroupVAE, data, nn, ops, recipes
from groupdis.maps import Fitting, Flow, Mask, Narrowing
from groupdis.models import base
from tests.trainers import CNN, IMAGES, MLP


@pytest.mark.parametrize("network", [CNN, MLP])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 37, 53), (5, 4, 7)], ids=str)
def test_any_image_size_trains_encodes_and_decodes(network, shape, monkeypatch):
    model = GroupAAE(shape, 3, 2, network=network)
    images = torch.randint(256, (7, *shape), dtype=torch.uint8)
    unequal = torch.tensor([5, -1, 5, 9, 5, -1, 5])
    model.total(model.phases()[0](data.GroupBatch(images / 255, unequal))).backward()
    assert all(
        weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad
    )
    codes = model.encode(images)  # still in training mode: dropout must not act
    pictures = model.decode(*codes)
    assert pictures.shape == images.shape
    assert 0 <= pictures.min() <= pictures.max() <= 1
    monkeypatch.setitem(base._RUN_VALUES, "cpu", 1)  # each image alone
    torch.testing.assert_close(model.encode(images / 255), codes)
    torch.testing.assert_close(model.decode(*codes), pictures)
    torch.testing.assert_close(model.encode_group(images), codes.group.mean(0, keepdim=True))
    assert model.decode(codes.instance, codes.group[:1]).shape == images.shape
    assert model.decode(*model.encode(images[:0])).shape == (0, *shape)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES[:2].float(), r"must lie in \[0, 1\], got values from 0 to 255"),
        (IMAGES[:2] / 127.5 - 1, r"got values from -1"),
        (IMAGES[:2] * torch.nan, "nan"),
        (IMAGES[0], r"shape \(N, 1, 28, 28\)"),
        (IMAGES[:2].long(), "uint8, or floats"),
    ],
)
def test_encode_names_bad_images(images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        VAE((1, 28, 28), network=CNN).encode(images)


def test_the_thesis_preset_has_the_listed_layers():
    model = recipes.grouped(IMAGES, preset="thesis", device="cpu").model
    stacks = model.encoder.mlp, model.decoder.mlp, model.adversary.judges[0]
    assert [[(layer.out_features, layer.dropout) for layer in stack] for stack in stacks] == [
        [(1000, 0.5)] * 3 + [(60, 0)],
        [(1000, 0.5)] * 3 + [(2352, 0)],
        [(1000, 0.5)] * 2 + [(1, 0)],
    ]


@pytest.mark.parametrize(("regularize", "distinct"), [("after", 2), ("before", 6)])
@pytest.mark.parametrize("phase", [1, 2])
def test_what_the_discriminator_sees(regularize, distinct, phase):
    model = GroupAAE((1, 28, 28), 3, 2, network=CNN, separate=False, regularize=regularize)
    seen = []
    model.adversary.judges[0].register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0][-6:])
    )
    model.phases()[phase](data.GroupBatch(IMAGES[:6] / 255, torch.arange(6) % 2))
    assert len(seen[0][:, 3:].unique(dim=0)) == distinct
    assert len(seen[0][:, :3].unique(dim=0)) == 6


def test_an_image_is_decoded_with_its_fellows_group_code():
    model = GroupAAE((1, 28, 28), 3, 2, network=CNN, stochastic=False)
    seen = []
    model.decoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 3:]))
    model.phases()[0](data.GroupBatch(IMAGES[:4] / 255, torch.tensor([0, 1, 0, 0])))
    own = model.encode(IMAGES[:4]).group
    fellows = [[2, 3], [1], [0, 3], [0, 2]]
    torch.testing.assert_close(seen[0], torch.stack([own[rows].mean(0) for rows in fellows]))


@pytest.mark.parametrize("part", ["encoder.convs.1", "encoder.mlp.0", "decoder.convs.0"])
def test_a_hook_on_one_layer_of_a_fused_stack_takes_effect(part):
    model, images = GroupAAE((1, 28, 28), network=CNN), IMAGES[:3]
    before = model.decode(*model.encode(images))
    layer = model.get_submodule(part)
    with layer.register_forward_hook(lambda *_: None):
        torch.testing.assert_close(model.decode(*model.encode(images)), before)
    with layer.register_forward_hook(lambda _, __, out: 0 * out):
        pictures = model.decode(*model.encode(images))
    torch.testing.assert_close(pictures, pictures[:1].expand_as(pictures))
    assert not torch.allclose(before[0], before[1])


def test_faint_dimensions_are_switched_off_but_never_a_whole_code():
    active = Mask(2, 2)
    for _ in range(300):
        active.observe(torch.randn(64, 4) * torch.tensor([9, 0.1, 0.1, 0.001]), torch.zeros(64, 4))
    assert active.fit(None) == "keeps 1 of 2 and 1 of 2 dimensions"
    assert active(torch.ones(4)).tolist() == [1, 0, 1, 0]


def test_a_faint_difference_between_dimensions_is_dropped_from_the_group_code():
    shared, (first, second) = 3 + torch.randn(2000, 1), 1e-3 * torch.randn(2, 2000, 1)
    own, fellows = (torch.cat([shared + x, shared - x, 0 * x], dim=1) for x in (first, second))
    active, codes = Narrowing(1, 3), [torch.cat([first, x], dim=1) for x in (own, fellows)]
    active.fit(Fitting(lambda count: codes, steps=1, images=2000))
    expected = torch.cat([first, shared, shared, 0 * shared], dim=1)
    torch.testing.assert_close(active(torch.cat([first, own], dim=1)), expected, atol=2e-4, rtol=0)


def test_priors_have_their_stated_moments():
    mixture = nn.GaussianMixturePrior(torch.tensor([[-2.0], [2]]), 0.5, torch.tensor([1.0, 3]))
    cases = [
        (nn.GaussianPrior(1, 2), 0, 4),
        (mixture, 1, 3.25),
        (nn.SampledPrior.of(Uniform(0, 6), 1), 3, 3),
    ]
    for prior, mean, variance in cases:
        samples = prior(50_000)
        assert [samples.mean().item(), prior.moments[0].item()] == pytest.approx(
            [mean] * 2, abs=0.05
        )
        assert [samples.var().item(), prior.moments[1].exp().item()] == pytest.approx(
            [variance] * 2, rel=0.03
        )
    with pytest.raises(ValueError, match="prior has 1 dimensions but the latent has 32"):
        GroupAAE((1, 28, 28), prior=mixture)


def gaussian(head):
    mu, logvar = head.chunk(2, dim=1)
    return Normal(mu, (logvar / 2).exp())


# Members (mean, variance) of one group, and by pooling: that group's KL to N(0, 1).
# KL(N(m, v)) = (m^2 + v - 1 - ln v) / 2.
ON_PAPER = [
    ([(1, 2)], {"product": 0.653426, "average": 0.653426, "samples": 0.653426}),
    # product: N(0.5, 0.75); average: N(1, 2); samples: 0 + 2.450694
    ([(0, 1), (2, 3)], {"product": 0.143841, "average": 0.653426, "samples": 2.450694}),
    # product: N(1.625, 0.25); average: N(2, 1.4); samples: 0 + 0.5 + 2 + 0.653426 + 18.153426
    (
        [(0, 1), (1, 1), (2, 1), (1, 2), (6, 2)],
        {"product": 1.638460, "average": 2.031764, "samples": 21.306853},
    ),
]


@pytest.mark.parametrize("pooling", ["product", "average", "samples"])
@pytest.mark.parametrize("num_groups", [None, 5])
def test_group_vae_losses_against_values_on_paper(pooling, num_groups):
    model = GroupVAE((1, 2, 2), 1, 1, pooling=pooling, beta=3, network=nn.Network())
    model.decoder.forward = lambda z: torch.zeros(len(z), 1, 2, 2)  # each pixel costs ln 2
    for cases in [*([case] for case in ON_PAPER), ON_PAPER]:
        rows = [(i, m, math.log(v)) for i, (members, _) in enumerate(cases) for m, v in members]
        groups, mu, logvar = map(torch.tensor, zip(*rows, strict=True))
        # Each instance code is N(2, 1), whose KL is 2.
        head = torch.stack([2 + 0 * logvar, mu.float(), 0 * logvar, logvar], dim=1)
        model.encoder.forward = lambda images, drop, head=head: head
        losses = model.phases()[0](
            data.GroupBatch(torch.rand(len(rows), 1, 2, 2), groups, num_groups)
        )
        expected = 2 + sum(by_pooling[pooling] for _, by_pooling in cases) / len(rows)
        assert losses["kl"].item() == pytest.approx(expected, abs=1e-5)
        assert model.total(losses).item() == pytest.approx(4 * math.log(2) + 3 * expected, abs=1e-4)


def test_the_flow_takes_the_group_out_of_the_instance_code_and_loses_nothing():
    groups = torch.randint(2, (4000, 1))
    instance = torch.randn(4000, 3) * (1 + 2 * groups) + 4 * groups
    latent = torch.cat([instance, torch.zeros(4000, 1), groups], dim=1)  # one unused dimension
    flow = Flow(4, 1, nn.Network(hidden=(16,), activation="silu"))
    flow.fit(Fitting(lambda count: (latent, latent), 400, torch.ones(5)))
    codes = flow(latent)
    for group in (0, 1):
        spread, mean = torch.std_mean(codes[groups[:, 0] == group, :4], dim=0)
        assert mean.tolist() == pytest.approx([0] * 4, abs=0.12)
        assert spread.tolist() == pytest.approx([1, 1, 1, 0], abs=0.12)
    torch.testing.assert_close(flow.inverse(codes), latent, atol=1e-4, rtol=0)


def test_the_paper_preset_is_the_papers_objective():
    trainer = recipes.context_vae(IMAGES, preset="paper", device="cpu", precision="fp32")
    model, batch = trainer.model, trainer.feed.load(0)
    with ops.backend("torch"):
        torch.manual_seed(1)
        loss = model.total(model.phases()[0](batch))
        torch.manual_seed(1)
        x1, x2 = batch.images.chunk(2)
        q1, q2 = gaussian(model.encoder(x1)), gaussian(model.encoder(x2))
        z1, z2 = q1.rsample(), q2.rsample()
        predicted = gaussian(torch.cat(model._predict(z1, batch.actions), dim=1))
        nll = torch.nn.BCEWithLogitsLoss(reduction="sum")
        expected = nll(model.decoder(z1), x1) + nll(model.decoder(z2), x2)
        expected += kl(q1, Normal(0, 1)).sum() + kl(q2, predicted).sum()
    assert loss.item() == pytest.approx(expected.item() / len(x1), rel=1e-5)
    assert len(model.actions) == 12


def test_the_mixture_density_agrees_with_torch():
    mixture = VAE((1, 28, 28), 4, components=3, network=CNN).mixture
    for parameter in mixture.parameters():
        torch.nn.init.normal_(parameter)
    parts = Independent(Normal(mixture.means, (mixture.logvars / 2).exp()), 1)
    z = torch.randn(5, 4)
    expected = MixtureSameFamily(Categorical(logits=mixture.logits), parts).log_prob(z)
    torch.testing.assert_close(mixture.log_ratio(z), expected - Normal(0, 1).log_prob(z).sum(1))


def test_transitions_chain_and_take_an_action_per_row():
    model, z = ContextVAE((1, 28, 28), 4, network=CNN), torch.randn(2, 4)
    torch.testing.assert_close(
        model.transition(z, 3, 11), model.transition(model.transition(z, 3), 11)
    )
    torch.testing.assert_close(
        model.transition(z, torch.tensor([3, 11]))[1], model.transition(z, 11)[1]
    )
    assert not model.transition(z, 3).requires_grad
    assert model.transition(z.clone().requires_grad_(), 3).requires_grad
    assert not torch.allclose(model.transition(z, 3), model.transition(z, 11))
    with pytest.raises(IndexError, match=r"action 12 is outside \[0, 12\)"):
        model.transition(z, 12)
