"""AdamW on the fused kernel, with float32 master weights behind 16-bit working ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from groupdis import ops


class Optimizer:
    """Updates the parameters that a loss has a gradient for, as a stock optimiser does.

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

    def step(
        self,
        losses: Sequence[Tensor],
        factors: Sequence[Tensor | None] | None = None,
        share: Callable[[list[Tensor]], None] | None = None,
    ) -> None:
        """Descend the sum of `losses`, each times its factor. `share` may change the gradients."""
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        pairs = zip(losses, factors or [None] * len(losses), strict=True)
        roots, upstream = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
        found = torch.autograd.grad(roots, list(trained.values()), upstream, allow_unused=True)
        grads = {name: grad for name, grad in zip(trained, found, strict=True) if grad is not None}
        if share:
            grads = {n: torch.empty_like(trained[n]).copy_(grad) for n, grad in grads.items()}
            share(list(grads.values()))
        parts = {part: [n for n in names if n in grads] for part, names in self.parts.items()}
        parts = {part: names for part, names in parts.items() if names}
        with torch.no_grad():
            torch._foreach_add_([self.counts[part] for part in parts], 1)
            for part, names in parts.items():
                weights: list[Tensor] = [trained[name] for name in names]
                ops.adam_(
                    weights,
                    [grads[name] for name in names],
                    [self.masters[name] for name in names] if weights[0].itemsize == 2 else [],
                    [self.means[name] for name in names],
                    [self.squares[name] for name in names],
                    self.rate,
                    self.counts[part],
                    self.betas,
                    weight_decay=self.weight_decay,
                )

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
                optimizer.step([loss()])
            if (step + 1) % every == 0 or step + 1 == steps:
                yield step + 1
