"""The optimiser's pass over the weights. The arithmetic is in csrc/math/adam.h."""

import torch
from torch import Tensor
from torch.library import register_fake

from groupdis import reference
from groupdis.ops._backend import mark_written, use_kernel
from groupdis.ops._cases import Case, add_cases
from groupdis.ops._fakes import returns_nothing
from groupdis.ops._native import kernels


def adam_(
    weights: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    rate: Tensor,
    step: Tensor | list[Tensor],
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> None:
    """Make one AdamW update in place.

    For 16-bit `weights`, `masters` holds their float32 originals and both are written; otherwise it
    is empty. `rate` and `step`, which counts this update too, are float32 scalars on the device.
    `step` may also be a list with one for each weight.
    """
    if not weights:
        return
    if bool(masters) != (weights[0].itemsize == 2):
        raise ValueError("adam_: masters must be given for 16-bit weights, and only for those")
    steps = [step] * len(weights) if isinstance(step, Tensor) else step
    for scalar in (rate, *steps):
        if scalar.dtype is not torch.float32:
            raise TypeError(f"adam_: rate and step must be float32, got {scalar.dtype}")
    # Autograd lays a gradient out like its weight, so this copies only what a caller made by hand.
    grads = [
        grad if grad.stride() == weight.stride() or grad.shape != weight.shape
        else weight.new_empty_strided(weight.shape, weight.stride()).copy_(grad)
        for weight, grad in zip(weights, grads, strict=True)
    ]  # fmt: skip
    update = kernels.adam_.default if use_kernel(weights[0]) else reference.adam_
    update(weights, grads, masters, means, squares, rate, steps, *betas, epsilon, weight_decay)
    mark_written([*weights, *masters, *means, *squares])


register_fake(kernels.adam_.default, returns_nothing)


def _adam_case(groups: Tensor, num_groups: int | None, weight: Tensor, grad: Tensor) -> Tensor:
    weight, grad = weight.detach().float().clone(), grad.detach().float()
    rate, step = grad.new_tensor([0.5, 2])
    adam_([weight], [grad], [], [grad.flip(0)], [1 + grad.square()], rate, step)
    return weight


add_cases(Case("adam_", [(37, 19)] * 2, _adam_case, measures=1))
