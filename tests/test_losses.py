"""Each term does what it is meant to, alone and under a stock optimiser."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from groupdis import data, losses, ops
from groupdis.evaluation.metrics import within_group_share
from groupdis.models.dcodr import DCoDR
from groupdis.nn import Network

GROUPS = torch.arange(64) // 4


def descended(start, loss, *modules, steps=150, rate=0.05):
    free = start.clone().requires_grad_()
    weights = [weight for module in modules for weight in module.parameters()]
    optimizer = torch.optim.Adam([{"params": [free], "lr": rate}, {"params": weights}], 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(free).backward()
        optimizer.step()
    return free.detach()


def leaking():
    return torch.randn(16, 3)[GROUPS] + 0.3 * torch.randn(64, 3)


def test_group_contrast_sets_groups_apart_and_punishes_collapse():
    contrast = losses.GroupContrast()
    assert contrast(torch.zeros(64, 3), GROUPS).item() == pytest.approx(math.log(16))
    codes = descended(0.1 * torch.randn(64, 3), lambda x: contrast(x, GROUPS))
    nearest = torch.cdist(codes, codes).fill_diagonal_(torch.inf).argmin(1)
    assert torch.equal(GROUPS[nearest], GROUPS)


def test_spread_draws_fellows_together_and_flattens_far_out():
    spread = losses.Spread()
    assert within_group_share(descended(leaking(), lambda x: spread(x, GROUPS)[0]), GROUPS) < 1e-3
    pair = torch.tensor([[-0.5], [0.5]])
    near, far = (spread(gap * pair, torch.zeros(2).long())[0].item() for gap in (0.01, 100))
    assert near == pytest.approx(0.01**2 / 2, rel=1e-2)
    assert far == pytest.approx(math.log(1 + 100**2 / 2))


def test_the_critic_finds_a_leak_and_the_leak_term_removes_it():
    critic = losses.PairCritic(2, 2)

    def critique(mix):
        """The instance code is noise, and `mix` of the group code."""
        traits = torch.randn(16, 2)[GROUPS]
        return critic(torch.randn(64, 2) + mix * traits, traits, GROUPS)

    start = torch.tensor(3.0)
    assert descended(start, lambda mix: critique(mix).critic + 0 * mix, critic) == start
    assert sum(critique(start).critic for _ in range(10)) / 10 < math.log(16) - 1
    assert descended(start, lambda mix: sum(critique(mix)), critic, steps=300).abs() < 0.5


def test_discrepancy_finds_a_leak_in_a_mean_or_a_spread_and_removes_it():
    groups, discrepancy = torch.arange(1200) // 100, losses.Discrepancy()
    own, traits = torch.randn(1200, 2), torch.randn(12, 2)[groups]
    assert discrepancy(own, groups).abs() < 0.003
    assert discrepancy(own + traits, groups) > 0.05
    assert discrepancy(own * traits.exp(), groups) > 0.02
    mix = descended(torch.tensor(2.0), lambda mix: discrepancy(own + mix * traits, groups))
    assert mix.abs() < 0.1


def test_the_adversary_moves_codes_to_the_prior():
    adversary = losses.AdversarialPrior([1, 2])

    def game(shift):
        return sum(adversary(torch.randn(256, 3) + shift, torch.randn(256, 3)))

    assert descended(torch.full((3,), 2.0), game, adversary, steps=500, rate=0.01).abs().max() < 0.3
    z, samples = torch.randn(2, 8, 3)
    apart = adversary.discriminator(z, samples), adversary.generator(z)
    torch.testing.assert_close(apart, adversary(z, samples))


def test_the_kl_terms_are_those_of_their_posteriors():
    mu, logvar = torch.randn(2, 64, 5)

    def exact(mu, logvar):
        return kl_divergence(Normal(mu, (logvar / 2).exp()), Normal(0, 1)).sum(1).mean()

    torch.testing.assert_close(losses.GaussianKL()(mu, logvar)[1], exact(mu, logvar))
    drawn = losses.FellowsKL(2)(mu, logvar, GROUPS)
    pooled = (ops.group_mean(x[:, 3:], GROUPS, leave_out=True) for x in (mu, logvar))
    torch.testing.assert_close(drawn.instance_kl, exact(mu[:, :3], logvar[:, :3]))
    torch.testing.assert_close(drawn.group_kl, exact(*pooled))
    z = losses.PooledKL(2, "average")(mu, logvar, GROUPS)[0]
    assert [len(part.unique(dim=0)) for part in z.split([3, 2], 1)] == [64, 16]


def test_the_mixture_prior_moves_to_the_codes():
    mixture, mu = losses.MixtureKL(2, 1), torch.tensor([[-1.5], [1.5]]).repeat(64, 1)
    mixture.means.data = torch.tensor([[-0.5], [0.5]])
    descended(torch.full((128, 1), -3.0), lambda v: mixture(mu, v.detach())[1], mixture, steps=500)
    assert mixture.means[:, 0].tolist() == pytest.approx([-1.5, 1.5], abs=0.15)


def test_view_contrast_pairs_the_views():
    views = descended(torch.randn(2, 20, 4), lambda x: losses.ViewContrast()(*x))
    first, second = torch.nn.functional.normalize(views, dim=2)
    assert torch.equal((first @ second.T).argmax(1), torch.arange(20))


def test_cluster_agreement_finds_what_views_share():
    clustering, kinds = losses.ClusterAgreement(2, 1, 2), torch.arange(200) % 2 * 2 - 1.0

    def view():
        return torch.stack([kinds, 3 * torch.randn(200)], dim=1)

    descended(torch.ones(()), lambda _: clustering(view(), view()), clustering, steps=400)
    assert clustering(view(), view()).item() == pytest.approx(-math.log(2), abs=0.05)


def test_dcodr_gains_nothing_from_knowing_the_group():
    model = DCoDR((16,), 16, 1, network=Network(hidden=()))
    batch = data.GroupBatch(torch.eye(16)[GROUPS], GROUPS)
    model.encoder.forward = lambda x: torch.eye(17)[GROUPS].repeat(3, 1)
    assert model.phases()[0](batch)["contrast"].item() == pytest.approx(math.log(4))
    model.encoder.forward = lambda x: torch.eye(17)[torch.arange(64) % 4].repeat(3, 1)
    assert model.phases()[0](batch)["contrast"].item() < 1e-3
