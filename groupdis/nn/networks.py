"""Encoders and decoders for images of any size, and the MLP that they and discriminators share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from groupdis.nn.layers import Dense, DoublingConv, HalvingConv, through

Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Network:
    """An encoder's layers, which a decoder mirrors. With no `channels` it is an MLP."""

    channels: Sequence[int] = ()  # of convolutions that each halve height and width
    hidden: Sequence[int] = (256,)
    activation: str = "relu"
    dropout: float = 0.0  # after each hidden layer
    he_init: bool = True  # otherwise PyTorch's own initialisation, which starts far smaller

    def shapes(self, image: Shape) -> list[Shape]:
        """Return the image's shape and that after each convolution."""
        _, height, width = image
        if min(height, width) >> len(self.channels) == 0:
            raise ValueError(
                f"images of {height} x {width} cannot be halved {len(self.channels)} times; "
                "use a network with fewer convolutions"
            )
        return [(c, height >> i, width >> i) for i, c in enumerate([image[0], *self.channels])]


def _he_init(layers: Sequence[nn.Module]) -> None:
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
            _he_init(layers if last == "none" else list(self))

    def forward(self, x: Tensor, drop: bool = True, frozen: bool = False) -> Tensor:
        return through(self, x, drop, frozen)  # type: ignore[arg-type]


class Encoder(nn.Module):
    """From images (N, C, H, W) to (N, outputs), in at least float32."""

    def __init__(self, image: Shape, outputs: int, network: Network) -> None:
        super().__init__()
        shapes = network.shapes(image)
        convs = [HalvingConv(a[0], b[0], network.activation) for a, b in pairwise(shapes)]
        if network.he_init:
            _he_init(convs)
        self.convs = nn.ModuleList(convs)
        self.mlp = MLP(prod(shapes[-1]), outputs, network)

    @property
    def head(self) -> Dense:
        return self.mlp[-1]  # type: ignore[return-value]

    def laid_out(self, images: Tensor) -> Tensor:
        """Return images in the memory layout of convolutions, to copy them once for all uses."""
        return images.contiguous(memory_format=torch.channels_last) if self.convs else images

    def forward(self, images: Tensor, drop: bool = True) -> Tensor:
        x = images
        for conv in self.convs:
            x = conv(x)
        if x is not images:
            x = x.permute(0, 2, 3, 1)  # as it lies in memory
        x = self.mlp(x.flatten(1), drop)
        return x.float() if x.itemsize == 2 else x


class Decoder(nn.Module):
    """From codes (N, inputs) to logits (N, C, H, W)."""

    def __init__(self, inputs: int, image: Shape, network: Network) -> None:
        super().__init__()
        shapes = network.shapes(image)[::-1]
        self.first_shape = shapes[0]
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
            _he_init(convs[:-1])
        self.convs = nn.ModuleList(convs)

    @torch.no_grad()
    def start_at(self, logit: float) -> None:
        """Set the output's bias."""
        nn.init.constant_((self.convs or self.mlp)[-1].bias, logit)  # type: ignore[arg-type]

    def forward(self, z: Tensor, drop: bool = True) -> Tensor:
        x = self.mlp(z, drop)
        channels, height, width = self.first_shape
        if not self.convs:
            return x.view(-1, channels, height, width)
        x = x.view(-1, height, width, channels).permute(0, 3, 1, 2)
        for conv in self.convs:
            x = conv(x)
        return x
