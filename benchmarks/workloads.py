"""The training runs that are timed."""

from functools import cache
from typing import Any

from benchmarks.measure import DEVICE
from groupdis import Trainer, ops, recipes
from groupdis.data import Digits, load_mnist
from groupdis.nn import Network

FIXED_CNN = Network(channels=(32, 64), hidden=(256,))
OWN_BATCH = {"thesis": 100, "default": 64, "fixed CNN": 128, "context": 64}
# Without bf16 instructions the baselines' products are emulated, which says nothing about us.
PRECISIONS = ["fp32", "bf16"] if ops.fast_at_bfloat16(DEVICE) else ["fp32"]


@cache
def digits() -> tuple[Digits, Digits]:
    return load_mnist()


def workload(
    name: str, batch: int, precision: str, model: dict | None = None, **settings: Any
) -> Trainer:
    images = digits()[0].images
    settings |= {"device": DEVICE.type, "precision": precision}
    if name == "context":
        return recipes.context_vae(images, model=model, batch_size=batch, **settings)
    network = {"network": FIXED_CNN} if name == "fixed CNN" else {}
    preset = "thesis" if name == "thesis" else "default"
    return recipes.grouped(images, None, preset, network | (model or {}), batch, **settings)
