"""What the processes of test_processes.py run."""

import os
import signal
import sys

import torch

from groupdis import Settings, Trainer, data, reference
from groupdis.models import ContextVAE, GroupAAE, GroupVAE
from groupdis.nn import GaussianPrior
from tests.trainers import CNN, IMAGES, LABELS, tiny


def long(out, resume="", fault=""):
    trainer = tiny(steps=200, checkpoint_seconds=0)

    def die(progress):
        if fault and trainer.ranks.rank == 1 and trainer.steps_done == 70:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    trainer.model.schedules["reconstruction"] = die
    trainer.fit(out, bool(resume), progress=False)


def same_noise(out):
    """A row's noise is made a function of that row, so that it cannot depend on the ranks."""
    reference.standard_normal = lambda like: (like.detach() + torch.arange(like.shape[1])).sin()
    GaussianPrior.forward = lambda prior, count: torch.arange(prior.dims).cos().expand(count, -1)
    grouped = data.GroupedImages(IMAGES, LABELS, 6, 3)
    moved = data.AugmentedImages(IMAGES, data.PAPER_ACTIONS, 8, data.Jitter(), data.Jitter())
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # the first rank's weights count
    shape = grouped.image_shape
    cases = {
        "default": (GroupAAE(shape, network=CNN), grouped),
        "thesis": (GroupAAE(shape, network=CNN, separate=False), grouped),
        "mlvae": (GroupVAE(shape, network=CNN), grouped),
        "context": (ContextVAE(shape, network=CNN), moved),
    }
    settings = Settings(4, 1e-5, device="cpu", precision="fp32", backend="torch")
    for kind, (model, source) in cases.items():
        Trainer(model, source, settings).fit(f"{out}/{kind}", progress=False)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
