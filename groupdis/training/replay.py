"""Replays a training step on the CPU, for as long as nothing that it depends on changes."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from groupdis.nn.own import is_frozen
from groupdis.nn.recording import Recording, is_plainly_ours
from groupdis.ops._backend import use_kernel

_ON_CPU = torch.empty(0, device="cpu")
_HOUSEKEEPING = vars(nn.Module()).keys() - {"training"}


class Replayed:
    """Each call is one real step of `model`: recorded if need be, and otherwise repeated.

    A step runs as it is if it could run Python that is not ours, in a hook or a module of the
    user's. It is recorded anew when a module's attribute has been set or a hook added, or `watched`
    gives other objects. `lasting` gives the tensors, beside the model's, that outlive a step.
    `idle` is a part of the model that a step does not call while it is frozen.
    """

    def __init__(
        self,
        step: Callable[[], None],
        model: nn.Module,
        lasting: Callable[[], Iterable[Tensor]],
        watched: Callable[[], list],
        idle: nn.Module | None = None,
    ) -> None:
        self.step, self.model, self.lasting, self.watched = step, model, lasting, watched
        self.idle = idle
        self.recording: Recording | None = None
        self._tables: list[dict] = []  # of attributes, parameters, buffers and submodules
        self._entries: tuple[list[dict], list[str]] = [], []
        self._parameters: list[nn.Parameter] = []
        self._seen: list | None = None

    def __call__(self) -> None:
        state, seen = self._state(), self._seen
        if seen is None or len(state) != len(seen) or not all(map(operator.is_, state, seen)):
            self._record()
        elif self.recording is None:
            self.step()
        else:
            self.recording.repeat()

    def _state(self) -> list:
        """Return the objects on which the step's Python depends."""
        modes = torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled(), use_kernel(_ON_CPU)
        trained = map(operator.attrgetter("requires_grad"), self._parameters)
        entries, sizes = map(dict.get, *self._entries), map(len, self._tables)
        return [RemovableHandle.next_id, *modes, *trained, *entries, *sizes, *self.watched()]

    def _record(self) -> None:
        modules, self._parameters = list(self.model.modules()), list(self.model.parameters())
        self.recording, self._seen = None, None
        if self.idle is not None and is_frozen(self.idle):
            resting = set(self.idle.modules())
            modules = [module for module in modules if module not in resting]
        hooked = any(parameter._backward_hooks for parameter in self._parameters)
        plain = all(map(is_plainly_ours, modules)) and not hooked and use_kernel(_ON_CPU)
        if not plain or torch.is_anomaly_enabled():
            return self.step()
        lasting = [*self._parameters, *self.model.buffers(), *self.lasting()]
        with Recording() as recording:
            self.step()
        if not recording.gave_numbers and recording.given.keys() <= set(map(id, lasting)):
            self.recording = recording
        parts = (part for m in modules for part in (m._parameters, m._buffers, m._modules) if part)
        self._tables = [*map(vars, modules), *parts]
        entries = [
            (table, key) for table in self._tables for key in table if key not in _HOUSEKEEPING
        ]
        self._entries = [table for table, _ in entries], [key for _, key in entries]
        self._seen = self._state()
