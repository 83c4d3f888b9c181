"""Repeats a step on the CPU as the list of operator calls that it made.

It does for a CPU what a CUDA graph does for a GPU: the kernels run as before and give the same
bits, but the Python of the modules and of autograd, a third of a small step, is passed over.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from groupdis.nn.layers import is_hooked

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


class Recording(TorchDispatchMode):
    """Notes the calls of a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.given: dict[int, Tensor] = {}  # by id, the tensors in use that no call has made
        self.gave_numbers = False  # on which Python may have branched
        self._changed: dict[int, Tensor] = {}
        self._makers = WeakIdKeyDictionary()
        self._calls: list[_Call] = []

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
        position = len(self._calls)
        # An update in place goes as early as it can, which frees its gradients while still cached.
        while result is None and position and not call.must_follow(self._calls[position - 1]):
            position -= 1
        self._calls.insert(position, call)
        several = isinstance(result, list | tuple)
        for index, made in enumerate(result) if several else [(None, result)]:
            if not isinstance(made, Tensor):
                self.gave_numbers |= made is not None
            elif id(made) not in self.given:
                self._makers[made] = call, index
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
            if value in self._makers:
                maker, index = self._makers[value]
                maker.routes.append((index, box, key))
                call.passing.append((box, key))
                box[key] = None
            else:
                self.given[id(value)] = value
                if written:
                    self._changed[id(value)] = value

    def repeat(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                result = call.function(*call.args, **call.kwargs)
                for box, key in call.passing:
                    box[key] = None
                for index, box, key in call.routes:
                    box[key] = result if index is None else result[index]
        torch.autograd.graph.increment_version(self._changed.values())


class Recorded:
    """Each call is one real step. As in a graph, `step` must read what changes from tensors."""

    def __init__(self, step: Callable[[], None]) -> None:
        self.step = step
        self.repeat: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self.repeat is not None:
            return self.repeat()
        with Recording() as recording:
            self.step()
        self.repeat = self.step if recording.gave_numbers else recording.repeat


def is_plainly_ours(module: nn.Module) -> bool:
    kind = type(module)
    ours = kind is nn.ModuleList or kind.__module__.startswith("groupdis.")
    patched = any(map(callable, vars(module).values()))  # a function that replaces a method
    return ours and not patched and not is_hooked(module)
