"""AdamW on the fused kernel, with float32 master weights behind 16-bit working ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.nn.graph import graphed
from groupdis.nn.own import Own


def _child(name: str) -> str:
    return name.partition(".")[0]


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
        if not self.parameters:
            raise ValueError("all of the model is frozen, so there is nothing to train")
        self.every = dict(model.named_parameters())
        self.masters = {name: parameter.data for name, parameter in self.every.items()}
        self.means = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.squares = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        # A user's module keeps its float32 weights, and may ask for a `pace` below our rate.
        self.owns = [module for module in model.modules() if isinstance(module, Own)]
        self.foreign = {
            p: getattr(o.module, "pace", 1) for o in self.owns for p in o.module.parameters()
        }
        # Each part is one call. A CPU updates a child while its gradients are in the cache, and a
        # GPU all at once, to save launches.
        self.parts: dict[tuple[str, float | None], list[str]] = {}
        for name, parameter in self.parameters.items():
            part = _child(name) if parameter.is_cpu else "", self.foreign.get(parameter)
            self.parts.setdefault(part, []).append(name)
        device = next(iter(self.masters.values())).device
        self.counts = {_child(name): torch.zeros((), device=device) for name in self.parameters}
        self.rate = torch.zeros((), device=device)

    @contextmanager
    def working_copies(self, dtype: torch.dtype) -> Iterator[None]:
        """Inside the block, the layers' weights are of `dtype`, and `step` keeps them current."""
        try:
            self._lower(dtype)
            yield
        finally:
            self._lower(None)

    def _lower(self, dtype: torch.dtype | None) -> None:
        for name, parameter in self.every.items():
            parameter.grad = None
            if parameter not in self.foreign:
                parameter.data = self.masters[name].to(dtype or self.masters[name].dtype)
        for own in self.owns:
            own.precision = dtype or torch.float32

    def step(
        self,
        losses: Sequence[Tensor],
        factors: Sequence[Tensor | None] | None = None,
        share: Callable[[list[Tensor]], None] | None = None,
    ) -> None:
        """Descend the sum of `losses`, each times its factor. `share` may change the gradients."""
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        pairs = zip(losses, factors or [None] * len(losses), strict=True)
        if not (live := [pair for pair in pairs if pair[0].requires_grad]):
            return  # all that this phase trains is frozen
        roots, upstream = zip(*live, strict=True)
        found = torch.autograd.grad(roots, list(trained.values()), upstream, allow_unused=True)
        grads = {name: grad for name, grad in zip(trained, found, strict=True) if grad is not None}
        if share:
            grads = {n: torch.empty_like(trained[n]).copy_(grad) for n, grad in grads.items()}
            share(list(grads.values()))
        parts = {part: [n for n in names if n in grads] for part, names in self.parts.items()}
        parts = {part: names for part, names in parts.items() if names}
        with torch.no_grad():
            torch._foreach_add_([self.counts[c] for c in dict.fromkeys(map(_child, grads))], 1)
            for (_, pace), names in parts.items():
                weights: list[Tensor] = [trained[name] for name in names]
                ops.adam_(
                    weights,
                    [grads[name] for name in names],
                    [self.masters[name] for name in names] if weights[0].itemsize == 2 else [],
                    [self.means[name] for name in names],
                    [self.squares[name] for name in names],
                    self.rate if pace in (None, 1) else self.rate * pace,
                    [self.counts[_child(name)] for name in names],
                    self.betas,
                    weight_decay=self.weight_decay,
                )

    def state(self) -> dict[str, Tensor]:
        """Return the state's own tensors, to be saved or copied into."""
        kinds = {"mean": self.means, "square": self.squares, "count": self.counts}
        return {f"{kind}/{name}": t for kind, held in kinds.items() for name, t in held.items()}


def descend(
    model: nn.Module,
    loss: Callable[..., Tensor],
    steps: int,
    rate: float,
    weight_decay: float = 0.0,
    every: int = 1,
    dtype: torch.dtype | None = None,
    plan: Sequence[Tensor] | None = None,
) -> Iterator[int]:
    """Fit a small helper model, with a rate that rises briefly and then falls to zero.

    It yields the steps made so far at intervals of `every`, and the caller may stop early. Unless
    `dtype` says otherwise, it works in bfloat16 where that is fast.

    The tensors in `plan` have a row for each step, which `loss` is given. With a plan, the step
    is replayed, so `loss` must not wait for the device or depend on Python's state.
    """
    optimizer = Optimizer(model, weight_decay=weight_decay)
    device = optimizer.rate.device
    fast = ops.fast_at_bfloat16(device)
    planned = [part.to(device) for part in plan or ()]
    rows = [part[0].clone() for part in planned]

    @torch.enable_grad()
    def update() -> None:
        optimizer.step([loss(*rows)])

    repeated = update if plan is None else graphed(update, device)
    with optimizer.working_copies(dtype or (torch.bfloat16 if fast else torch.float32)):
        for step in range(steps):
            optimizer.rate.fill_(rate * min(1, (step + 1) / 50, (1 - step / steps) / 0.7))
            for row, part in zip(rows, planned, strict=True):
                row.copy_(part[step])
            repeated()
            if (step + 1) % every == 0 or step + 1 == steps:
                yield step + 1
