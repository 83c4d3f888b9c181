import math

import pytest
import torch
import torch.nn.functional as F

from groupdis.data import Affine
from groupdis.evaluation import dci, digits, metrics, mig, probes, score_codes, write_report
from groupdis.evaluation.context import turn_per_step
from groupdis.pictures import psnr


def split(codes, targets):
    return map(probes.Labelled, codes.split(1500), targets.split(1500))


def test_a_tiny_nonlinear_leak_is_found_beside_a_constant_dimension():
    codes = torch.randn(2000, 3) * torch.tensor([1e-4, 1e-4, 0])
    classes = 5 + 2 * (codes[:, 0] * codes[:, 1] > 0)
    assert probes.linear_probe(*split(codes, classes)) < 0.65
    assert probes.mlp_probe(*split(codes, classes)) > 0.95
    assert probes.neighbour_probe(*split(codes, classes)) > 0.9
    assert probes.mlp_probe(*split(codes, 9 + codes[:, :2].abs() * 1e3)) > 0.98


def test_unrelated_codes_score_chance():
    codes, classes = torch.randn(2000, 4), torch.randint(4, (2000,))
    for probe in probes.PROBES.values():
        assert probe(*split(codes, classes)) == pytest.approx(0.25, abs=0.06)
        assert probe(*split(codes, torch.rand(2000, 2))) < 0.02


def test_probes_count_a_rare_class_as_much_as_a_common_one():
    assert probes.chance(torch.tensor([3, 3, 3, 1])) == 0.5
    assert probes.score(torch.tensor([3, 3, 3, 1]), torch.tensor([3, 3, 3, 3])) == pytest.approx(
        0.5
    )
    rare = (torch.arange(2000) % 10 == 0).long()
    codes = torch.randn(2000, 1) + 1.5 * rare[:, None]
    for probe in probes.PROBES.values():  # the best is 0.77, and a fit that is not balanced 0.64
        assert probe(*split(codes, rare)) > 0.7


GROUPS = torch.arange(1200) % 6
SHAPES = torch.randint(4, (1200,), generator=torch.Generator().manual_seed(0))


def codes_of(*factors):
    return torch.cat([F.one_hot(f) + 0.05 * torch.randn(1200, 1 + f.max()) for f in factors], 1)


@pytest.mark.parametrize(
    ("instance", "group", "factors", "expected"),
    [
        ([SHAPES], [GROUPS], True, ["pass", "pass"]),
        ([SHAPES, GROUPS], [GROUPS], True, ["fail", "pass"]),
        ([SHAPES], [GROUPS, SHAPES], True, ["pass", "fail"]),
        ([SHAPES], [SHAPES * 0], True, ["fail", "fail"]),
        ([SHAPES], [GROUPS, SHAPES], False, ["pass", "fail"]),
    ],
)
def test_verdicts(instance, group, factors, expected):
    known = {"shape": SHAPES} if factors else None
    found = score_codes(codes_of(*instance), codes_of(*group), groups=GROUPS, factors=known)
    assert [verdict.result for verdict in found.verdicts.values()] == expected
    assert 0 <= found.scores["within_group_share_group"] < 1.01


def test_a_leak_that_too_few_images_cannot_prove_does_not_pass():
    rare = (torch.arange(1200) % 29 == 0).long()
    factors = {"shape": SHAPES, "rare": rare}
    found = score_codes(
        codes_of(SHAPES, rare), codes_of(GROUPS, rare), groups=GROUPS, factors=factors
    )
    assert found.verdicts["instance_in_group"].result != "pass"
    assert "rare" in found.verdicts["instance_in_group"].reason


def test_a_leak_is_found_among_few_small_groups():
    groups = torch.arange(120) // 4
    codes = torch.randn(30, 8)[groups] + 0.01 * torch.randn(120, 8)
    assert score_codes(codes, codes, groups=groups).verdicts["group_in_instance"].result == "fail"


def test_a_constant_code_fails_and_nothing_known_is_not_measured():
    constant = score_codes(torch.zeros(1200, 2), codes_of(GROUPS).numpy(), groups=GROUPS)
    assert {verdict.result for verdict in constant.verdicts.values()} == {"fail"}
    unknown = score_codes(codes_of(SHAPES), codes_of(GROUPS))
    assert {verdict.result for verdict in unknown.verdicts.values()} == {"not measured"}


def test_the_factors_themselves_score_1_and_shuffled_ones_0():
    factors = [torch.randint(5, (4000,)), torch.rand(4000, 1)]
    spare = [torch.ones(4000, 1), torch.randn(4000, 3)]
    codes = torch.cat([factors[0][:, None], factors[1], *spare], dim=1)
    assert mig(codes, factors) > 0.95
    assert min(dci(codes, factors).values()) > 0.95
    shuffled = codes[torch.randperm(4000)]
    assert mig(shuffled, factors) < 0.02
    assert max(dci(shuffled, factors).values()) < 0.05


def test_retrieval_variance_and_prior_distance_by_hand():
    codes, groups = torch.tensor([[0.0], [2], [3], [9]]), torch.tensor([0, 0, 1, 1])
    assert metrics.retrieval(codes, groups) == pytest.approx((0.5, (1 + 1 / 2 + 1 / 3 + 1) / 4))
    assert metrics.within_group_share(codes, groups) == pytest.approx((20 / 2) / 15)
    samples = torch.randn(5000, 6)
    assert metrics.prior_distance(torch.randn(5000, 6), samples) < 0.06
    assert metrics.prior_distance(samples + 2, samples) == pytest.approx(2, rel=0.1)


def test_names_in_the_report_stay_text(tmp_path):
    name = "<script>alert(1)</script>"
    found = score_codes(codes_of(SHAPES), codes_of(GROUPS), factors={name: SHAPES})
    page = write_report(tmp_path, found).read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_slant_and_thickness_follow_the_stroke():
    bars = torch.zeros(2, 1, 28, 28)
    bars[0, :, 2:26, 13:15] = bars[1, :, 2:26, 12:16] = 1
    thin, thick = digits.thickness(bars)
    assert thick / thin == pytest.approx(2, abs=0.2)
    leaning = digits.slant(Affine(shear=(20, 0))(bars)).rad2deg().abs()
    assert leaning.tolist() == pytest.approx([20, 20], abs=1)


def test_psnr_comes_from_the_mean_error_of_the_whole_set():
    pairs = [(torch.zeros(3, 2), torch.zeros(3, 2)), (torch.zeros(1, 2), torch.full((1, 2), 0.2))]
    assert psnr(pairs) == pytest.approx(20)


def test_a_circle_turns_by_its_step_and_noise_by_120_degrees():
    angles = torch.arange(120, dtype=torch.float64) * math.pi / 60
    assert turn_per_step(torch.stack([angles.cos(), angles.sin()], 1)[None]) == pytest.approx(3)
    assert turn_per_step(torch.randn(20, 120, 64)) == pytest.approx(120, abs=1)
