"""A weighted sum of named losses, whose weights may follow a schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Losses = dict[str, Tensor]
RISE = 0.2  # the share of a run over which a weight rises


@dataclass(frozen=True)
class Rising:
    """A weight that rises from zero over a fifth of the run, from `start` on."""

    weight: float
    start: float = 0.0

    def __call__(self, progress: float) -> float:
        return min(1.0, max(0.0, progress - self.start) / RISE)


class Objective(nn.Module):
    def __init__(self, changes: dict[str, float] | None) -> None:
        """`changes` take the place of weights that `declare_losses` gives."""
        super().__init__()
        self._changes = changes or {}
        self.loss_weights: dict[str, float] = {}
        # By loss name: from the run's progress, in [0, 1), to a factor on that loss's weight.
        self.schedules: dict[str, Callable[[float], float]] = {}
        self._scheduled: dict[str, float] = {}  # what `set_progress` last put into the tensors

    def declare_losses(self, **weights: float | Rising) -> None:
        """Weights are held in tensors, so that a schedule still acts under graph replay."""
        for name, weight in weights.items():
            if isinstance(weight, Rising):
                self.schedules[name], weight = weight, weight.weight
            self.loss_weights[name] = weight = self._changes.get(name, weight)
            self.register_buffer(f"{name}_weight", torch.tensor(float(weight)), persistent=False)
        for name in self._changes:
            self._require_loss(name)

    def set_progress(self, progress: float, recent: Mapping[str, float] | None = None) -> None:
        """`recent` holds each loss's mean over the last few steps, which a model may heed."""
        shares = self.shares(progress, recent) if recent else {}
        factors = {name: schedule(progress) for name, schedule in self.schedules.items()}
        for name in {**self._scheduled, **factors, **shares}:
            self._require_loss(name)
            weight = self.loss_weights[name] * factors.get(name, 1) * shares.get(name, 1)
            if weight != self._scheduled.get(name):
                self._weight(name).fill_(weight)
                self._scheduled[name] = weight

    def shares(self, progress: float, recent: Mapping[str, float]) -> dict[str, float]:
        """Return further factors on weights, in the light of the recent losses."""
        return {}

    def weights_of(self, losses: Losses) -> list[Tensor]:
        return [self._weight(name) for name in losses]

    def total(self, losses: Losses) -> Tensor:
        """Return the weighted sum of a phase's losses."""
        return (torch.stack(list(losses.values())) * torch.stack(self.weights_of(losses))).sum()

    def _weight(self, name: str) -> Tensor:
        return getattr(self, f"{name}_weight")

    def _require_loss(self, name: str) -> None:
        if name not in self.loss_weights:
            raise ValueError(f"no loss is called {name!r}; there are {list(self.loss_weights)}")
