"""The one place that chooses between a kernel and its plain PyTorch twin."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from groupdis.ops._gpus import runs_kernels
from groupdis.ops._native import build, instruction_set

BACKENDS = ("native", "torch")
_native = True


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Inside the block, run every op on its kernel ("native") or in plain PyTorch ("torch").

    The choice holds for the whole process, not for one thread.
    """
    global _native
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
    before, _native = _native, name == "native"
    try:
        yield
    finally:
        _native = before


def has_kernels(device: torch.device) -> bool:
    """Say whether groupdis's kernels run on `device`. A CUDA device without them warns once."""
    if device.type == "cuda":
        return torch.version.hip is None and runs_kernels(device.index)
    return device.type in ("cpu", "meta")


def fast_at_bfloat16(device: torch.device) -> bool:
    """Say whether `device` has instructions for bfloat16 products."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and instruction_set == "avx512" and build.bfloat16_instructions


def use_kernel(tensor: Tensor) -> bool:
    """Say whether an op on `tensor` runs natively. Devices without kernels get the twin.

    So do forward-mode derivatives and `torch.func`, which cannot see into a kernel.
    """
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    if not _native or tensor.is_cpu:
        return _native
    return has_kernels(tensor.device)


def apply(function: Any, *arguments: Any) -> Any:
    """Call an autograd function. torch.compile cannot trace one that is given a tensor twice."""
    if torch.compiler.is_compiling():
        return function.apply(*[a.view_as(a) if isinstance(a, Tensor) else a for a in arguments])
    return function.apply(*arguments)


def mark_written(tensors: list[Tensor]) -> None:
    """Tell autograd that a kernel wrote into `tensors`. The compiler reads that from its schema."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)


def draw_key(like: Tensor) -> Tensor:
    """Draw a key for a kernel's noise from torch's generator, without waiting for the device."""
    return torch.randint(1 << 62, (1,), device=like.device)


def first_order_only(op: str) -> None:
    """Refuse create_graph=True, under which a kernel's gradient would pass for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"groupdis.{op} has no second derivative, so it cannot be differentiated with "
            "create_graph=True. Call it inside `with groupdis.ops.backend('torch'):` instead."
        )
