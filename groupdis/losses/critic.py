"""An adversary that looks for the group in the instance code, and how hard it is resisted."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.nn import MLP, Network

_EMBEDDING = 32
# A leak is stubborn if the critic learns this many nats in spite of the pressure. A group code is
# tight if at most this share of its variance lies within groups.
STUBBORN, TIGHT = 0.5, 0.2


class Critique(NamedTuple):
    critic: Tensor  # trains only the critic
    leak: Tensor  # trains only what made the codes
    information: Tensor  # what the critic has learned of the group, in nats; no gradient


class PairCritic(nn.Module):
    """Asks of each instance code x_i: which of the batch's groups is it from?

    Candidate j is described by k_j, which is what image j's fellows say. With two MLPs f and g, and
    p_i = softmax_j(f(x_i) . g(k_j)) over i and the images of other groups,

        critic = mean of -log p_i[i]          (InfoNCE; van den Oord et al. 2018)
        leak   = mean of KL(a pure guess || p_i)   (the confusion loss of Tzeng et al. 2015)

    It needs no class for each group, so it serves any number of them.
    """

    def __init__(self, instance_dims: int, description_dims: int) -> None:
        super().__init__()
        self.of_instance, self.of_fellows = (
            MLP(dims, _EMBEDDING, Network((), (width, width), "leaky_relu", he_init=False))
            for dims, width in [(instance_dims, 128), (description_dims, 64)]
        )

    def forward(self, instance: Tensor, descriptions: Tensor, groups: Tensor) -> Critique:
        keys, scale = self.of_fellows(descriptions.detach(), wide=True), _EMBEDDING**-0.5
        for_critic, for_encoder = self.of_instance(instance, contested=True)
        critic, information = ops.pair_loss(for_critic, keys, groups, "dot", scale)
        leak = ops.pair_loss(for_encoder, keys.detach(), groups, "dot", scale, "uniform").loss
        return Critique(critic, leak, information)


class Pressure(nn.Module):
    """The critic's `leak` again, weighted by how much of the group it has lately found:

        (1 + 10 min(nats, 0.4)) * leak

    `nats` is a running mean of the critic's information. It counts as 0 until the group code is
    tight, since only then can that code take over what the instance code gives up. With `yields`,
    a stubborn leak gets no pressure at all: it is left to a flow. The term is this project's own.
    """

    information: Tensor
    within: Tensor

    def __init__(self, yields: bool = False) -> None:
        super().__init__()
        self.yields = yields
        self.register_buffer("information", torch.zeros(()))
        self.register_buffer("within", torch.ones(()))

    def nats(self) -> Tensor:
        return self.information * (self.within < TIGHT)

    def forward(self, critique: Critique, within: Tensor) -> Tensor:
        """`within` is the share of the group code's variance that lies within groups."""
        if self.training:
            news = [x.to(self.within.dtype) for x in (critique.information, within)]
            torch._foreach_lerp_([self.information, self.within], news, 0.01)
        nats = self.nats()
        weight = nats.clamp(0, 0.4).mul_(10).add_(1)
        return (weight.masked_fill_(nats > STUBBORN, 0) if self.yields else weight) * critique.leak
