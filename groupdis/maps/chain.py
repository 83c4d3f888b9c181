"""The interface of a code map, and a chain of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from groupdis.nn.fitted import Fitted


class Fitting(NamedTuple):
    """What a map is fitted on."""

    # Gives the codes of about that many images, and of a fellow of each, after the earlier maps.
    draw: Callable[[int], tuple[Tensor, Tensor]]
    steps: int  # that the training made
    images: int  # that it had
    # By dimension, the variance of the posteriors' means and their own variance, if they have any.
    signal_and_noise: tuple[Tensor, Tensor] | None = None
    decode: Callable[[Tensor], Tensor] = torch.clone  # from codes as they are drawn
    dtype: torch.dtype = torch.float32
    progress: bool = False


class CodeMap(Fitted):
    """From the encoder's [instance, group] toward the codes that users see, and back."""

    def suits(self, job: Fitting) -> tuple[bool, str]:
        """Say whether the codes would gain from the map, and why."""
        return True, ""

    def fit(self, job: Fitting) -> str:
        """Fit the map, and say in a few words what it does."""
        raise NotImplementedError

    def inverse(self, codes: Tensor) -> Tensor:
        """Return what the decoder is given for `codes`."""
        return codes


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

    def fit(self, job: Fitting, wanted: Mapping[str, bool | None]) -> dict[str, tuple[str, str]]:
        """Fit maps anew, each after those before it. One whose wish is None is fitted if it suits.

        Return for each whether it is "on" or "off", and why.
        """
        steps: dict[str, Any] = dict(self.items())
        for step in steps.values():
            step.use(False)
        choices = {}
        for name, step in steps.items():
            wish = wanted.get(name, False)
            on, why = step.suits(job) if wish is None else (wish, "")
            if on:
                why = "; ".join(filter(None, [step.fit(job), why]))
                step.use(True)
            choices[name] = "on" if on else "off", why or "as asked"
        return choices
