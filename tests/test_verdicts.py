"""Verdicts on codes whose leaks are known. scripts/calibrate_verdicts.py runs many more."""

import math
import re

import pytest
import torch
from torch import arange, cat, rand, randn

from groupdis.evaluation import Evaluation, probes, score_codes, summary, write_report
from groupdis.evaluation.dependence import TOLERANCE, Searcher
from groupdis.evaluation.folds import Folds
from groupdis.evaluation.leaks import find_leaks, judged_rows
from groupdis.evaluation.searches import Target
from groupdis.evaluation.shares import Span
from groupdis.evaluation.verdicts import SMALL_GROUPS, Verdict
from scripts import calibrate_verdicts as calibration

FIRST, SECOND = "group_in_instance", "instance_in_group"
IDS = arange(2000) % 20


@pytest.fixture(autouse=True)
def _linear_probe_only(monkeypatch):
    """The probes decide nothing here, and take most of the time."""
    monkeypatch.setattr(probes, "PROBES", dict.fromkeys(probes.PROBES, probes.linear_probe))


def group_code(ids=IDS, dimensions=4):
    return 3 * randn(int(ids.max()) + 1, dimensions)[ids] + 0.1 * randn(len(ids), dimensions)


def results(found):
    return [verdict.result for verdict in found.verdicts.values()]


def test_the_statistic_by_hand():
    # Within cells, ordered pairs give 2 * (1 * 3) and 2 * (-2 * -2), of a sum of squares of 18.
    span = Span(torch.ones(4, 1), torch.tensor([0, 0, 1, 1]))
    assert span.shares(torch.tensor([[1.0], [3], [-2], [-2]])).item() == pytest.approx(14 / 18)


def test_contrasts_are_orthonormal_and_blind_to_groups():
    folds = Folds(torch.tensor([0, 1, 1, 0, 1, 2, 2, 1]), within=True)
    rows = folds.contrasts(torch.eye(8))
    torch.testing.assert_close(rows @ rows.T, torch.eye(5))
    assert not folds.contrasts(10.0 * folds.groups[:, None]).any()


@pytest.mark.parametrize("share", [0.05, 0.3, 0.8])
def test_the_effect_is_the_share_that_was_planted(share):
    factor, code = randn(4000, 1), randn(4000, 4)
    code[:, :1] = share**0.5 * factor + (1 - share) ** 0.5 * code[:, :1]
    found = Searcher(code).measure(Target(factor))
    assert found.low < share < found.high
    assert found.high - found.low < 0.1


def quick_cases(leaking):
    """Every target and kind of leak, with the layouts and sizes of code dealt out in turn."""
    layouts = [(2, True, 16), (10, False, 64), (100, True, 2), (10, True, 16), (2, False, 2)]
    kinds = {c[:2]: None for c in calibration.cases([(0, 0)], [0], 0) if bool(c.leak) == leaking}
    for number, kind in enumerate([*kinds] * (1 if leaking else 5)):
        yield calibration.Case(*kind, 2000, *layouts[number % len(layouts)])


def test_independent_codes_pass():
    given = [calibration.judge(case).result for case in quick_cases(leaking=False)]
    assert "fail" not in given
    assert given.count("pass") >= 0.9 * len(given) > 20


def test_leaks_of_three_times_the_tolerance_fail():
    given = [calibration.judge(case).result for case in quick_cases(leaking=True)]
    assert "pass" not in given
    assert given.count("fail") >= 0.95 * len(given) > 30


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (("group", None, 20_000, 10_000, False, 2), "pass"),
        (("group", "one bit", 20_000, 10_000, True, 2), "fail"),
        (("group", None, 2000, 10, False, 256), "pass"),
        (("group", "rotated", 2000, 10, False, 256), "fail"),
        (("group", "rotated", 2000, 1000, False, 256), "not measured"),
        (("group", "rotated", 200, 2, False, 256), "not measured"),
        (("continuous", "spread", 2000, 1000, False, 2), "fail"),
        (("continuous", "spread", 2000, 500, False, 16), "fail"),
        (("continuous", "per group", 2000, 1000, False, 2), "fail"),
        (("continuous", "per group", 2000, 500, False, 16), "fail"),
        (("correlated", "spread", 2000, 1000, False, 2), "not measured"),
    ],
)
def test_the_extremes(case, expected):
    assert calibration.judge(calibration.Case(*case)).result == expected


def test_no_clear_leak_passes_on_few_images():
    every = calibration.cases([(60, 15), (200, 2)], [16], 0)
    given = [calibration.judge(case).result for case in every if case.leak and case.long_tailed]
    assert len(given) == 70
    assert "pass" not in given


def test_the_advised_number_of_images_settles_it():
    few = calibration.judge(calibration.Case("group", None, 200, 50, False, 16))
    assert few.result == "not measured"
    needed = int(re.search(r"About ([\d,]+) held-out", few.advice)[1].replace(",", ""))
    assert 200 < needed < 3000
    enough = calibration.Case("group", None, needed, needed // 4, False, 16)
    assert calibration.judge(enough).result == "pass"


def test_perfect_codes_on_unequal_groups_pass():
    ids = (arange(1000) < 80).long()
    found = score_codes(randn(1000, 4), ids[:, None] + 0.01 * randn(1000, 2), groups=ids)
    assert results(found) == ["pass", "pass"]
    assert found.readings[0].chance == 0.5


@pytest.mark.parametrize("groups", [2, 40])
def test_a_perfect_code_passes_when_all_groups_share_their_views(groups):
    ids, views = arange(2000) % groups, arange(2000) // groups
    code = randn(2000, 8)[views] + 0.05 * randn(2000, 8)
    assert Searcher(code).measure(Target(ids)).high < TOLERANCE / 2


def test_a_factor_that_differs_mostly_between_groups_is_no_leak():
    ids, traits, own = arange(2000) // 4, randn(500, 4), rand(2000, 1)
    age = 40 + 12 * traits[ids, 0] + own[:, 0]
    rounded = traits[ids] + own - own
    assert not torch.equal(rounded, traits[ids])
    for group in (rounded, traits[ids] + 0.1 * randn(2000, 4)):
        found = score_codes(own, group, groups=ids, factors={"age": age})
        assert found.verdicts[SECOND].result == "pass"


def test_leaks_that_no_single_dimension_shows_fail():
    bit, code = (IDS % 2 * 2 - 1.0), randn(2000, 32)
    code[:, 1] = code[:, 1].abs() * code[:, 0].sign() * bit
    assert Searcher(code).measure(Target(IDS)).low > TOLERANCE
    bursts = randn(1000, 8).repeat(2, 1) + 0.01 * randn(2000, 8)  # two near copies of each image
    assert Searcher(bursts).measure(Target(IDS)).low > 0.9


def test_a_rare_class_among_common_ones_is_not_diluted():
    classes, group = torch.randint(3, (2000,)).where(rand(2000) > 0.04, 3), group_code()
    group[:, 0] += 0.15 * (classes == 3)
    found = score_codes(randn(2000, 2), group, groups=IDS, factors={"hat": classes})
    assert found.verdicts[SECOND].result == "fail"
    assert "rare class" in found.verdicts[SECOND].reason


def test_ids_alone_give_both_verdicts():
    pose, group = rand(2000, 2), group_code()
    assert results(score_codes(pose, group, groups=IDS)) == ["pass", "pass"]
    folded = cat([group, (pose[:, :1] - 0.5).abs()], 1)
    assert results(score_codes(pose, folded, groups=IDS)) == ["pass", "fail"]


def test_a_pass_says_what_small_groups_cannot_show():
    for size in (2, 100):
        ids = arange(2000) // size
        found = score_codes(randn(2000, 2), group_code(ids, 16), groups=ids).verdicts[SECOND]
        assert found.result == "pass"
        assert (SMALL_GROUPS in found.reason) == (size == 2)


def test_all_images_are_searched_for_what_a_sample_cannot_show():
    case = calibration.Case("continuous", None, 6000, 1500, False, 32)
    codes, ids, factors, cause = calibration.simulate(case)
    sample = judged_rows(arange(6000), ids, 2500)

    def leak(rows=None):
        return find_leaks("instance", codes, ids, factors, "group", rows)[0][0]

    assert (leak(sample).result, leak(sample).found.each_group) == ("pass", False)
    assert (leak().result, leak().found.each_group) == ("pass", True)
    outside = ~torch.isin(arange(6000), sample)
    codes["group"] += 0.3 * (outside * cause)[:, None] * randn(1500, 32)[ids]
    assert (leak(sample).result, leak().result) == ("pass", "fail")


def test_pairs_that_differ_in_two_spreads_at_once_are_not_blamed():
    ids = arange(2000) // 2
    scales = randn(1000, 1).mul(0.6).exp()[ids]
    found = Searcher(scales * randn(2000, 2), ids).measure(Target(scales * randn(2000, 1)))
    assert found.low < TOLERANCE < found.high
    assert found.needed == math.inf


@pytest.mark.parametrize("size", [2, 4, 50])
def test_a_leak_in_a_spread_has_one_effect_in_groups_of_any_size(size):
    case = calibration.Case("continuous", "spread", 6000, 6000 // size, False, 2)
    assert calibration.judge(case).effect == pytest.approx(0.3, abs=0.08)


def test_the_oracle_needs_larger_groups_for_larger_codes():
    pairs = calibration.Case("continuous", "per group", 2000, 1000, False, 256)
    assert calibration.oracle_refusals(pairs) > 0.9
    assert calibration.oracle_refusals(pairs._replace(dimensions=2)) < 0.01
    assert calibration.oracle_refusals(pairs._replace(groups=10)) < 0.01


@pytest.mark.parametrize("leaking", ["seen", "unseen"])
def test_unseen_groups_decide_and_seen_ones_are_shown(leaking):
    unseen, instance = IDS >= 15, randn(2000, 2)
    instance[:, 0] += (IDS % 2 * 2 - 1) * (unseen if leaking == "unseen" else ~unseen)
    found = score_codes(instance, group_code(), groups=IDS, test=unseen | (arange(2000) < 600))
    on = {name: leaks[0].result for name, leaks in found.leaks.items()}
    expected, other = ("fail", "pass") if leaking == "unseen" else ("pass", "fail")
    assert on == {
        "unseen groups": expected,
        "seen groups (held-out images)": other,
        "seen groups (training images)": other,
    }
    assert found.verdicts[FIRST].result == expected
    assert found.verdicts[FIRST].reason.startswith("On unseen groups")


def test_training_images_do_not_stand_in_for_too_few_unseen_ones():
    ids = arange(2000) // 5
    found = score_codes(randn(2000, 2), group_code(ids), groups=ids, test=ids < 3)
    assert results(found) == ["not measured"] * 2
    assert not found.passed


def test_a_circular_factor_wraps_around():
    degrees = torch.randint(-4, 5, (2000,)) * 5 % 360  # from 340 through 0 to 20
    turned = (degrees + 360 * torch.randint(3, (2000,))).float()
    instance = degrees.float().deg2rad().sin()[:, None] + 0.01 * randn(2000, 1)
    group = group_code()
    group[:, 0] += degrees.float().deg2rad().sin() * (IDS % 2 * 2 - 1)
    ways = [(degrees, ["yaw"]), (turned, "yaw"), (turned.deg2rad(), {"yaw": math.tau})]
    found = [
        score_codes(instance, group, groups=IDS, factors={"yaw": values}, circular=circular)
        for values, circular in ways
    ]
    assert [x.verdicts[SECOND].result for x in found] == ["fail"] * 3
    read = [x.readings[0].figure("instance") for x in found]
    assert read == pytest.approx([0.5] * 3, abs=0.02)  # all of the sine, and none of the cosine


@pytest.mark.parametrize(
    ("circular", "message"),
    [(["pitch"], "the factors are"), (["name"], "holds text"), ({"yaw": 0}, "positive number")],
)
def test_a_bad_circular_factor_is_refused(circular, message):
    factors = {"yaw": rand(4), "name": list("abab")}
    with pytest.raises(ValueError, match=message):
        score_codes(randn(4, 2), randn(4, 2), factors=factors, circular=circular)


def test_a_group_code_that_ignores_the_groups_fails():
    found = score_codes(randn(2000, 2), randn(2000, 2), groups=IDS)
    assert results(found) == ["fail", "fail"]
    assert "no better than luck" in found.verdicts[FIRST].reason


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        (["pass", "pass"], True),
        (["pass", "not measured"], True),
        (["pass", "fail"], False),
        (["not measured"] * 2, False),
    ],
)
def test_what_a_check_accepts(given, passed):
    verdicts = {name: Verdict(result, "") for name, result in zip("ab", given, strict=True)}
    assert Evaluation(verdicts).passed == passed


def test_the_page_and_the_notebook_show_the_same_findings(tmp_path):
    name, pose, group = "<i>$\\x$</i>", rand(2000), group_code()
    instance = cat([pose[:, None], group[:, :1], group[:, :1], torch.zeros(2000, 1)], 1)
    found = score_codes(instance, group + pose[:, None], groups=IDS, factors={name: pose})
    # Distinct figures show which probe each place quotes.
    found.readings[0].scores["instance"] = {"linear": 0.938, "mlp": 0.875, "neighbours": 0.5}
    page, cell = write_report(tmp_path, found).read_text(), found._repr_html_()
    assert cell in page
    assert "<i>" not in page
    opening = cell[: cell.index("<h2>Leaks")]
    assert [opening.count(part) for part in ("<img", "What to try", ">Fail<")] == [2, 2, 2]
    assert (tmp_path / f"leak_{SECOND}.png").exists()
    for text in (page, summary(found)):
        assert "2 of 4" in text
        assert "0.875" in text
        assert "0.938" not in text
    assert found.as_json()["scores"][f"{name}_from_instance"] == 0.875
