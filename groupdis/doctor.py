"""Describes the installation, and checks each kernel against its plain PyTorch twin."""

import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import groupdis
from groupdis import ops
from groupdis.data import affine_maps
from groupdis.ops._native import build, instruction_set

_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 5e-2}  # float32 allows for TF32 convolutions


def _devices() -> list[torch.device]:
    return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]


def describe() -> str:
    architectures = " ".join(f"sm_{number}" for number in build.cuda_architectures.split())
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    facts = {
        "groupdis": f"{groupdis.__version__}, kernels {build.source_hash}",
        "torch": f"{torch.__version__}, on Python {platform.python_version()}",
        "CPU kernels": f"{instruction_set}, {torch.get_num_threads()} threads",
        "CUDA kernels": architectures or "none: built without nvcc, so CPU kernels only",
        "GPUs": ", ".join(gpus) or "none",
        "auto precision": "bf16" if ops.fast_at_bfloat16(_devices()[-1]) else "fp32",
    }
    return "\n".join(f"{name:<15} {fact}" for name, fact in facts.items())


def _cases(device: torch.device) -> dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]]:
    """By name: a function of float tensors, and their shapes."""
    rows, groups = (37, 19), torch.arange(37, device=device) * 7 % 5
    images = torch.arange(5 * 9 * 11, device=device).view(5, 1, 9, 11).mul(37).byte()
    maps = affine_maps(torch.arange(37) * 10, (1, -2), 1.1).to(device)

    def adam(weight: Tensor, grad: Tensor) -> Tensor:
        weight, grad = weight.detach().float().clone(), grad.detach().float()
        rate, step = torch.tensor([0.5, 2], device=device)
        ops.adam_([weight], [grad], [], [grad.flip(0)], [1 + grad.square()], rate, step)
        return weight

    return {
        "group_mean": (lambda z: ops.group_mean(z, groups, 6), [rows]),
        "reparameterize": (ops.reparameterize, [rows] * 3),
        "sample_pool": (lambda m, v, n: ops.sample_pool(m, v, groups, 7, 6, n), [rows] * 3),
        **{
            f"pool_gaussians, {rule}": (
                lambda m, v, rule=rule: ops.pool_gaussians(m, v, groups, rule, 6),
                [rows] * 2,
            )
            for rule in ("product", "average")
        },
        **{
            f"reconstruction_loss, {kind}": (
                lambda x, y, kind=kind: ops.reconstruction_loss(x, y.detach().sigmoid(), kind),
                [rows] * 2,
            )
            for kind in ops.LIKELIHOODS
        },
        "sample_fellows": (lambda m, v, n: ops.sample_fellows(m, v, groups, 7, 6, n), [rows] * 3),
        "compare_fellows": (lambda x: ops.compare_fellows(x, groups), [rows]),
        "pair_loss": (lambda q, k: ops.pair_loss(q, k, groups, "distance", 0.1), [rows] * 2),
        "standardize": (lambda x: ops.standardize(x)[:9], [rows]),
        "adversarial_losses": (lambda *x: ops.adversarial_losses([x]), [(38, 1)] * 2),
        "discriminator_loss": (ops.discriminator_loss, [(37, 1)] * 2),
        "generator_loss": (ops.generator_loss, [(37, 1)]),
        "bias_activation": (lambda x, b: ops.bias_activation(x, b, "silu"), [rows, (19,)]),
        "linear": (ops.linear, [rows, (5, 19), (5,)]),
        "halving_conv": (ops.halving_conv, [(2, 3, 9, 8), (5, 3, 4, 4), (5,)]),
        "doubling_conv": (ops.doubling_conv, [(2, 5, 4, 3), (5, 3, 4, 4), (3,)]),
        "gather_images": (
            lambda c: ops.gather_images(images, groups, maps, c.detach().float(), c.dtype),
            [(37, 3)],
        ),
        "adam_": (adam, [rows] * 2),
    }


def _results(function: Callable[..., Any], inputs: list[Tensor], backend: str) -> list[Tensor]:
    """Return the outputs and the gradients."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    with ops.backend(backend):
        result = function(*inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if outputs[0].requires_grad:
            torch.stack([output.float().square().sum() for output in outputs]).sum().backward()
    return outputs + [tensor.grad for tensor in inputs if tensor.grad is not None]


def check() -> Iterator[tuple[str, bool]]:
    """Yield a line for each op and device, and whether the op passed."""
    generator = torch.Generator().manual_seed(0)
    for device in _devices():
        for name, (function, shapes) in _cases(device).items():
            errors = {}
            try:
                for dtype in _TOLERANCES:
                    inputs = [torch.randn(s, generator=generator).to(device, dtype) for s in shapes]
                    ours = _results(function, inputs, "native")
                    twins = _results(function, [tensor.float() for tensor in inputs], "torch")
                    gaps = [(a - b).norm() / b.norm() for a, b in zip(ours, twins, strict=True)]
                    errors[dtype] = torch.stack(gaps).max().item()
                passed = all(errors[dtype] <= limit for dtype, limit in _TOLERANCES.items())
                found = "relative error {:.0e} in float32, {:.0e} in bf16".format(*errors.values())
            except RuntimeError as error:
                passed, found = False, str(error).splitlines()[0]
            yield f"{'ok' if passed else 'FAILED':<6} {device.type:<4} {name:<31} {found}", passed
