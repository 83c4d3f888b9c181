"""Plain PyTorch doing the updates that our trainer does."""

import copy
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.measure import DEVICE, Job
from groupdis import Trainer, ops
from groupdis.data import Feed
from groupdis.nn.graph import Graphed


def fastest_cudnn() -> AbstractContextManager:
    """cuDNN may search for its best algorithms, repeatable or not. Float32 stays float32."""
    if DEVICE.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(True, benchmark=True, deterministic=False, allow_tf32=False)


class AtItsBest:
    """The trainer's model on the twins, with autocast and PyTorch's fused AdamW.

    It makes no backward pass that goes unused, and its convolutions are channels-last too.
    """

    def __init__(self, trainer: Trainer, compiled: bool = False, graphed: bool = False) -> None:
        self.model, self.settings = copy.deepcopy(trainer.model).train(), trainer.settings
        self.feed = Feed(trainer.source, DEVICE, seed=self.settings.seed, overlap=False)
        self.rate = torch.zeros((), device=DEVICE)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            self.rate,
            self.settings.betas,
            weight_decay=self.settings.weight_decay,
            fused=True,
            capturable=graphed,
        )
        half = trainer.dtype is torch.bfloat16

        def loss_of(phase: Callable) -> Callable[[], Tensor]:
            def loss() -> Tensor:
                with torch.autocast(DEVICE.type, torch.bfloat16, half, cache_enabled=not graphed):
                    return self.model.total(phase(self.feed.batch))

            return torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss

        self.losses = [loss_of(phase) for phase in self.model.phases()]
        self.update = Graphed(self._update, DEVICE) if graphed else self._update
        self.steps = itertools.count()

    def _update(self) -> None:
        with fastest_cudnn():
            for loss in self.losses:
                loss().backward()
                self.optimizer.step()
                self.optimizer.zero_grad()

    def __call__(self) -> None:
        step = next(self.steps)
        with ops.backend("torch"):
            self.feed.load(step)
            self.rate.fill_(self.settings.rate_at(step))
            self.model.set_progress(step / self.settings.steps)
            self.update()


def at_its_best(trainer: Trainer) -> dict[str, Job]:
    """Return every way to run `AtItsBest` on this device."""
    ways = {"eager": (False, False), "compiled": (True, False)}
    if DEVICE.type == "cuda":
        ways |= {"graph": (False, True), "compiled graph": (True, True)}
    return {name: AtItsBest(trainer, *how) for name, how in ways.items()}


def _hidden(*widths: int) -> list[nn.Module]:
    layers = ((nn.Linear(a, b), nn.ReLU(), nn.Dropout()) for a, b in itertools.pairwise(widths))
    return list(itertools.chain(*layers))


class AsListed(nn.Module):
    """The thesis's listings 5.1 to 5.5, in float32, pooling in every phase."""

    def __init__(self, digits: Tensor, batch_size: int, learning_rate: float) -> None:
        super().__init__()
        self.digits, self.batch_size = digits.to(DEVICE), batch_size
        self.trunk = nn.Sequential(nn.Flatten(), *_hidden(2352, 1000, 1000, 1000))
        self.mean, self.log_sigma = nn.Linear(1000, 30), nn.Linear(1000, 30)
        self.decoder = nn.Sequential(
            *_hidden(30, 1000, 1000, 1000), nn.Linear(1000, 2352), nn.Sigmoid()
        )
        self.judge = nn.Sequential(*_hidden(30, 1000, 1000), nn.Linear(1000, 1), nn.Sigmoid())
        self.to(DEVICE)
        parts = nn.ModuleList([self.trunk, self.mean, self.log_sigma]), self.decoder, self.judge
        self.optimizers = [torch.optim.Adam(part.parameters(), learning_rate) for part in parts]

    def reconstruct(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.eval().decoder(self.mean(self.trunk(images))).view_as(images)

    def _latent(self, images: Tensor) -> Tensor:
        hidden = self.trunk(images)
        mean = self.mean(hidden)
        instance, group = (mean + self.log_sigma(hidden).exp() * torch.randn_like(mean)).chunk(2, 1)
        return torch.cat([instance, torch.cat([group.mean(0, keepdim=True)] * len(images))], dim=1)

    def _descend(self, loss: Tensor, *parts: int) -> None:
        self.zero_grad()
        loss.backward()
        for part in parts:
            self.optimizers[part].step()

    def forward(self) -> None:
        chosen = torch.randint(len(self.digits), (self.batch_size,), device=DEVICE)
        x = self.digits[chosen] / 255 * (0.2 + 0.8 * torch.rand(3, 1, 1, device=DEVICE))
        self.train()
        made = self.decoder(self._latent(x))
        self._descend(F.binary_cross_entropy(made, x.flatten(1), reduction="sum"), 0, 1)
        self.trunk.eval()
        fake = self._latent(x)
        verdicts = self.judge(torch.randn_like(fake)).log() + (1 - self.judge(fake)).log()
        self._descend(-verdicts.mean(), 2)
        self.trunk.train()
        self.judge.eval()
        self._descend(-self.judge(self._latent(x)).log().mean(), 0)
