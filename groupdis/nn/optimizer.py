"""AdamW on the fused kernel, with float32 master weights behind 16-bit working ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from groupdis import ops


class Optimizer:
    """Updates the parameters that have a gradient, as a stock optimiser does.

    Each child of the model counts its own updates, since a phase trains only some of them. All
    state exists from the start and lives on the device, as a CUDA graph needs.
    """

    def __init__(
        self, model: nn.Module, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        self.betas, self.weight_decay = betas, weight_decay
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.masters = {name: parameter.data for name, parameter in self.parameters.items()}
        self.means = {name: torch.zeros_like(master) for name, master in self.masters.items()}
        self.squares = {name: torch.zeros_like(master) for name, master in self.masters.items()}
        self.parts: dict[str, list[str]] = {}
        for name in self.parameters:
            self.parts.setdefault(name.split(".")[0], []).append(name)
        device = next(iter(self.masters.values())).device
        self.counts = {part: torch.zeros((), device=device) for part in self.parts}
        self.rate = torch.zeros((), device=device)

    @contextmanager
    def working_copies(self, dtype: torch.dtype) -> Iterator[None]:
        """Inside the block, the layers' weights are of `dtype`, and `step` keeps them current."""
        try:
            for name, parameter in self.parameters.items():
                parameter.grad = None
                parameter.data = self.masters[name].to(dtype)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.grad = None
                parameter.data = self.masters[name]

    def gradients(self) -> list[Tensor]:
        return [grad for p in self.parameters.values() if (grad := p.grad) is not None]

    def step(self) -> None:
        """Apply the gradients and drop them."""
        for part, all_names in self.parts.items():
            grads = {n: grad for n in all_names if (grad := self.parameters[n].grad) is not None}
            if not grads:
                continue
            weights = [self.parameters[name].data for name in grads]
            ops.adam_(
                weights,
                list(grads.values()),
                [self.masters[name] for name in grads] if weights[0].itemsize == 2 else [],
                [self.means[name] for name in grads],
                [self.squares[name] for name in grads],
                self.rate,
                self.counts[part].add_(1),
                self.betas,
                weight_decay=self.weight_decay,
            )
            for name in grads:
                self.parameters[name].grad = None

    def state(self) -> dict[str, Tensor]:
        """Return the state's own tensors, to be saved or copied into."""
        kinds = {"mean": self.means, "square": self.squares, "count": self.counts}
        return {f"{kind}/{name}": t for kind, held in kinds.items() for name, t in held.items()}


def descend(
    model: nn.Module,
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    weight_decay: float = 0.0,
    every: int = 1,
) -> Iterator[int]:
    """Fit a small helper model, with a rate that rises briefly and then falls to zero.

    It yields the steps made so far at intervals of `every`, and the caller may stop early.
    """
    optimizer = Optimizer(model, weight_decay=weight_decay)
    fast = ops.fast_at_bfloat16(optimizer.rate.device)
    with optimizer.working_copies(torch.bfloat16 if fast else torch.float32):
        for step in range(steps):
            optimizer.rate.fill_(rate * min(1, (step + 1) / 50, (1 - step / steps) / 0.7))
            with torch.enable_grad():
                loss().backward()
            optimizer.step()
            if (step + 1) % every == 0 or step + 1 == steps:
                yield step + 1
