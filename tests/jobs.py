"""What the processes of test_processes.py run."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from groupdis import Settings, Trainer, data, ops, reference
from groupdis.models import ContextVAE, GroupAAE, GroupVAE
from groupdis.nn import GaussianPrior
from groupdis.training import runs
from tests.trainers import CNN, IMAGES, LABELS, tiny


def long(out, resume="", fault=""):
    trainer = tiny(steps=200, checkpoint_seconds=0)

    def die(progress):
        if fault and trainer.ranks.rank == 1 and trainer.steps_done == 70:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    trainer.model.schedules["reconstruction"] = die
    trainer.fit(out, bool(resume), progress=False)


def fix_noise():
    """A row's noise is made a function of that row, so that it cannot depend on the ranks."""
    reference.standard_normal = lambda like: (like.detach() + torch.arange(like.shape[1])).sin()
    GaussianPrior.forward = lambda prior, count: torch.arange(prior.dims).cos().expand(count, -1)


def lightning(out, devices):
    """The example's module, with plain descent so that the weights show the gradients."""
    import lightning

    from examples.with_lightning import Grouped

    fix_noise()
    torch.manual_seed(0)
    source = data.GroupedImages(IMAGES, LABELS, 6, 3)
    module = Grouped(GroupAAE(source.image_shape, network=CNN), source)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1e-3)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=int(devices), max_epochs=1, limit_train_batches=2, **off
    )
    with ops.backend("torch"):
        trainer.fit(module)
    if trainer.is_global_zero:
        runs.write_tensors(Path(out), dict(module.named_parameters()))


def same_noise(out):
    fix_noise()
    grouped = data.GroupedImages(IMAGES, LABELS, 6, 3)
    moved = data.AugmentedImages(IMAGES, data.PAPER_ACTIONS, 8, data.Jitter(), data.Jitter())
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # the first rank's weights count
    shape = grouped.image_shape
    cases = {
        "default": (GroupAAE(shape, network=CNN), grouped),
        "thesis": (GroupAAE(shape, network=CNN, separate=False), grouped),
        "own": (
            GroupAAE(shape, network=CNN, encoder=nn.Sequential(nn.Flatten(), nn.Linear(784, 9))),
            grouped,
        ),
        "mlvae": (GroupVAE(shape, network=CNN), grouped),
        "context": (ContextVAE(shape, network=CNN), moved),
    }
    settings = Settings(4, 1e-5, device="cpu", precision="fp32", backend="torch")
    for kind, (model, source) in cases.items():
        Trainer(model, source, settings).fit(f"{out}/{kind}", progress=False)
    normed = nn.Sequential(nn.Conv2d(1, 2, 7, 7), nn.BatchNorm2d(2), nn.Flatten())
    model = Trainer(
        GroupAAE(shape, encoder=normed), grouped, replace(settings, precision="bf16")
    ).fit()
    runs.write_tensors(
        Path(out, f"normed-{os.environ.get('RANK', 0)}.safetensors"), model.state_dict()
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
