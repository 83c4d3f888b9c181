"""Lets a term that compares images see those of every rank, under any launcher of PyTorch's."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def whole_batch(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Return every rank's rows of each tensor, by one message. Integers must be below 2^24.

    Each rank must give as many rows, and compute the same loss from the result. The gradients are
    then right once they are averaged over the ranks, as DDP and our trainer do.
    """
    if _ranks() == 1:
        return tensors
    columns = [tensor.reshape(len(tensor), -1).float() for tensor in tensors]
    rows = _Gather.apply(torch.cat(columns, dim=1))
    parts = rows.split([part.shape[1] for part in columns], dim=1)
    return tuple(
        part.reshape(-1, *like.shape[1:]).to(like.dtype)
        for part, like in zip(parts, tensors, strict=True)
    )


def whole_groups(groups: Tensor, num_groups: int | None, *tensors: Tensor) -> tuple[Any, ...]:
    """Return `whole_batch` of the tensors, after the whole batch's `groups` and `num_groups`.

    A group lies on one rank: the same id on another rank is another group.
    """
    if _ranks() == 1:
        return groups, num_groups, *tensors
    if num_groups is None:
        groups, num_groups = groups.unique(return_inverse=True)[1], len(groups)
    groups, *rest = whole_batch(groups + dist.get_rank() * num_groups, *tensors)
    return groups, _ranks() * num_groups, *rest


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        whole = rows.new_empty(_ranks() * len(rows), rows.shape[1])
        dist.all_gather(list(whole.chunk(_ranks())), rows)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Only this rank passes on these rows' gradient, and the ranks' gradients are then averaged.
        return _ranks() * grad.chunk(_ranks())[dist.get_rank()]
