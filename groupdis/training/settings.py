"""What a training run is told, apart from its model and its data."""

import os
from dataclasses import dataclass

import torch

from groupdis import ops
from groupdis._boundary import plain

PRECISIONS = ("auto", "fp32", "bf16")
FREE_ON_RESUME = {
    "steps",
    "device",
    "precision",
    "backend",
    "graph",
    "overlap",
    "checkpoint_seconds",
}


@dataclass(frozen=True)
class Settings:
    steps: int
    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warmup_steps: int = 0  # over which the learning rate rises from zero
    decay_share: float = 0.0  # the last part of the run, over which it falls to zero
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    backend: str = "native"
    graph: bool = True  # record a step's calls once and replay them; on a GPU, as a CUDA graph
    overlap: bool = True  # on a GPU, build the next batch on a side stream
    checkpoint_seconds: float = 60.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, plain(value))
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))
        object.__setattr__(self, "device", str(self.device))
        if self.steps < 1:
            raise ValueError(f"steps must be at least 1, got {self.steps}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must lie in [0, 2^63), got {self.seed}")
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be positive, got {self.learning_rate}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must lie in [0, 1), got {self.betas}")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, got {self.precision!r}")

    def rate_at(self, step: int) -> float:
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (1 - step / self.steps) / self.decay_share if self.decay_share else 1
        return self.learning_rate * max(0, min(1, rising, falling))

    def resolve_dtype(self, device: torch.device) -> torch.dtype:
        fast = self.precision == "auto" and ops.fast_at_bfloat16(device)
        return torch.bfloat16 if fast or self.precision == "bf16" else torch.float32


def resolve_device(wanted: torch.device | str) -> torch.device:
    """The name "auto" is a GPU if there is one. Under torchrun, "cuda" is the rank's own."""
    name = str(wanted)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name += ":" + os.environ["LOCAL_RANK"]
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device {name!r} cannot be used: {reason}") from error
