"""What keeps the two codes apart. Pooling alone constrains only a group's mean, which leaves a
single image's group code free to describe that image, and its instance code to name the group."""

import torch
from torch import Tensor, nn

from groupdis.models.base import Losses
from groupdis.nn import MLP, Network

_NEAR = 0.2  # the squared distance from its fellows beyond which a code's penalty flattens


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
        return {
            "contrast": pairing.error(nearness),
            "spread": _NEAR * (distance / _NEAR).log1p().mean(),
            "kinship": (instance * their_instance * paired).sum(1).mean(),
            "leak": pairing.confidence(scores),
            "pair_critic": critic,
        }


class ActiveDimensions(nn.Module):
    """Tells which dimensions carry signal. The faint rest of the others is mostly leak."""

    signal: Tensor
    noise: Tensor
    mask: Tensor

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("signal", torch.zeros(sum(sizes)))  # variance of the posterior means
        self.register_buffer("noise", torch.ones(sum(sizes)))  # posterior variance
        self.register_buffer("mask", torch.ones(sum(sizes)))

    @torch.no_grad()
    def observe(self, mu: Tensor, logvar: Tensor) -> None:
        self.signal.lerp_(mu.var(0, correction=0), 0.02)
        self.noise.lerp_(logvar.exp().mean(0), 0.02)
        # A code that is still faint as a whole keeps its better dimensions.
        ratios = (self.signal / self.noise).split(self.sizes)
        self.mask.copy_(torch.cat([ratio >= (0.1 * ratio.max()).clamp(max=2) for ratio in ratios]))
