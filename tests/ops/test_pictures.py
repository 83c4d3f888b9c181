"""The ops on whole pictures, on cases that can be worked out on paper and against their twins."""

import pytest
import torch

from groupdis import ops, reference
from tests.ops.cases import assert_near

SHAPES = [(2, 3, 20, 45), (1, 1, 2, 2), (3, 2, 7, 5), (1, 1, 1, 40), (0, 3, 8, 8)]


@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_a_blend_shifts_by_whole_pixels_and_repeats_the_edge(backend, device):
    base, first, second = torch.rand(3, 2, 3, 6, 9, device=device)
    planes = torch.tensor([1, -0.5, 1, -1, 0.25, 0.25, 0.25], device=device)
    with ops.backend(backend):
        made = ops.blend_warped(base, first, second, planes[:, None, None].expand(2, 7, 6, 9), 2)
    lines, columns = [0, 0, 1, 2, 3, 4], [2, 3, 4, 5, 6, 7, 8, 8, 8]
    assert_near(made, base + 0.25 + (first - second)[:, :, lines][..., columns], 1e-5)


@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_the_likeness_of_flat_pictures(backend, device):
    picture = torch.rand(2, 3, 12, 12, device=device, dtype=torch.float64)
    with ops.backend(backend):
        assert ops.likeness_loss(picture, picture).item() == pytest.approx(0, abs=1e-9)
        found = ops.likeness_loss(0 * picture + 0.2, 0 * picture + 0.6).item()
    assert found == pytest.approx(1 - (0.24 + 1e-4) / (0.4 + 1e-4) + 0.4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels_and_their_gradients_match_the_twins(shape, device):
    *pictures, wanted = torch.rand(4, *shape, device=device, dtype=torch.float64)
    steering = torch.randn(shape[0], 4 + shape[1], *shape[2:], device=device, dtype=torch.float64)
    free, found = (steering.requires_grad_(), wanted.requires_grad_()), []
    for side in (ops, reference):
        loss = 3 * side.likeness_loss(side.blend_warped(*pictures, steering, 4.0), wanted)
        found.append([loss, *torch.autograd.grad(loss, free)])
    torch.testing.assert_close(*found)


def test_a_blend_is_differentiable_in_its_pictures_too(device):
    operands = [torch.rand(1, c, 3, 4, device=device).double() for c in (2, 2, 2, 6)]
    assert torch.autograd.gradcheck(ops.blend_warped, [x.requires_grad_() for x in operands])


def test_wild_shifts_read_only_the_picture(device):
    picture, steering = torch.ones(1, 1, 4, 20, device=device), torch.ones(1, 5, 4, 20)
    steering[0, :2, :3] = torch.tensor([1e30, -torch.inf, torch.nan])[:, None]
    made = ops.blend_warped(picture, picture, picture, steering.to(device))[0, 0]
    assert made[:2].eq(2).all()
    assert made[2].isnan().all()


@pytest.mark.parametrize("backend", ops.BACKENDS)
def test_a_warp_may_repeat_the_edge(backend, device):
    images = torch.arange(12, dtype=torch.uint8, device=device).view(1, 1, 3, 4) + 100
    maps = torch.tensor([[[1.0, 0, 2], [0, 1, -1]]], device=device)
    with ops.backend(backend):
        made = ops.gather_images(images, maps.new_zeros(1).long(), maps, repeat_edge=True)
    assert_near(made, images[:, :, [0, 0, 1]][..., [2, 3, 3, 3]] / 255, 1e-5)
