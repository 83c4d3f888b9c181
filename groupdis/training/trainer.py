"""The training loop of every model."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis._boundary import boundary, usual_state
from groupdis._files import PathLike, as_path, locked
from groupdis._progress import progress_bar
from groupdis._room import exhaustion_explained
from groupdis.data import Feed, Source
from groupdis.data.feed import reseed
from groupdis.data.imageset import checksums
from groupdis.models import Model
from groupdis.nn.graph import Graphed
from groupdis.nn.optimizer import Optimizer
from groupdis.nn.own import OwnEncoder
from groupdis.nn.recording import is_plainly_ours
from groupdis.training import migration, results, room, runs
from groupdis.training.interrupts import deferred_signals
from groupdis.training.memory import freed_memory_kept
from groupdis.training.ranks import Ranks
from groupdis.training.replay import Replayed
from groupdis.training.settings import Settings, resolve_device

LOG_EVERY = 50

OnLog = Callable[[int, dict[str, float]], None]


@contextmanager
def claimed(run: Path | None, resume: bool) -> Iterator[None]:
    """Hold the run's folder for this job, or raise on every rank if it cannot have it."""

    def claim() -> None:
        if run is not None:
            stack.enter_context(locked(run))
            runs.require_writable(run, resume)

    with ExitStack() as stack:
        Ranks().from_leader(claim)
        yield


class Trainer[AnyModel: Model]:
    """Trains `model` on `source`. The model is moved to the settings' device.

    Under torchrun each rank builds its share of every batch, and only the first one writes.
    """

    @boundary
    @exhaustion_explained(room.ADVICE)
    def __init__(self, model: AnyModel, source: Source, settings: Settings) -> None:
        model.begin(source)
        self.source, self.settings = copy.copy(source), settings
        encoder, source = model.encoder, self.source
        self._idle: nn.Module | None = None
        source.features = None
        # A frozen encoder that always sees the same images need see each only once.
        changing = source.changes_images or model.changes_images
        if isinstance(encoder, OwnEncoder) and encoder.frozen and not changing:
            self._idle = encoder.module
            source.features = torch.empty(len(source.images), encoder.width)
        self._features_due = self._idle is not None
        self.device = resolve_device(settings.device)
        self.dtype = settings.resolve_dtype(self.device)
        self.model = model.to(self.device, torch.float32)
        asked = settings.precision != "auto"
        model.choices["precision"] = (
            "bf16" if self.dtype is torch.bfloat16 else "fp32",
            "as asked" if asked else "it is bf16 where the device has instructions for it",
        )
        self.optimizer = Optimizer(model, settings.betas, settings.weight_decay)
        self.ranks = ranks = Ranks()
        shared, share = source.shared_by(ranks.count), (ranks.rank, ranks.count)
        self.feed = Feed(
            shared, self.device, self.dtype, settings.seed, settings.overlap, share=share
        )
        self.steps_done = 0
        self.notes: dict[str, Any] = {}  # saved with the run's config, for whoever started it
        # One row per LOG_EVERY steps: the step, then each loss's mean since the row before.
        self.history: list[list[float]] = []
        self._loss_sums = torch.zeros(len(model.loss_weights), device=self.device)
        self._finished = False

    @contextmanager
    def running(self, progress: bool = False) -> Iterator[Callable[[], None]]:
        """Give a function that makes one whole step, for a loop of one's own.

        In bf16 the model's weights are 16-bit copies until the block ends.
        """
        with ExitStack() as stack:
            stack.enter_context(self._environment())
            stack.enter_context(torch.enable_grad())
            self.ranks.copy_leader(self._live_state().values())
            stack.enter_context(self.optimizer.working_copies(self.dtype))
            if self._features_due:
                self._find_features(progress)
            self.model.discard_fits()
            self.model.train()
            stack.callback(self.model.eval)
            update = self._repeatable_update()

            ended: list[bool] = []
            stack.callback(ended.append, True)

            @usual_state()
            def step() -> None:
                if ended:  # a graph would replay over memory that has been freed
                    raise RuntimeError("step was called after its `with trainer.running()` ended")
                self.feed.load(self.steps_done)
                self.optimizer.rate.fill_(self.settings.rate_at(self.steps_done))
                self.model.set_progress(self.steps_done / self.settings.steps, self._last_logged())
                # Noise depends on the step alone, so a checkpoint needs no generator's state.
                reseed(self.device, self.settings.seed, 2, self.steps_done, self.ranks.rank)
                update()
                self.steps_done += 1
                self._finished = False

            yield step

    @boundary
    @exhaustion_explained(room.ADVICE)
    def fit(
        self,
        out: PathLike | None = None,
        resume: bool = False,
        progress: bool = True,
        on_log: OnLog | None = None,
    ) -> AnyModel:
        """Train up to the settings' steps, let the model finish, and return it in eval mode.

        With `out`, the run is saved there periodically, at the end, and on Ctrl-C or SIGTERM.
        `on_log` is given the step and the mean losses every 50 steps, on the first rank.
        """
        if out is None and resume:
            raise ValueError("resume needs the folder of the run")
        run = None if out is None else as_path(out)
        with claimed(run, resume):
            leads, model = self.ranks.leads, self.model
            if leads:
                seen = checksums(self.source.images, self.source.stored_rows)
                model.seen = torch.cat([seen, model.seen[~torch.isin(model.seen, seen)]])
            if run:
                self._open(run, resume)
            self._train(run if leads else None, progress and leads, on_log)
        return self.model.eval()

    def _train(self, run: Path | None, progress: bool, on_log: OnLog | None) -> None:
        if self._finished:
            return
        total, saved_at, stop = self.settings.steps, time.monotonic(), False
        with (
            self.running(progress) as step,
            deferred_signals() as signals,
            progress_bar(progress, "training", total, "step", initial=self.steps_done) as bar,
        ):
            while self.steps_done < total and not stop:
                step()
                bar.update()
                if self.steps_done % LOG_EVERY == 0 or self.steps_done == total:
                    losses, stop = self._log(bool(signals))
                    bar.set_postfix(reconstruction=losses["reconstruction"], refresh=False)
                    if on_log and self.ranks.leads:
                        on_log(self.steps_done, losses)
                    if run and time.monotonic() - saved_at > self.settings.checkpoint_seconds:
                        self._save(run)
                        saved_at = time.monotonic()
                # Several ranks must stop at the same step, and agree on it only when they log.
                stop = stop or (bool(signals) and self.ranks.count == 1)
            if run:
                self._save(run)
            if stop and not signals:
                raise KeyboardInterrupt("another rank was told to stop")
        if self.steps_done == total:
            with self._environment():
                if self.ranks.leads:
                    reseed(self.device, self.settings.seed, 3)
                    self.model.finish(self.source, total, progress, self.dtype)
                self._share_weights()
            self._finished = True
            if run:
                runs.write_choices(run, self.model.choices)
                self._save(run)

    def _find_features(self, progress: bool) -> None:
        stored, features = self.source.images, self.source.features
        assert features is not None
        with progress_bar(progress, "finding features", len(self.source), "image", delay=1) as bar:
            for rows in self.source.stored_rows.split(OwnEncoder.most_rows):
                features[rows] = self.model.features(stored[rows]).cpu()
                bar.update(len(rows))
        self._features_due = False

    def describe(self) -> str:
        native = self.settings.backend == "native" and ops.has_kernels(self.device)
        ranks = f" on each of {self.ranks.count} ranks" * (self.ranks.count > 1)
        return (
            f"Training a {type(self.model).__name__} for {self.settings.steps:,} steps of "
            f"{self.feed.source.batch_size // self.ranks.count} images{ranks}, on {self.device} in "
            f"{str(self.dtype).removeprefix('torch.')} with "
            f"{'native kernels' if native else 'plain PyTorch'}"
        )

    def losses(self) -> dict[str, list[float]]:
        """Return the history by column."""
        names = ["step", *self.model.loss_weights]
        return {name: [row[i] for row in self.history] for i, name in enumerate(names)}

    def _last_logged(self) -> dict[str, float]:
        means = self.history[-1][1:] if self.history else []
        return dict(zip(self.model.loss_weights, means, strict=False))

    def _repeatable_update(self) -> Callable[[], None]:
        if not self.settings.graph or self.ranks.count > 1:
            return self._update
        if self.device.type == "cuda":
            ours = all(map(is_plainly_ours, self.model.modules()))
            return Graphed(self._update, self.device, inspect=not ours)
        if self.device.type != "cpu":
            return self._update

        def lasting() -> list[Tensor]:
            batch = (part for part in self.feed.batch if isinstance(part, Tensor))
            return [*self._live_state().values(), self.optimizer.rate, *batch]

        return Replayed(
            self._update,
            self.model,
            lasting,
            lambda: [self.feed.batch, *vars(self.optimizer).values()],
            self._idle,
        )

    def _update(self) -> None:
        losses: dict[str, Tensor] = {}
        for phase in self.model.phases():
            terms = phase(self.feed.batch)
            share = self.ranks.average_ if self.ranks.count > 1 else None
            self.optimizer.step(list(terms.values()), self.model.weights_of(terms), share)
            losses |= terms
        with torch.no_grad():
            self._loss_sums += torch.stack([losses[name] for name in self.model.loss_weights])

    def _log(self, stop: bool) -> tuple[dict[str, float], bool]:
        """Return the mean losses, and whether any rank is to stop. Only here does the host wait."""
        stopping = self._loss_sums.new_full((), stop)
        self.ranks.average_([self._loss_sums, stopping])
        since = self.steps_done - (self.history[-1][0] if self.history else 0)
        means = dict(zip(self.model.loss_weights, (self._loss_sums / since).tolist(), strict=True))
        self._require_finite(dict(zip(means, self._loss_sums, strict=True)), "loss")
        self._loss_sums.zero_()
        self.history.append([self.steps_done, *means.values()])
        return means, bool(stopping)

    def _require_finite(self, tensors: Mapping[str, Tensor], kind: str) -> None:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise FloatingPointError(
                    f"training diverged: the {kind} {name!r} is not finite by step "
                    f"{self.steps_done}. Any earlier checkpoint is kept; try a lower learning rate."
                )

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """Set the process up for training, and leave it, and its generators, as they were."""
        on_gpu = self.device.type == "cuda"
        with ExitStack() as stack:
            stack.enter_context(ops.backend(self.settings.backend))
            stack.enter_context(torch.random.fork_rng([self.device] if on_gpu else []))
            if on_gpu:
                stack.enter_context(torch.cuda.device(self.device))
                cudnn = torch.backends.cudnn  # a seed must give the same bits again
                stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
                cudnn.deterministic = True
            else:
                stack.enter_context(freed_memory_kept())
            yield

    def _share_weights(self) -> None:
        if self.ranks.count > 1:
            self.ranks.copy_leader((weights := self._weights()).values())
            self.model.load_state_dict(weights)

    def _weights(self) -> dict[str, Tensor]:
        return self.model.state_dict() | self.optimizer.masters

    def _live_state(self) -> dict[str, Tensor]:
        weights = {f"model/{name}": tensor for name, tensor in self._weights().items()}
        return weights | self.optimizer.state() | {"loss_sums": self._loss_sums}

    def _save(self, run: Path) -> None:
        self._require_finite(self.optimizer.parameters, "weight")
        state = self._live_state()
        state["steps_done"] = torch.tensor(self.steps_done)
        state["history"] = torch.tensor(self.history, dtype=torch.float64)
        state["finished"] = torch.tensor(self._finished)
        # The state has its own copy of the weights, so that no crash can leave the two out of step.
        # It comes first, and says that the run is finished only once all else is written.
        if not self._finished:
            runs.write_tensors(run / runs.STATE, state)
        results.write_losses(run, self.losses())
        stopped = f"step {self.steps_done:,} of {self.settings.steps:,}"
        notes = {} if self._finished else {"unfinished": stopped}
        runs.write_tensors(run / runs.WEIGHTS, self._weights(), **notes)
        if self._finished:
            runs.write_tensors(run / runs.STATE, state)

    def _open(self, run: Path, resume: bool) -> None:
        def begin() -> tuple[int, bool, list[list[float]]] | None:
            config = {
                "model": type(self.model).__name__,
                "arguments": self.model.arguments,
                "preparation": self.model.preparation and asdict(self.model.preparation),
                "columns": asdict(self.model.columns),
                "batch_size": self.source.batch_size,
                "data": self.source.fingerprint(),
                "settings": asdict(self.settings),
                "choices": self.model.choices,
                "notes": self.notes,
            }
            config, state = runs.begin(run, config, resume)
            self.model.preparation = runs.how_read(run, config)[0]
            if state is None:
                runs.write_tensors(run / runs.SEEN, {"checksums": self.model.seen})
                return None
            self.model.seen, live = runs.read_seen(run), self._live_state()
            state = migration.completed(state, live)
            if odd := [n for n, t in live.items() if n not in state or state[n].shape != t.shape]:
                raise ValueError(
                    f"cannot resume {run}: its networks differ from these, or other parts "
                    f"of them were frozen. See {odd[0].partition('/')[2]}."
                )
            for name, tensor in live.items():
                tensor.copy_(state[name])
            self.model.load_state_dict(self._weights())  # lets its parts see what has changed
            if state["finished"] and state["steps_done"] == self.settings.steps:
                self.model.choices = runs.read_choices(config)
            history = [[int(step), *means] for step, *means in state["history"].tolist()]
            return int(state["steps_done"]), bool(state["finished"]), history

        if saved := self.ranks.from_leader(begin):
            self.steps_done, finished, self.history = saved
            self._finished = finished and self.steps_done == self.settings.steps
            self._share_weights()
