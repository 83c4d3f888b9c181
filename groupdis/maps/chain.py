"""The interface of a code map, and a chain of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Fitting(NamedTuple):
    """What a map is fitted on."""

    # Gives the codes of about that many images, and of a fellow of each, after the earlier maps.
    draw: Callable[[int], tuple[Tensor, Tensor]]
    steps: int  # that the training made
    clarity: Tensor | None = None  # each dimension's signal over its noise, if it has noise
    dtype: torch.dtype = torch.float32
    progress: bool = False


class CodeMap(nn.Module):
    """From the encoder's [instance, group] toward the codes that users see, and back."""

    fitted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))
        self.in_use = False  # the same, for reading without waiting for the device

    def fit(self, job: Fitting) -> str:
        """Fit the map, and say in a few words what it does."""
        raise NotImplementedError

    def inverse(self, codes: Tensor) -> Tensor:
        """Return what the decoder is given for `codes`."""
        return codes

    def use(self, wanted: bool) -> None:
        self.in_use = wanted
        self.fitted.fill_(wanted)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.in_use = bool(self.fitted)


class CodeMaps(nn.ModuleDict):
    """Applies those of its maps that have been fitted, in order."""

    def forward(self, latent: Tensor) -> Tensor:
        for step in self.values():
            latent = step(latent) if step.in_use else latent
        return latent

    def inverse(self, codes: Tensor) -> Tensor:
        steps: list[Any] = list(self.values())
        for step in reversed(steps):
            codes = step.inverse(codes) if step.in_use else codes
        return codes

    def fit(self, job: Fitting, wanted: list[str]) -> dict[str, str]:
        """Fit the `wanted` maps anew, each after those before it. Return what each says."""
        self.discard()
        said = {}
        for name, step in self.items():
            assert isinstance(step, CodeMap)
            if name in wanted:
                said[name] = step.fit(job)
                step.use(True)
        return said

    def discard(self) -> None:
        for step in self.values():
            assert isinstance(step, CodeMap)
            step.use(False)
