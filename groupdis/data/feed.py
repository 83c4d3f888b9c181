"""Builds each step's batch on the training device, on a GPU one step ahead on a side stream."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from groupdis import ops
from groupdis.data.source import Batch, Plan, Source

_PLANNED_STEPS = 64


class _Slot(NamedTuple):
    images: Tensor
    labels: Tensor
    filled: torch.cuda.Event
    emptied: torch.cuda.Event


class Feed:
    """`load(step)` puts that step's data into `batch`, whose addresses never change.

    On a GPU the side stream fills two slots in turn. The step's own stream copies from a slot once
    it is filled, so the side stream never writes what a running step, or a CUDA graph, reads. With
    `overlap=False` the same work runs on the step's stream. The images live on the GPU if they take
    under half of its free memory, or as `resident` says; otherwise each batch goes there through
    pinned memory.
    """

    def __init__(
        self,
        source: Source,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        overlap: bool = True,
        resident: bool | None = None,
    ) -> None:
        self.source, self.device, self.seed = source, torch.device(device), seed
        on_gpu = self.device.type == "cuda"
        if resident is None:
            resident = not on_gpu or 2 * source.images.nbytes < torch.cuda.mem_get_info(device)[0]
        self._resident = resident
        self._images = source.images.to(self.device if resident else "cpu")
        self._block, self._staged = -1, -1
        example = source.plan(1, torch.Generator())
        shape = example.rows.shape[1], *source.image_shape
        self._buffers = torch.empty(shape, dtype=dtype, device=device), example.labels[0].to(device)
        self.batch = source.batch(*self._buffers)
        self._slots: list[_Slot] = []
        if on_gpu:
            main = torch.cuda.current_stream(self.device)
            self.stream = torch.cuda.Stream(self.device) if overlap else main
            self.stream.wait_stream(main)
            if resident:
                self._images.record_stream(self.stream)
            for _ in range(2):
                images, labels = (torch.empty_like(buffer) for buffer in self._buffers)
                images.record_stream(self.stream)
                labels.record_stream(self.stream)
                self._slots.append(_Slot(images, labels, torch.cuda.Event(), torch.cuda.Event()))

    def load(self, step: int) -> Batch:
        if not self._slots:
            self._build(step, *self._buffers)
            return self.batch
        if self._staged != step:
            self._stage(step)
        slot, main = self._slots[step % 2], torch.cuda.current_stream(self.device)
        main.wait_event(slot.filled)
        self._buffers[0].copy_(slot.images)
        self._buffers[1].copy_(slot.labels)
        slot.emptied.record(main)
        self._stage(step + 1)
        return self.batch

    def _stage(self, step: int) -> None:
        slot = self._slots[step % 2]
        with torch.cuda.stream(self.stream):
            self.stream.wait_event(slot.emptied)
            self._build(step, slot.images, slot.labels)
            slot.filled.record(self.stream)
        self._staged = step

    def _seed(self, *position: int) -> int:
        return int(np.random.SeedSequence([self.seed, *position]).generate_state(1)[0])

    def _upload(self, tensor: Tensor) -> Tensor:
        # PyTorch keeps pinned memory from reuse until the copy from it has finished.
        return (tensor.pin_memory() if self._slots else tensor).to(self.device, non_blocking=True)

    def _build(self, step: int, images: Tensor, labels: Tensor) -> None:
        block, row = divmod(step, _PLANNED_STEPS)
        if block != self._block:
            generator = torch.Generator().manual_seed(self._seed(0, block))
            self._host_plan: Plan = self.source.plan(_PLANNED_STEPS, generator)
            self._plan = [None if part is None else self._upload(part) for part in self._host_plan]
            self._block = block
        index, planned_labels, maps, colors = (p if p is None else p[row] for p in self._plan)
        assert index is not None
        assert planned_labels is not None
        stored = self._images
        if not self._resident:
            stored = self._upload(stored.index_select(0, self._host_plan.rows[row]))
            index = torch.arange(len(stored), device=self.device)
        ops.gather_images(stored, index, maps, colors, images.dtype, out=images)
        labels.copy_(planned_labels)
        if self.source.finish:
            # Users' actions may draw random numbers. Those depend on the step alone.
            with torch.random.fork_rng([self.device] if self._slots else []):
                torch.default_generator.manual_seed(self._seed(1, step))
                if self._slots:
                    torch.cuda.manual_seed(self._seed(1, step))
                self.source.finish(images, self._host_plan.labels[row])
