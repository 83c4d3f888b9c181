"""What keeps the two codes apart. Pooling alone constrains only a group's mean, which leaves a
single image's group code free to describe that image, and its instance code to name the group."""

import torch
from torch import Tensor, nn

from groupdis.models.base import Losses
from groupdis.nn import MLP, Network

_NEAR = 0.2  # the squared distance from its fellows beyond which a code's penalty flattens
_STUBBORN_LEAK, _TIGHT = 0.5, 0.2


class Pairing:
    """Asks of each image: which of the batch's groups is it from?

    Candidate j is what the other members of j's group say about that group. Image i's true answer
    is candidate i. Its fellows are no candidates, since they have seen i, and the members of each
    other group share one vote.
    """

    def __init__(self, groups: Tensor) -> None:
        same = groups[:, None] == groups
        self.sizes = same.sum(1, keepdim=True, dtype=torch.float32)
        votes = self.sizes.reciprocal()
        self.groups = votes.sum()
        self.votes = votes.T.masked_fill(same, 0)
        self.votes.diagonal().fill_(1)
        self.log_votes = self.votes.log()

    def error(self, scores: Tensor) -> Tensor:
        """Return the cross-entropy against the true answers."""
        return -(scores + self.log_votes).log_softmax(1).diagonal().mean()

    def confidence(self, scores: Tensor) -> Tensor:
        """Return KL(uniform over groups || the answers), which is 0 when they are pure guesses."""
        spread = (scores + self.log_votes).logsumexp(1) - (scores * self.votes).sum(1) / self.groups
        return spread.mean() - self.groups.log()


class Separator(nn.Module):
    """The pair critic, and the losses that are measured between members of a batch."""

    leak: Tensor
    within: Tensor

    def __init__(self, instance_dims: int, group_dims: int) -> None:
        super().__init__()
        self.dims = instance_dims, group_dims
        self.of_instance = MLP(
            instance_dims, 32, Network((), (128, 128), "leaky_relu", he_init=False)
        )
        self.of_fellows = MLP(
            sum(self.dims), 32, Network((), (64, 64), "leaky_relu", he_init=False)
        )
        # What the critic has lately learned about the group from the instance code, in nats.
        self.register_buffer("leak", torch.zeros(()))
        # The share of the group code's variance that has lately lain within groups.
        self.register_buffer("within", torch.ones(()))
        self.has_flow = False

    def leaves_leak_to_flow(self) -> Tensor:
        """Say whether the leak is one that a flow removes better than pressure does.

        Where the group decides what instances there can be, as a digit decides its strokes,
        pressure only distorts the code. A flow needs one image to tell its group code well, or it
        would stir that code's errors into the instance code.
        """
        return (self.leak > _STUBBORN_LEAK) & (self.within < _TIGHT) & self.has_flow

    def forward(self, own: Tensor, others: Tensor, pairing: Pairing) -> Losses:
        """`own` is each image's [instance, group], and `others` the mean of its fellows'."""
        instance, group = own.split(self.dims, dim=1)
        their_instance, their_group = others.split(self.dims, dim=1)
        paired = pairing.sizes > 1
        # Minus the squared distance from each code to each candidate, up to a constant per row.
        nearness = 2 * group @ their_group.T - their_group.square().sum(1)
        distance = ((group - their_group).square() * (1 - 1 / pairing.sizes)).sum(1)

        # Standardised, so that the encoder cannot hide a leak by making it small.
        variance, mean = torch.var_mean(instance, dim=0, correction=0)
        scale = (variance + 0.03).rsqrt()
        instance, their_instance = (instance - mean) * scale, (their_instance - mean) * scale
        candidates = torch.cat([their_instance, their_group], dim=1).detach()
        keys = self.of_fellows(candidates).to(instance.dtype).T * 32**-0.5
        critic = pairing.error(self.of_instance(instance.detach()).to(keys.dtype) @ keys)
        scores = self.of_instance(instance, frozen=True).to(keys.dtype) @ keys.detach()
        if self.training:
            self.leak.lerp_((pairing.groups.log() - critic.detach()).to(self.leak.dtype), 0.01)
            within = distance.mean() / group.var(0, correction=0).sum().clamp(min=1e-12)
            self.within.lerp_(within.detach().to(self.within.dtype), 0.01)
        leak = pairing.confidence(scores)
        kinship = (instance * their_instance * paired).sum(1).mean()
        # Pressing harder helps only where one image tells its group code, which can then take over.
        harder = 10 * self.leak.clamp(0, 0.4) * (self.within < _TIGHT)
        pressure = (1 + harder) * ~self.leaves_leak_to_flow()
        return {
            "contrast": pairing.error(nearness),
            "spread": _NEAR * (distance / _NEAR).log1p().mean(),
            "kinship": kinship,
            "leak": leak,
            "pressure": pressure * leak,
            "pair_critic": critic,
        }
