"""Replays a training step as a CUDA graph."""

import gc
from collections.abc import Callable

import torch

# Libraries choose algorithms and allocate workspaces in the first calls, which cannot be captured.
WARMUP_STEPS = 3


class Graphed:
    """Each call is one real step: the first few run as they are, and the rest replay a capture.

    `step` must keep its shapes and addresses, never wait for the device, and read whatever changes
    from device tensors.
    """

    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self.step, self.device = step, device
        self.stream = torch.cuda.Stream(device)
        self.warmups = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.warmups < WARMUP_STEPS:
            main = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(main)
            with torch.cuda.stream(self.stream):
                self.step()
            main.wait_stream(self.stream)
            self.warmups += 1
            return
        if self.graph is None:
            gc.collect()  # or an older graph might be destroyed during this capture, and spoil it
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):
                self.step()  # recorded, not run
            self.graph = graph
        self.graph.replay()
