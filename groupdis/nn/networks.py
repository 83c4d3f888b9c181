"""Encoders and decoders for images of any size, and the MLP that they and discriminators share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf, prod
from operator import index
from typing import Any

import torch
from torch import Tensor, nn

from groupdis import ops, reference
from groupdis._boundary import plain
from groupdis.nn.layers import Dense, DoublingConv, HalvingConv, matched, may_fuse

Shape = tuple[int, ...]  # channels, height and width, or the length of a vector


@dataclass(frozen=True)
class Network:
    """An encoder's layers, which a decoder mirrors. With no `channels` it is an MLP."""

    channels: Sequence[int] = ()  # of convolutions that each halve height and width
    hidden: Sequence[int] = (256,)
    activation: str = "relu"
    dropout: float = 0.0  # after each hidden layer
    he_init: bool = True  # otherwise PyTorch's own initialisation, which starts far smaller

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            sizes = name in ("channels", "hidden")
            object.__setattr__(self, name, tuple(map(index, value)) if sizes else plain(value))

    def scaled(self, width: float) -> "Network":
        """Return the network with `width` times as many channels and hidden units."""
        if not 0 < width < inf:
            raise ValueError(f"width must be a positive number, got {width}")
        sizes = ([max(1, round(n * width)) for n in part] for part in (self.channels, self.hidden))
        return replace(self, channels=next(sizes), hidden=next(sizes))

    def fitted_to(self, image: Shape) -> "Network":
        """Return the network with as many convolutions as leave the longer side 3 to 5 pixels."""
        sides = image[1:] or (1,)
        count = max(0, min(*sides, max(sides) // 3).bit_length() - 1)
        return replace(self, channels=[*self.channels, *[self.channels[-1]] * count][:count])

    def shapes(self, image: Shape) -> list[Shape]:
        """Return the image's shape and that after each convolution."""
        if len(image) == 1:
            if self.channels:
                raise ValueError("vectors need a network without convolutions")
            return [image]
        _, height, width = image
        if min(height, width) >> len(self.channels) == 0:
            raise ValueError(
                f"images of {height} x {width} cannot be halved {len(self.channels)} times; "
                "use a network with fewer convolutions"
            )
        return [(c, height >> i, width >> i) for i, c in enumerate([image[0], *self.channels])]


def he_init(layers: Sequence[nn.Module]) -> None:
    for layer in layers:
        assert isinstance(layer, Dense | HalvingConv | DoublingConv)
        # An output of a transposed convolution sees 2 x 2 of the 4 x 4 taps.
        inputs = (
            4 * layer.in_channels if isinstance(layer, DoublingConv) else layer.weight[0].numel()
        )
        nn.init.normal_(layer.weight, std=(2 / inputs) ** 0.5)
        nn.init.zeros_(layer.bias)


class MLP(nn.ModuleList):
    """The hidden layers of `network`, then an output layer whose activation is `last`."""

    def __init__(self, inputs: int, outputs: int, network: Network, last: str = "none") -> None:
        widths = [inputs, *network.hidden]
        layers = [Dense(a, b, network.activation, network.dropout) for a, b in pairwise(widths)]
        super().__init__([*layers, Dense(widths[-1], outputs, last)])
        if network.he_init:
            he_init(layers if last == "none" else list(self))

    def forward(
        self,
        x: Tensor,
        drop: bool = True,
        frozen: bool = False,
        wide: bool = False,
        contested: bool = False,
    ) -> Any:
        """`drop` and `frozen` are those of `Dense`, and `wide` is that of `ops.mlp`.

        With `contested`, the result is the pair that `ops.contested_mlp` gives.
        """
        layers: list[Any] = list(self)
        if may_fuse(layers, Dense):
            arguments = [layer.arguments(drop, frozen) for layer in layers]
            x = matched(x, arguments[0][0])
            return ops.contested_mlp(x, arguments) if contested else ops.mlp(x, arguments, wide)
        if contested:
            return self.forward(x.detach(), drop, frozen, True), self.forward(x, False, True, True)
        for layer in layers:
            x = layer(x) if drop and not frozen else layer(x, drop=drop, frozen=frozen)
        return reference.widened(x) if wide else x


class Encoder(nn.Module):
    """From images (N, C, H, W) to (N, outputs), in at least float32."""

    def __init__(self, image: Shape, outputs: int, network: Network) -> None:
        super().__init__()
        shapes = network.shapes(image)
        convs = [HalvingConv(a[0], b[0], network.activation) for a, b in pairwise(shapes)]
        if network.he_init:
            he_init(convs)
        self.convs = nn.ModuleList(convs)
        self.mlp = MLP(prod(shapes[-1]), outputs, network)

    @property
    def head(self) -> Dense:
        return self.mlp[-1]  # type: ignore[return-value]

    def laid_out(self, images: Tensor) -> Tensor:
        """Return images in the memory layout of convolutions, to copy them once for all uses."""
        return ops.laid_out(images) if self.convs else images

    def forward(self, images: Tensor, drop: bool = True) -> Tensor:
        x, convs = images, list(self.convs)
        if not convs:
            x = x.flatten(1)
        elif may_fuse(convs, HalvingConv):
            layers: list[Any] = [(conv.weight, conv.bias, conv.activation) for conv in convs]
            x = ops.halving_convs(matched(x, layers[0][0]), layers, flatten=True)
        else:
            for conv in convs:
                x = conv(x)
            x = x.permute(0, 2, 3, 1).flatten(1)
        return self.mlp(x, drop, wide=True)


class Decoder(nn.Module):
    """From codes (N, inputs) to logits (N, C, H, W)."""

    def __init__(self, inputs: int, image: Shape, network: Network) -> None:
        super().__init__()
        shapes = network.shapes(image)[::-1]
        self.first_shape: Any = shapes[0]
        mirrored = Network(
            (), network.hidden[::-1], network.activation, network.dropout, network.he_init
        )
        self.mlp = MLP(
            inputs, prod(shapes[0]), mirrored, network.activation if shapes[1:] else "none"
        )
        convs = [
            DoublingConv(
                a[0], b[0], "none" if b is shapes[-1] else network.activation, (b[1] % 2, b[2] % 2)
            )
            for a, b in pairwise(shapes)
        ]
        if network.he_init:
            he_init(convs[:-1])
        self.convs = nn.ModuleList(convs)

    @torch.no_grad()
    def start_at(self, logit: float) -> None:
        """Set the output's bias."""
        nn.init.constant_((self.convs or self.mlp)[-1].bias, logit)  # type: ignore[arg-type]

    def forward(self, z: Tensor, drop: bool = True) -> Tensor:
        x, convs = self.mlp(z, drop), list(self.convs)
        if not convs:
            return x.view(-1, *self.first_shape)
        if may_fuse(convs, DoublingConv):
            layers: list[Any] = [(c.weight, c.bias, c.activation, c.extra) for c in convs]
            return ops.doubling_convs(x, layers, self.first_shape)
        channels, height, width = self.first_shape
        x = x.view(-1, height, width, channels).permute(0, 3, 1, 2)
        for conv in convs:
            x = conv(x)
        return x
