"""Carries into a decoded picture the detail that the codes leave out of the donor."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from groupdis import ops
from groupdis.nn.fitted import Fitted
from groupdis.nn.layers import DoublingConv, HalvingConv
from groupdis.nn.networks import MLP, Network, he_init
from groupdis.ops.pictures import SHIFTS_AND_GATES

_REACH = 1 / 8  # of the longer side: the shift for an output of 1


class Swapper(Fitted):
    """A U-Net (Ronneberger et al. 2015) that completes an analogy. As the donor is to `seen`, which
    is the decoder's picture of it, so the result is to `wanted`, the decoder's picture of the swap.

    It steers `ops.blend_warped`: where in the donor to look, and how much of it to take.
    """

    def __init__(self, image: Sequence[int], instance_dims: int, network: Network) -> None:
        super().__init__()
        channels, *sides = image
        shapes = network.shapes((3 * channels, *sides))
        kind, self.innermost = network.activation, shapes[-1]
        self.reach = _REACH * max(sides)
        self.down = nn.ModuleList(HalvingConv(a[0], b[0], kind) for a, b in pairwise(shapes))
        self.mlp = MLP(prod(shapes[-1]) + 2 * instance_dims, prod(shapes[-1]), network)
        shapes[0] = SHIFTS_AND_GATES + channels, *sides
        self.up = nn.ModuleList(
            DoublingConv(a[0], b[0], "none" if b is shapes[0] else kind, (b[1] % 2, b[2] % 2))
            for a, b in pairwise(shapes[::-1])
        )
        self.requires_grad_(False)  # only its own fit trains it

    def reset(self) -> None:
        """Draw the weights that a fit starts from."""
        he_init([*self.down, *self.mlp, *self.up])
        self.mlp[-1].reset_parameters()  # type: ignore[operator]
        last = self.up[-1]
        assert isinstance(last, DoublingConv)
        last.weight.data.mul_(0.02)
        last.bias.data[2:4] = torch.tensor([0.3, -0.3])  # it starts by adding some of donor - seen

    def forward(self, donor: Tensor, seen: Tensor, wanted: Tensor, instances: Tensor) -> Tensor:
        """`instances` holds the instance codes of `seen` and of `wanted`, side by side."""
        x, skips = torch.cat([donor - 0.5, 2 * (donor - seen), wanted - 0.5], dim=1), []
        for conv in self.down:
            skips.append(x := conv(x))
        x = self.mlp(torch.cat([x.permute(0, 2, 3, 1).flatten(1), instances.to(x.dtype)], dim=1))
        channels, height, width = self.innermost
        x = x.unflatten(1, (height, width, channels)).permute(0, 3, 1, 2)
        for conv in self.up:
            x = conv(x + skips.pop())
        return ops.blend_warped(wanted, donor, seen, x, self.reach)
