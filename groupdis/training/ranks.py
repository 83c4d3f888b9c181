"""The processes that share a run, as torchrun starts them. A process alone is one rank of one."""

import atexit
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Making one joins the job. Every rank must then call the same methods in the same order."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        if not joined and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            with_gpus = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if with_gpus else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            joined = True
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.leads = self.rank == 0

    def from_leader[Result](self, job: Callable[[], Result]) -> Result:
        """Run `job` on the first rank alone, and give every rank its result or its error."""
        if self.count == 1:
            return job()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = job()
            except (OSError, ValueError, FloatingPointError, MemoryError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def copy_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)

    def average_(self, tensors: list[Tensor]) -> None:
        """Replace dense tensors by their means over the ranks: one message, summed in float32."""
        if self.count == 1:
            return
        as_stored = [tensor.as_strided([tensor.numel()], [1]) for tensor in tensors]
        flat = torch.cat(as_stored).float()
        dist.all_reduce(flat)
        torch._foreach_copy_(as_stored, flat.div_(self.count).split([len(t) for t in as_stored]))
