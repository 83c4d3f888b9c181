"""The base of a model's parts that are fitted after its training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Fitted(nn.Module):
    """It is in use only from its fit until the weights that it was fitted for change."""

    fitted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))
        self.in_use = False  # the same, for reading without waiting for the device

    def use(self, wanted: bool) -> None:
        self.in_use = wanted
        self.fitted.fill_(wanted)

    @contextmanager
    def learning(self, name: str) -> Iterator[None]:
        """Its weights have gradients only inside the block, and must be finite after it."""
        self.requires_grad_(True)
        try:
            yield
        finally:
            self.requires_grad_(False)
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise FloatingPointError(f"{name} diverged; try another seed")

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.in_use = bool(self.fitted)
