import pytest
import torch

from groupdis import ops
from tests.ops.cases import DTYPES, TOLERANCE


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 28, 28), (3, 37, 53), (5, 31, 3)], ids=str)
@pytest.mark.parametrize("warp", [False, True])
@pytest.mark.parametrize("color", [False, True])
def test_agrees_with_grid_sample(dtype, shape, warp, color, device):
    images = torch.randint(256, (4, *shape), dtype=torch.uint8, device=device)
    for count in (0, 1, 5):
        index = torch.arange(3, 3 + count, device=device) % 4
        maps = (torch.eye(2, 3) + torch.randn(count, 2, 3) * 0.4).to(device) if warp else None
        colors = torch.rand(count, max(shape[0], 3), device=device) if color else None
        batch = ops.gather_images(images, index, maps, colors, dtype)
        with ops.backend("torch"):
            expected = ops.gather_images(images, index, maps, colors, torch.float64)
        assert batch.dtype is dtype
        torch.testing.assert_close(batch.double(), expected, rtol=0, atol=TOLERANCE[dtype])


def test_a_plain_gather_is_exact(device):
    images = torch.arange(256, dtype=torch.uint8).view(2, 2, 8, 8)
    for layout in (torch.contiguous_format, torch.channels_last):
        stored = images.to(device, memory_format=layout)
        batch = ops.gather_images(stored, torch.tensor([1, 0], device=device))
        assert torch.equal(batch.cpu(), images.flip(0) / 255)


@pytest.mark.parametrize("shift", [1e30, -1e30, torch.inf, torch.nan])
def test_wild_maps_read_nothing_outside(shift, device):
    images = torch.full((1, 1, 5, 5), 255, dtype=torch.uint8, device=device)
    maps = torch.tensor([[[1, 0, shift], [0, 1, shift]]], device=device)
    batch = ops.gather_images(images, torch.tensor([0], device=device), maps)
    assert batch.isnan().all() if shift != shift else (batch == 0).all()
