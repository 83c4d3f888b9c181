"""Repeats a training step on the CPU as the list of operator calls that it made.

It does for a CPU what a CUDA graph does for a GPU: the kernels run as before and give the same
bits, but the Python of the modules and of autograd, a third of a small step, is passed over.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from groupdis.nn.layers import is_hooked
from groupdis.nn.own import is_frozen
from groupdis.ops._backend import use_kernel

Place = tuple[Any, Any]  # a list or dict of arguments, and a key of it


@dataclass
class _Call:
    function: Any
    args: list
    kwargs: dict
    passing: list[Place] = field(default_factory=list)  # its arguments that earlier calls fill in
    # Where its results go: the position among them, or None for the only one, and the place.
    routes: list[tuple[int | None, Any, Any]] = field(default_factory=list)
    reads: set[int] = field(default_factory=set)  # addresses of storages
    writes: set[int] = field(default_factory=set)

    def must_follow(self, other: "_Call") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


class _Recorder(TorchDispatchMode):
    """`whole` stays true while every tensor in use is of `lasting` or from a recorded call."""

    def __init__(self, lasting: Iterable[Tensor]) -> None:
        super().__init__()
        self.lasting = {id(tensor): tensor for tensor in lasting}
        self.makers = WeakIdKeyDictionary()
        self.calls: list[_Call] = []
        self.written: set[int] = set()  # the ids of lasting tensors
        self.whole = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and saying so spares a second of importing the compiler."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        call = _Call(function, list(args), dict(kwargs or {}))
        for position, argument in enumerate(function._schema.arguments):
            written = argument.alias_info is not None and argument.alias_info.is_write
            if position < len(args):
                self._trace(call, call.args, position, written)
            elif argument.name in call.kwargs:
                self._trace(call, call.kwargs, argument.name, written)
        position = len(self.calls)
        # An update in place goes as early as it can, which frees its gradients while still cached.
        while result is None and position and not call.must_follow(self.calls[position - 1]):
            position -= 1
        self.calls.insert(position, call)
        several = isinstance(result, list | tuple)
        for index, made in enumerate(result) if several else [(None, result)]:
            if not isinstance(made, Tensor):
                self.whole &= made is None  # Python may branch on a number
            elif id(made) not in self.lasting:
                self.makers[made] = call, index
                call.writes.add(made.untyped_storage().data_ptr())
        return result

    def _trace(self, call: _Call, box: Any, key: Any, written: bool) -> None:
        value = box[key]
        if isinstance(value, list | tuple):
            box[key] = items = list(value)
            for index in range(len(items)):
                self._trace(call, items, index, written)
        elif isinstance(value, Tensor):
            (call.writes if written else call.reads).add(value.untyped_storage().data_ptr())
            if value in self.makers:
                maker, index = self.makers[value]
                maker.routes.append((index, box, key))
                call.passing.append((box, key))
                box[key] = None
            elif id(value) not in self.lasting:
                self.whole = False
            elif written:
                self.written.add(id(value))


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
        self.calls: list[_Call] | None = None
        self._changed: list[Tensor] = []
        self._tables: list[dict] = []  # of attributes, parameters, buffers and submodules
        self._entries: tuple[list[dict], list[str]] = [], []
        self._parameters: list[nn.Parameter] = []
        self._seen: list | None = None

    def __call__(self) -> None:
        state, seen = self._state(), self._seen
        if seen is None or len(state) != len(seen) or not all(map(operator.is_, state, seen)):
            self._record()
        elif self.calls is None:
            self.step()
        else:
            self._repeat(self.calls)

    def _state(self) -> list:
        """Return the objects on which the step's Python depends."""
        modes = torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled(), use_kernel(_ON_CPU)
        trained = map(operator.attrgetter("requires_grad"), self._parameters)
        entries, sizes = map(dict.get, *self._entries), map(len, self._tables)
        return [RemovableHandle.next_id, *modes, *trained, *entries, *sizes, *self.watched()]

    def _record(self) -> None:
        modules, self._parameters = list(self.model.modules()), list(self.model.parameters())
        self.calls, self._seen = None, None
        if self.idle is not None and is_frozen(self.idle):
            resting = set(self.idle.modules())
            modules = [module for module in modules if module not in resting]
        hooked = any(parameter._backward_hooks for parameter in self._parameters)
        plain = all(map(is_plainly_ours, modules)) and not hooked and use_kernel(_ON_CPU)
        if not plain or torch.is_anomaly_enabled():
            return self.step()
        own = [*self._parameters, *self.model.buffers()]
        with _Recorder([*own, *self.lasting()]) as recorder:
            self.step()
        self.calls = recorder.calls if recorder.whole else None
        self._changed = [tensor for tensor in own if id(tensor) in recorder.written]
        parts = (part for m in modules for part in (m._parameters, m._buffers, m._modules) if part)
        self._tables = [*map(vars, modules), *parts]
        entries = [
            (table, key) for table in self._tables for key in table if key not in _HOUSEKEEPING
        ]
        self._entries = [table for table, _ in entries], [key for _, key in entries]
        self._seen = self._state()

    def _repeat(self, calls: list[_Call]) -> None:
        with torch.inference_mode():
            for call in calls:
                result = call.function(*call.args, **call.kwargs)
                for box, key in call.passing:
                    box[key] = None
                for index, box, key in call.routes:
                    box[key] = result if index is None else result[index]
        torch.autograd.graph.increment_version(self._changed)


_ON_CPU = torch.empty(0, device="cpu")
_HOUSEKEEPING = vars(nn.Module()).keys() - {"training"}


def is_plainly_ours(module: nn.Module) -> bool:
    kind = type(module)
    ours = kind is nn.ModuleList or kind.__module__.startswith("groupdis.")
    patched = any(map(callable, vars(module).values()))  # a function that replaces a method
    return ours and not patched and not is_hooked(module)
