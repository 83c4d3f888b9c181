"""The augmentation kernel against grid_sample and kornia, and how much of it a GPU hides."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from benchmarks.measure import DEVICE, Job
from benchmarks.workloads import workload
from groupdis import ops
from groupdis.data import Jitter
from groupdis.nn.graph import WARMUP_STEPS


@pytest.mark.parametrize("shape", [(256, 1, 28, 28), (64, 3, 128, 128), (100, 2, 37, 53)], ids=str)
def test_warp(shape: tuple[int, int, int, int], race: Callable, row: Callable) -> None:
    count, _, height, width = shape
    images = torch.randint(256, (4096, *shape[1:]), dtype=torch.uint8, device=DEVICE)
    index = torch.randint(len(images), (count,), device=DEVICE)
    maps = Jitter().draw((count,), (height, width), torch.Generator()).to(DEVICE)
    # Each rival is handed its maps ready, in its own convention.
    half = torch.tensor([width / 2, height / 2, 1], device=DEVICE)
    theta = maps * half / half[:2, None]

    def floats() -> torch.Tensor:
        return images.index_select(0, index).float().div_(255)

    def grid_sample() -> torch.Tensor:
        grid = F.affine_grid(theta, list(shape), align_corners=False)
        return F.grid_sample(floats(), grid, align_corners=False)

    rivals: dict[str, Job] = {"grid_sample": grid_sample, "compiled": torch.compile(grid_sample)}
    if find_spec("kornia"):
        from kornia.geometry import invert_affine_transform, warp_affine

        centre = half[:2] - 0.5
        from_corner = maps.clone()
        from_corner[..., 2] += centre - maps[..., :2] @ centre
        forward = invert_affine_transform(from_corner)
        rivals["kornia"] = lambda: warp_affine(floats(), forward, (height, width))
    ours = ops.gather_images(images, index, maps)
    for rival in rivals.values():
        torch.testing.assert_close(rival(), ours, rtol=0, atol=0.02)
    time = race({"ours": lambda: ops.gather_images(images, index, maps), **rivals})
    eager = min(time[name] for name in rivals if name != "compiled")
    row(
        "Gather, warp and convert a batch, µs",
        {
            "shape": "x".join(map(str, shape)),
            **{name: f"{seconds * 1e6:.0f}" for name, seconds in time.items()},
            "vs fastest eager": f"{eager / time['ours']:.1f}x",
            "vs compiled": f"{time['compiled'] / time['ours']:.1f}x",
        },
    )


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("batch", [64, 1024])
def test_overlap(batch: int, race: Callable, row: Callable) -> None:
    trainers = {
        name: workload("context", batch, "auto", overlap=name == "overlapped")
        for name in ("in line", "overlapped", "no batches")
    }
    trainers["no batches"].feed.load(0)
    trainers["no batches"].feed.load = lambda step: None  # type: ignore[method-assign, assignment, return-value]
    with ExitStack() as stack:
        steps = {name: stack.enter_context(trainer.running()) for name, trainer in trainers.items()}
        for step in [*steps.values()] * (WARMUP_STEPS + 1):
            step()
        time = race(steps, 101)
    hidden = (time["in line"] - time["overlapped"]) / (time["in line"] - time["no batches"])
    cells = {name: f"{seconds * 1e6:.0f}" for name, seconds in time.items()}
    row(
        "Context VAE steps by where batches are built, µs",
        {"batch": str(batch), **cells, "hidden": f"{hidden:.0%}"},
    )
