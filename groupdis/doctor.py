"""Describes the installation, and checks each kernel against its plain PyTorch twin."""

import platform
from collections.abc import Iterator

import torch
from torch import Tensor

import groupdis
from groupdis import ops
from groupdis._boundary import usual_state
from groupdis.ops import _gpus
from groupdis.ops._cases import CASES, Case
from groupdis.ops._native import build, instruction_set

GROUPS = 6  # of which the last stays empty
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 5e-2}  # TF32 would not pass for float32


def _obstacles() -> list[str]:
    """Return for each GPU why the kernels do not run on it, or nothing if they do."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ["they are for CUDA" if torch.version.hip else _gpus.obstacle(i) for i in range(count)]


def _gpu_facts() -> dict[str, str]:
    facts = {}
    for index, why in enumerate(_obstacles()):
        used = f"plain PyTorch, not our kernels: {why}" if why else "our kernels"
        facts[f"GPU {index}"] = f"{torch.cuda.get_device_name(index)}, on {used}"
    if torch.version.cuda is None:
        return facts or {"GPUs": "none: this torch was built without CUDA"}
    return facts or {"GPUs": f"none with a driver for torch's CUDA {torch.version.cuda}"}


def describe() -> str:
    architectures = " ".join(f"sm_{number}" for number in build.cuda_architectures.split())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    facts = {
        "groupdis": f"{groupdis.__version__}, kernels {build.source_hash}",
        "torch": f"{torch.__version__}, on Python {platform.python_version()}",
        "CPU kernels": f"{instruction_set}, {torch.get_num_threads()} threads",
        "CUDA kernels": architectures or f"none, because {build.why_no_cuda}",
        **_gpu_facts(),
        "auto precision": "bf16" if ops.fast_at_bfloat16(device) else "fp32",
        "fp32": "without TF32 convolutions, so that codes agree across devices",
    }
    return "\n".join(f"{name:<15} {fact}" for name, fact in facts.items())


def sample(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """Return ids below `GROUPS` and operands for a case. They are the same every time."""
    generator = torch.Generator().manual_seed(0)
    shapes = case.shapes(37, 19)
    operands = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    return torch.arange(shapes[0][0], device=device) * 7 % (GROUPS - 1), operands


def results(case: Case, groups: Tensor, operands: list[Tensor]) -> list[Tensor]:
    """Return the outputs and the gradients."""
    operands = [tensor.clone().requires_grad_() for tensor in operands]
    outputs = case.results(groups, GROUPS, *operands)
    if differentiable := outputs[: len(outputs) - case.measures]:
        generator = torch.Generator().manual_seed(1)
        # Every dtype holds these exactly, so a kernel and its twin are given the same.
        upstream = [
            torch.randint(4, 17, out.shape, generator=generator).to(out) / 8
            for out in differentiable
        ]
        torch.autograd.backward(differentiable, upstream)
    return [*outputs, *(tensor.grad for tensor in operands if tensor.grad is not None)]


@usual_state()
def _error(cases: list[Case], dtype: torch.dtype, device: torch.device) -> float:
    """Return the largest relative distance of a result from the twin's, which runs in float32."""
    gaps = []
    for case in cases:
        groups, operands = sample(case, dtype, device)
        with ops.backend("native"):
            ours = results(case, groups, operands)
        with ops.backend("torch"):
            twins = results(case, groups, [tensor.float() for tensor in operands])
        gaps += [(a - b).norm() / b.norm() for a, b in zip(ours, twins, strict=True)]
    return torch.stack(gaps).max().item()


def check_on(device: torch.device) -> Iterator[tuple[str, bool]]:
    """Yield a line for each op, and whether the op passed."""
    by_heading: dict[str, list[Case]] = {}
    for case in CASES:
        by_heading.setdefault(case.heading or case.name, []).append(case)
    for name, cases in by_heading.items():
        try:
            errors = {dtype: _error(cases, dtype, device) for dtype in _TOLERANCES}
            passed = all(errors[dtype] <= limit for dtype, limit in _TOLERANCES.items())
            found = "relative error {:.0e} in float32, {:.0e} in bf16".format(*errors.values())
        except RuntimeError as error:
            passed, found = False, str(error).splitlines()[0]
        yield f"{'ok' if passed else 'FAILED':<6} {device.type:<4} {name:<31} {found}", passed


def check() -> Iterator[tuple[str, bool]]:
    """Do `check_on` for the CPU, and for the first GPU on which the kernels run."""
    yield from check_on(torch.device("cpu"))
    if "" in (obstacles := _obstacles()):
        yield from check_on(torch.device("cuda", obstacles.index("")))
