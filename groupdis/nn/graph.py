"""Replays a step of training or fitting as a CUDA graph."""

import gc
import random
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from groupdis.nn.recording import Recorded
from groupdis.ops._branches import branching

# Libraries choose algorithms and allocate workspaces in the first calls, which cannot be captured.
WARMUP_STEPS = 3
_SIDES = 8  # streams to which a step may branch off
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Inspector(TorchDispatchMode):
    """Watches some steps, each in a `with` block, for what a graph could not repeat."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.obstacle = device, ""
        self._steps: list[list[tuple]] = []

    def __enter__(self) -> Any:
        self._steps.append([])
        self._drawn = _host_generators()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._drawn != _host_generators():
            self.obstacle = self.obstacle or "it draws random numbers on the host"
        # The first step may set things up.
        if len(self._steps) > 2 and self._steps[-1] != self._steps[-2]:
            self.obstacle = self.obstacle or "its calls differ from step to step"

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # Indexing has a dynamic shape only by a mask.
        by_numbers = function is torch.ops.aten.index.Tensor and not any(
            tensor.dtype is torch.bool for tensor in tensors[1:]
        )
        if _WAITING & set(function.tags) and not by_numbers:
            self.obstacle = self.obstacle or f"{function} waits for the device"
        elif len(self._steps) > 1 and any(
            t.numel() and t.device.type != self.device.type for t in tensors
        ):
            self.obstacle = self.obstacle or f"{function} uses a tensor that is not on the device"
        numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        self._steps[-1].append((function, [tensor.shape for tensor in tensors], repr(numbers)))
        return result


def _host_generators() -> tuple:
    return random.getstate(), repr(np.random.get_state()[2:]), np.random.get_state()[1].tobytes()


class Graphed:
    """Each call is one real step: the first few run as they are, and the rest replay a capture.

    `step` must keep its shapes and addresses, never wait for the device, and read whatever changes
    from device tensors. With `inspect` that is checked, and a step that fails is never captured.
    """

    def __init__(
        self, step: Callable[[], None], device: torch.device, inspect: bool = False
    ) -> None:
        self.step, self.device = step, device
        self.stream, *self.sides = (torch.cuda.Stream(device) for _ in range(1 + _SIDES))
        self.warmups = 0
        self.inspector = Inspector(device) if inspect else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.refused = False

    def __call__(self) -> None:
        if self.warmups < WARMUP_STEPS:
            main = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(main)
            with torch.cuda.stream(self.stream), self.inspector or nullcontext():
                self._branched()
            main.wait_stream(self.stream)
            self.warmups += 1
            return
        if self.graph is None and not self.refused and (obstacle := self._capture()):
            self.refused = True
            warnings.warn(f"the step runs without a CUDA graph: {obstacle}", stacklevel=1)
        self.step() if self.graph is None else self.graph.replay()

    def _branched(self) -> None:
        with branching(self.stream, self.sides):
            self.step()

    def _capture(self) -> str:
        """Return what stands in the way, if anything does."""
        if self.inspector and self.inspector.obstacle:
            return self.inspector.obstacle
        gc.collect()  # or an older graph might be destroyed during this capture, and spoil it
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's watchdog, may go on asking the device questions.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self._branched()  # recorded, not run
        except RuntimeError as error:
            if self.inspector is None:  # our own step must be capturable
                raise
            return str(error).splitlines()[0]
        self.graph = graph
        return ""


def graphed(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Return `step` as `Graphed` on a GPU, as `Recorded` on a CPU, and as it is elsewhere."""
    if device.type == "cuda":
        return Graphed(step, device)
    return Recorded(step) if device.type == "cpu" else step
