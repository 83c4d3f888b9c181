"""The training loop of every model."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from groupdis import ops
from groupdis.data import Feed, Source
from groupdis.models import Model
from groupdis.training import runs
from groupdis.training.graph import Graphed
from groupdis.training.interrupts import deferred_signals
from groupdis.training.memory import freed_memory_kept
from groupdis.training.optimizer import Optimizer
from groupdis.training.settings import Settings

LOG_EVERY = 50

AnyModel = TypeVar("AnyModel", bound=Model)


class Trainer(Generic[AnyModel]):
    """Trains `model` on `source`. The model is moved to the settings' device."""

    def __init__(self, model: AnyModel, source: Source, settings: Settings) -> None:
        model.check_source(source)
        self.source, self.settings = source, settings
        self.device = settings.resolve_device()
        self.dtype = settings.resolve_dtype(self.device)
        self.model = model.to(self.device, torch.float32)
        self.optimizer = Optimizer(model, settings)
        self.feed = Feed(source, self.device, self.dtype, settings.seed, settings.overlap)
        self.steps_done = 0
        # One row per LOG_EVERY steps: the step, then each loss's mean since the row before.
        self.history: list[list[float]] = []
        self._loss_sums = torch.zeros(len(model.loss_weights), device=self.device)
        self._random_state: dict[str, Tensor] = {}

    @contextmanager
    def running(self) -> Iterator[Callable[[], None]]:
        """Give a function that makes one whole step, for a loop of one's own.

        In bf16 the model's weights are 16-bit copies until the block ends.
        """
        on_gpu = self.device.type == "cuda"
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(ops.backend(self.settings.backend))
            stack.enter_context(self.optimizer.working_copies(self.dtype))
            stack.enter_context(self._own_random_numbers())
            if on_gpu:
                stack.enter_context(torch.cuda.device(self.device))
                cudnn = torch.backends.cudnn  # a seed must give the same bits again
                stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
                cudnn.deterministic = True
            else:
                stack.enter_context(freed_memory_kept())
            self.model.train()
            stack.callback(self.model.eval)
            graphed = on_gpu and self.settings.graph
            update = Graphed(self._update, self.device) if graphed else self._update

            ended: list[bool] = []
            stack.callback(ended.append, True)

            def step() -> None:
                if ended:  # a graph would replay over memory that has been freed
                    raise RuntimeError("step was called after its `with trainer.running()` ended")
                self.feed.load(self.steps_done)
                self.optimizer.rate.fill_(self.settings.rate_at(self.steps_done))
                self.model.set_progress(self.steps_done / self.settings.steps)
                update()
                self.steps_done += 1

            yield step

    def fit(
        self, out: Path | str | None = None, resume: bool = False, progress: bool = True
    ) -> AnyModel:
        """Train up to the settings' steps and return the model, in eval mode.

        With `out`, the run is saved there periodically, at the end, and on Ctrl-C or SIGTERM.
        """
        run = None if out is None else Path(out)
        if run:
            self._open(run, resume)
        elif resume:
            raise ValueError("resume needs the folder of the run")
        total, saved_at = self.settings.steps, time.monotonic()
        bar = tqdm(
            total=total, initial=self.steps_done, unit="step", mininterval=0.5, disable=not progress
        )
        with deferred_signals() as signals, bar, self.running() as step:
            while self.steps_done < total and not signals:
                step()
                bar.update()
                if self.steps_done % LOG_EVERY == 0 or self.steps_done == total:
                    bar.set_postfix(reconstruction=self._log()["reconstruction"], refresh=False)
                    if run and time.monotonic() - saved_at > self.settings.checkpoint_seconds:
                        self._save(run)
                        saved_at = time.monotonic()
            if run:
                self._save(run)
        return self.model

    def losses(self) -> dict[str, list[float]]:
        """Return the history by column."""
        names = ["step", *self.model.loss_weights]
        return {name: [row[i] for row in self.history] for i, name in enumerate(names)}

    def _update(self) -> None:
        losses: dict[str, Tensor] = {}
        for phase in self.model.phases():
            terms = phase(self.feed.batch)
            self.model.total(terms).backward()
            self.optimizer.step()
            losses |= terms
        with torch.no_grad():
            self._loss_sums += torch.stack([losses[name] for name in self.model.loss_weights])

    def _log(self) -> dict[str, float]:
        """The only place where the host waits for the device."""
        since = self.steps_done - (self.history[-1][0] if self.history else 0)
        means = dict(zip(self.model.loss_weights, (self._loss_sums / since).tolist(), strict=True))
        self._require_finite(dict(zip(means, self._loss_sums, strict=True)), "loss")
        self._loss_sums.zero_()
        self.history.append([self.steps_done, *means.values()])
        return means

    def _require_finite(self, tensors: dict[str, Tensor], kind: str) -> None:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise FloatingPointError(
                    f"training diverged: the {kind} {name!r} is not finite by step "
                    f"{self.steps_done}. Any earlier checkpoint is kept; try a lower learning rate."
                )

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {"cpu": torch.default_generator}
        if self.device.type == "cuda":
            generators["cuda"] = torch.cuda.default_generators[self.device.index]
        return generators

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Noise comes from torch's generators, in a state that is the run's own."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            for name, generator in self._generators().items():
                if name in self._random_state:
                    generator.set_state(self._random_state[name])
                else:
                    generator.manual_seed(self.settings.seed + self.steps_done)
            try:
                yield
            finally:
                self._random_state = {n: g.get_state() for n, g in self._generators().items()}

    def _weights(self) -> dict[str, Tensor]:
        return self.model.state_dict() | self.optimizer.masters

    def _live_state(self) -> dict[str, Tensor]:
        weights = {f"model/{name}": tensor for name, tensor in self._weights().items()}
        return weights | self.optimizer.state() | {"loss_sums": self._loss_sums}

    def _save(self, run: Path) -> None:
        self._require_finite(self._weights(), "weight")
        state = self._live_state()
        state["steps_done"] = torch.tensor(self.steps_done)
        state["history"] = torch.tensor(self.history, dtype=torch.float64)
        state |= {f"random/{name}": g.get_state() for name, g in self._generators().items()}
        # The state has its own copy of the weights, so that no crash can leave the two out of step.
        runs.write_tensors(run / runs.STATE, state)
        runs.write_tensors(run / runs.WEIGHTS, self._weights())
        runs.write_losses(run, self.losses())

    def _open(self, run: Path, resume: bool) -> None:
        state = runs.begin(run, self.model, self.source.fingerprint(), self.settings, resume)
        if state is None:
            return
        for name, tensor in self._live_state().items():
            tensor.copy_(state[name])
        self.steps_done = int(state["steps_done"])
        self.history = [[int(step), *means] for step, *means in state["history"].tolist()]
        self._random_state = {
            name: state[key] for name in self._generators() if (key := f"random/{name}") in state
        }
