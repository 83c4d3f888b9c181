"""The training runs that are timed."""

from functools import cache
from typing import Any

import torch

from benchmarks.measure import DEVICE
from groupdis import Trainer, ops, recipes
from groupdis.data import Digits, load_mnist
from groupdis.nn import Network

FIXED_CNN = Network(channels=(32, 64), hidden=(256,))
OWN_BATCH = {"default": 64, "context": 64, "thesis": 100, "fixed CNN": 128}
# Without bf16 instructions the baselines' products are emulated, which says nothing about us.
PRECISIONS = ["fp32", "bf16"] if ops.fast_at_bfloat16(DEVICE) else ["fp32"]


@cache
def digits() -> tuple[Digits, Digits]:
    return load_mnist()


def workload(
    name: str,
    batch: int | None = None,
    precision: str = "auto",
    model: dict | None = None,
    shape: tuple[int, int, int] | None = None,
    **settings: Any,
) -> Trainer:
    """Train on the digits or, given a `shape`, on 200 groups of smooth random images."""
    images, groups, batch = digits()[0].images, None, batch or OWN_BATCH[name]
    if shape:
        coarse = torch.rand(1000, shape[0], 6, 6, generator=torch.Generator().manual_seed(0))
        images = torch.nn.functional.interpolate(255 * coarse, shape[1:], mode="bilinear").byte()
        groups = torch.arange(1000) % 200
    settings |= {"device": DEVICE.type, "precision": precision}
    if name == "context":
        return recipes.context_vae(images, model=model, batch_size=batch, **settings)
    network = {"network": FIXED_CNN} if name == "fixed CNN" else {}
    if shape:
        settings |= {"members": 4, "augment": False}  # as for the digits
    preset = "thesis" if name == "thesis" else "default"
    return recipes.grouped(images, groups, preset, network | (model or {}), batch, **settings)
