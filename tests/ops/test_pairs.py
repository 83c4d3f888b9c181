"""The ops between the rows of a batch, on cases that can be worked out on paper."""

import math

import pytest
import torch
import torch.nn.functional as F

from groupdis import ops
from tests.ops.cases import assert_near


@pytest.fixture(params=ops.BACKENDS, autouse=True)
def _either_backend(request):
    with ops.backend(request.param):
        yield


def test_guesses_and_sure_answers(device):
    groups, keys = torch.tensor([4, 4, 4, 7, 9, 9], device=device), torch.eye(6, device=device)

    def figures(scale):
        error, information = ops.pair_loss(keys, keys, groups, scale=scale)
        confidence = ops.pair_loss(keys, keys, groups, scale=scale, target="uniform").loss
        return [error.item(), information.item(), confidence.item()]

    assert figures(0) == pytest.approx([math.log(3), 0, 0], abs=1e-6)
    assert figures(50) == pytest.approx([0, math.log(3), 100 / 3 - math.log(3)], abs=1e-5)


def test_a_fellows_key_is_no_candidate_however_high_it_scores(device):
    keys, groups = torch.tensor([[0.0], [1e4], [0]], device=device), torch.tensor([0, 0, 1])
    queries = torch.tensor([[1.0], [0], [0]], device=device)
    assert ops.pair_loss(queries, keys, groups.to(device)).loss.item() == pytest.approx(math.log(2))


def test_two_views_with_a_vote_for_each_key_give_nt_xent(device):
    codes, rows = torch.randn(10, 4, device=device), torch.arange(10, device=device)
    scores = 5 * F.cosine_similarity(codes[:, None], codes, dim=2)
    expected = F.cross_entropy(scores.fill_diagonal_(-math.inf), rows.roll(5))
    found = ops.pair_loss(codes, codes.roll(5, 0), rows % 5, "cosine", 5, balanced=False)
    assert_near(found.loss, expected, 1e-5)


def test_the_discrepancy_of_two_pairs_on_a_line(device):
    x, groups = torch.tensor([[0.0], [0], [1], [1]], device=device), torch.tensor([3, 3, 8, 8])
    groups, apart = groups.to(device), sum(math.exp(-2 * c) for c in (1, 3, 9)) / 3
    assert ops.group_discrepancy(x, groups).item() == pytest.approx(1 - apart)
    assert ops.group_discrepancy(5 * x + 2, groups).item() == pytest.approx(1 - apart)
    assert ops.group_discrepancy(x, groups.roll(1)).item() == pytest.approx((apart - 1) / 2)
    for without_both_kinds in (0 * groups, torch.arange(4, device=device)):
        assert ops.group_discrepancy(x, without_both_kinds).item() == 0


def test_distances_with_a_group_for_each_row(device):
    (queries, keys), rows = torch.randn(2, 7, 3, device=device), torch.arange(7, device=device)
    expected = F.cross_entropy(-2 * torch.cdist(queries, keys).square(), rows)
    assert_near(ops.pair_loss(queries, keys, rows, "distance", 2).loss, expected, 1e-5)


X, GROUPS = torch.tensor([[1.0], [10], [2], [6]]), torch.tensor([5, 0, 5, 5])


def test_fellows_on_paper(device):
    found = ops.compare_fellows(X.to(device), GROUPS.to(device), near=2)
    distances = [2 / 3 * 9, 0, 2 / 3 * 2.25, 2 / 3 * 20.25]
    assert found.mean[:, 0].tolist() == pytest.approx([4, 10, 3.5, 1.5])
    assert found.spread.item() == pytest.approx(sum(2 * math.log1p(d / 2) for d in distances) / 4)


def test_sampling_from_fellows_on_paper(device):
    mu, groups = X.repeat(1, 2).to(device), GROUPS.to(device)
    prior = dict.fromkeys(["prior_mu", "prior_logvar"], mu.new_tensor([2, 0]))
    found = ops.sample_fellows(mu, mu / 2, groups, 1, noise=torch.ones_like(mu), **prior)
    pooled = torch.tensor([[1, 4], [10, 10], [2, 3.5], [6, 1.5]])
    kl = torch.distributions.kl_divergence(
        torch.distributions.Normal(pooled, (pooled / 4).exp()),
        torch.distributions.Normal(torch.tensor([2.0, 0]), torch.tensor([math.e, 1])),
    )
    expected = pooled + (pooled / 4).exp(), kl.sum(1), *kl.mean(0), pooled, pooled / 2
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted, 1e-5)


def test_a_game_is_the_two_losses_of_all_judges(device):
    first, second, third, fourth = torch.randn(4, 4200, 1, device=device)
    found = ops.adversarial_losses([(first, second), (third, fourth)])
    assert_near(found[0], ops.discriminator_loss(*torch.cat([first, third], 1).chunk(2)), 1e-5)
    assert_near(found[1], ops.generator_loss(torch.cat([second, fourth], 1)[2100:]), 1e-5)


def test_standardize_is_batch_norm(device):
    x = 100 + torch.randn(70, 19, device=device)
    expected = F.batch_norm(x.double(), None, None, training=True, eps=0.03)
    assert_near(ops.standardize(x, 0.03), expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("repeats", [1, 30])
def test_tracked_signal_on_paper(dtype, repeats, device):
    def columns(*values):
        return torch.tensor(values, dtype=dtype, device=device).repeat_interleave(repeats)

    signal, noise, mask = (columns(*[value] * 5) for value in (0, 1, 7))
    spreads = columns(20, 4, 2, 0.2, 0.02)
    mu, logvar = torch.stack([3 + spreads, 3 - spreads]), columns(1, 5, 5, 1, 1).log().expand(2, -1)
    ops.track_signal_(signal, noise, mask, mu, logvar, [3 * repeats, 2 * repeats], 0.5, 0.1, 2)
    assert_near(signal, columns(200, 8, 2, 0.02, 0.0002), 1e-4)
    assert_near(noise, columns(1, 3, 3, 1, 1), 1e-5)
    assert torch.equal(mask, columns(1, 1, 0, 1, 0))
    assert mask._version > 0
