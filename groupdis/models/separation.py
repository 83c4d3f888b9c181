"""What keeps the two codes apart. Pooling alone constrains only a group's mean, which leaves a
single image's group code free to describe that image, and its instance code to name the group."""

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.models.base import Losses
from groupdis.nn import MLP, Network

_NEAR = 0.2  # the squared distance from its fellows beyond which a code's penalty flattens
_STUBBORN_LEAK, _TIGHT = 0.5, 0.2
_EMBEDDING = 32  # of the critic's queries and keys


class Separator(nn.Module):
    """The pair critic, and the losses that are measured between members of a batch.

    Both the critic and the contrast ask of each image: which of the batch's groups is it from?
    Candidate j is what the other members of j's group say about that group, so image i's true
    answer is candidate i. Its fellows are no candidates, since they have seen i.
    """

    leak: Tensor
    within: Tensor

    def __init__(self, instance_dims: int, group_dims: int) -> None:
        super().__init__()
        self.dims = instance_dims, group_dims
        self.of_instance = MLP(
            instance_dims, _EMBEDDING, Network((), (128, 128), "leaky_relu", he_init=False)
        )
        self.of_fellows = MLP(
            sum(self.dims), _EMBEDDING, Network((), (64, 64), "leaky_relu", he_init=False)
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
        return (self._leak_if_tight() > _STUBBORN_LEAK) & self.has_flow

    def forward(self, own: Tensor, groups: Tensor, num_groups: int | None = None) -> Losses:
        """`own` is each image's [instance, group]."""
        instance, group = own.split_with_sizes(self.dims, dim=1)
        # Standardised, so that the encoder cannot hide a leak by making it small.
        instance = ops.standardize(instance, 0.03)
        of_instance = ops.compare_fellows(instance, groups, num_groups=num_groups)
        of_group = ops.compare_fellows(group, groups, _NEAR, num_groups)

        with torch.no_grad():
            candidates = torch.cat([of_instance.mean, of_group.mean], dim=1)
        keys, scale = self.of_fellows(candidates, wide=True), _EMBEDDING**-0.5
        for_critic, for_encoder = self.of_instance(instance, contested=True)
        critic, learned = ops.pair_loss(for_critic, keys, groups, "dot", scale)
        leak = ops.pair_loss(for_encoder, keys.detach(), groups, "dot", scale, "uniform").loss
        if self.training:
            news = [learned.to(self.leak.dtype), of_group.within.to(self.within.dtype)]
            torch._foreach_lerp_([self.leak, self.within], news, 0.01)
        return {
            "contrast": ops.pair_loss(group, of_group.mean, groups, "distance").loss,
            "spread": of_group.spread,
            "kinship": of_instance.product,
            "leak": leak,
            "pressure": self._pressure() * leak,
            "pair_critic": critic,
        }

    def _leak_if_tight(self) -> Tensor:
        """Neither remedy helps unless one image tells its group code, which can then take over."""
        return self.leak * (self.within < _TIGHT)

    def _pressure(self) -> Tensor:
        leak = self._leak_if_tight()
        pressure = leak.clamp(0, 0.4).mul_(10).add_(1)
        return pressure.masked_fill_(leak > _STUBBORN_LEAK, 0) if self.has_flow else pressure
