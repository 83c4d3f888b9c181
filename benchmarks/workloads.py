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
    trainer: Any
    if name == "context":
        trainer = recipes.context_vae(images, model=model, **settings)
        trainer.source.batch_size = batch
    elif name == "thesis":
        trainer = recipes.group_aae(images, preset="thesis", model=model, **settings)
        trainer.source.members = batch
    else:
        network = {"network": FIXED_CNN} if name == "fixed CNN" else {}
        trainer = recipes.group_aae(images, model=network | (model or {}), **settings)
        trainer.source.groups_per_batch = batch // trainer.source.members
    return Trainer(trainer.model, trainer.source, trainer.settings)
