"""An adversary that looks for the group in the instance code."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.nn import MLP, Network
from groupdis.ops._branches import Branches

_EMBEDDING = 32
_SCALE = _EMBEDDING**-0.5
_FAINT = 0.03  # a dimension of much less variance is not magnified to 1


class Critique(NamedTuple):
    critic: Tensor  # trains only the critic
    leak: Tensor  # trains only what made the codes


class PairCritic(nn.Module):
    """Asks of each instance code x_i: which of the batch's groups is it from?

    The codes are standardised, so that shrinking them hides nothing. Candidate j is described by
    k_j, the mean of both codes over image j's fellows. With two MLPs f and g, and
    p_i = softmax_j(f(x_i) . g(k_j)) over i and the images of other groups,

        critic = mean of -log p_i[i]          (InfoNCE; van den Oord et al. 2018)
        leak   = mean of KL(a pure guess || p_i)   (the confusion loss of Tzeng et al. 2015)

    It needs no class for each group, so it serves any number of them.
    """

    def __init__(self, instance_dims: int, group_dims: int) -> None:
        super().__init__()
        self.of_instance, self.of_fellows = (
            MLP(dims, _EMBEDDING, Network((), (width, width), "leaky_relu", he_init=False))
            for dims, width in [(instance_dims, 128), (instance_dims + group_dims, 64)]
        )

    def forward(
        self, instance: Tensor, group: Tensor, groups: Tensor, num_groups: int | None = None
    ) -> Critique:
        instance = ops.standardize(instance, _FAINT)
        with Branches() as aside:
            keys = aside(self._keys, instance.detach(), group.detach(), groups, num_groups)
            for_critic, for_encoder = self.of_instance(instance, contested=True)
        with Branches() as aside:
            critic = aside(ops.pair_loss, for_critic, keys, groups, "dot", _SCALE)
            leak = ops.pair_loss(for_encoder, keys.detach(), groups, "dot", _SCALE, "uniform")
        return Critique(critic.loss, leak.loss)

    def _keys(self, instance: Tensor, group: Tensor, groups: Tensor, count: int | None) -> Tensor:
        both = torch.cat([instance, group], dim=1)
        return self.of_fellows(ops.group_mean(both, groups, count, leave_out=True), wide=True)
