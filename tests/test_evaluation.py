import math

import pytest
import torch

from groupdis.evaluation import probes
from groupdis.evaluation.context import turn_per_step
from groupdis.evaluation.pictures import psnr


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
    assert probes.strongest_probe(*split(codes, classes)) == pytest.approx(0.25, abs=0.06)
    assert probes.strongest_probe(*split(codes, torch.rand(2000, 2))) == pytest.approx(0, abs=0.03)
    assert probes.chance(probes.Labelled(codes, torch.tensor([3, 3, 3, 1]))) == 0.75


def test_psnr_comes_from_the_mean_error_of_the_whole_set():
    pairs = [(torch.zeros(3, 2), torch.zeros(3, 2)), (torch.zeros(1, 2), torch.full((1, 2), 0.2))]
    assert psnr(pairs) == pytest.approx(20)


def test_a_circle_turns_by_its_step_and_noise_by_120_degrees():
    angles = torch.arange(120, dtype=torch.float64) * math.pi / 60
    assert turn_per_step(torch.stack([angles.cos(), angles.sin()], 1)[None]) == pytest.approx(3)
    assert turn_per_step(torch.randn(20, 120, 64)) == pytest.approx(120, abs=1)
