"""The base of a model's parts that are fitted after its training."""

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

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.in_use = bool(self.fitted)
