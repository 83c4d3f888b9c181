"""Builds each step's batch on the training device, on a GPU ahead of time on a side stream."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupdis import ops
from groupdis._boundary import boundary, usual_state
from groupdis.data.source import Batch, Plan, Source

_PLANNED_STEPS = 64
_RUN_BYTES = 1 << 24  # of the batches that a GPU builds in one launch, if each is smaller


def seed_for(*position: int) -> int:
    """Return a seed that is unrelated to that of any other position."""
    digest = hashlib.blake2b(repr(position).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def reseed(device: torch.device, *position: int) -> None:
    seed = seed_for(*position)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].manual_seed(seed)


class _Slot(NamedTuple):
    buffers: list[Tensor]  # for a run of steps, one after the other
    steps: list[tuple[Tensor, ...]]  # the same, step by step
    filled: torch.cuda.Event
    emptied: torch.cuda.Event


class Feed:
    """`load(step)` puts that step's data into `batch`, whose addresses never change.

    On a GPU the side stream fills two slots in turn, each with the batches of a few steps. The
    step's own stream copies from a slot once it is filled, so the side stream never writes what a
    running step, or a CUDA graph, reads. With `overlap=False` the same work runs on the step's
    stream. The images live on the GPU if they take under half of its free memory, or as `resident`
    says; otherwise the batches go there through pinned memory. `share` is (rank, ranks): which of
    the equal parts of each batch to build.
    """

    @boundary
    def __init__(
        self,
        source: Source,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        overlap: bool = True,
        resident: bool | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        self.source, self.device, self.seed = source, torch.device(device), seed
        self.share = share
        self._on_gpu = on_gpu = self.device.type == "cuda"
        if resident is None:
            resident = not on_gpu or 2 * source.images.nbytes < torch.cuda.mem_get_info(device)[0]
        self._resident = resident
        self._images = source.images.to(self.device if resident else "cpu")
        self._block, self._staged, self._taken = -1, -1, -1
        example = self._planned(1, 0)
        shape = example.rows.shape[1], *source.image_shape
        dtype = torch.float32 if source.images.is_floating_point() else dtype  # of any range
        self._buffers = [
            torch.empty(shape, dtype=dtype, device=device),
            example.labels[0].to(device),
        ]
        self.batch = source.batch(*self._buffers)
        if source.features is not None:
            self._buffers.append(torch.empty(shape[0], source.features.shape[1], device=device))
            self.batch = self.batch._replace(features=self._buffers[2])  # type: ignore[call-arg]
        self._slots: list[_Slot] = []
        self._run = 1  # steps that are built together, a divisor of _PLANNED_STEPS
        if on_gpu:
            self._make_slots(overlap)

    def _make_slots(self, overlap: bool) -> None:
        fitting = _RUN_BYTES // sum(buffer.nbytes for buffer in self._buffers)
        self._run = min(_PLANNED_STEPS, 1 << max(0, fitting.bit_length() - 1))
        main = torch.cuda.current_stream(self.device)
        self.stream = torch.cuda.Stream(self.device) if overlap else main
        self.stream.wait_stream(main)
        if self._resident:
            self._images.record_stream(self.stream)
        for _ in range(2):
            runs = [buffer.new_empty(self._run, *buffer.shape) for buffer in self._buffers]
            for buffer in runs:
                buffer.record_stream(self.stream)
            flat, steps = [run.flatten(0, 1) for run in runs], list(zip(*runs, strict=True))
            self._slots.append(_Slot(flat, steps, torch.cuda.Event(), torch.cuda.Event()))

    def load(self, step: int) -> Batch:
        if self._slots:
            self._take(int(step))
        else:
            self._build(int(step), *self._buffers)
        images: Any = self._buffers[0]
        images.built_version = images._version  # for `require_unit_range`
        return self.batch

    def _take(self, step: int) -> None:
        run, place = divmod(step, self._run)
        slot = self._slots[run % 2]
        if run != self._taken:
            main = torch.cuda.current_stream(self.device)
            self._slots[self._taken % 2].emptied.record(main)
            if self._staged != run:
                self._stage(run)
            main.wait_event(slot.filled)
            self._stage(run + 1)
            self._taken = run
        for buffer, staged in zip(self._buffers, slot.steps[place], strict=True):
            buffer.copy_(staged)

    def _stage(self, run: int) -> None:
        slot = self._slots[run % 2]
        with torch.cuda.stream(self.stream):
            self.stream.wait_event(slot.emptied)
            self._build(run, *slot.buffers)
            slot.filled.record(self.stream)
        self._staged = run

    def _planned(self, steps: int, seed: int) -> Plan:
        plan = self.source.plan(steps, torch.Generator().manual_seed(seed))
        (rank, ranks), size = self.share, plan.labels.shape[1]

        def own(part: Tensor) -> Tensor:
            """A batch holds one or more images for each label, in runs as long as the labels."""
            return part.unflatten(1, (-1, ranks, size // ranks))[:, :, rank].flatten(1, 2)

        warps_and_colors = (None if part is None else own(part) for part in plan[2:])
        return Plan(self.source.stored_rows[own(plan.rows)], own(plan.labels), *warps_and_colors)

    def _upload(self, tensor: Tensor) -> Tensor:
        # PyTorch keeps pinned memory from reuse until the copy from it has finished.
        return (tensor.pin_memory() if self._on_gpu else tensor).to(self.device, non_blocking=True)

    @usual_state()
    def _build(
        self, run: int, images: Tensor, labels: Tensor, features: Tensor | None = None
    ) -> None:
        block, place = divmod(run, _PLANNED_STEPS // self._run)
        if block != self._block:
            planned = self._planned(_PLANNED_STEPS, seed_for(self.seed, 0, block))
            self._host_plan = self._by_run(planned)
            self._plan = self._by_run([p if p is None else self._upload(p) for p in planned])
            self._block = block
        (index, planned_labels, maps, colors), on_host = self._plan[place], self._host_plan[place]
        stored = self._images
        if not self._resident:
            stored = self._upload(stored.index_select(0, on_host.rows))
            index = torch.arange(len(stored), device=self.device)
        if stored.is_floating_point():
            torch.index_select(stored, 0, index, out=images)
        else:
            edge = self.source.repeats_edge
            ops.gather_images(stored, index, maps, colors, images.dtype, images, edge)
        if features is not None and (known := self.source.features) is not None:
            features.copy_(self._upload(known.index_select(0, on_host.rows)))
        labels.copy_(planned_labels)
        if finish := self.source.finish:
            batches = zip(images.chunk(self._run), on_host.labels.chunk(self._run), strict=True)
            # Users' actions may draw random numbers. Those depend on the step alone.
            with torch.random.fork_rng([self.device] if self._on_gpu else []):
                for step, batch in enumerate(batches, run * self._run):
                    reseed(self.device, self.seed, 1, step, self.share[0])
                    finish(*batch)

    def _by_run(self, parts: Sequence[Tensor | None]) -> list[Plan]:
        count = _PLANNED_STEPS // self._run
        runs = ([None] * count if p is None else p.flatten(0, 1).chunk(count) for p in parts)
        return list(map(Plan._make, zip(*runs, strict=True)))
