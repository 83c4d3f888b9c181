"""model.encode and model.decode against the same layers as a plain nn.Sequential."""

import copy
from collections.abc import Callable, Iterable

import pytest
import torch
from torch import Tensor, nn

from benchmarks.measure import DEVICE, peak_bytes
from benchmarks.workloads import OWN_BATCH, workload
from groupdis.nn import Dense, HalvingConv

ACTIVATIONS = {"relu": nn.ReLU(inplace=True), "silu": nn.SiLU(inplace=True)}
RUN = 1024  # plain PyTorch, too, is faster on runs of images than on all at once


def plain(layers: Iterable) -> nn.Sequential:
    stack = nn.Sequential()
    for layer in map(copy.copy, layers):
        layer.__class__ = {Dense: nn.Linear, HalvingConv: nn.Conv2d}.get(
            type(layer), nn.ConvTranspose2d
        )
        stack.append(layer)
        if layer.activation != "none":
            stack.append(ACTIVATIONS[layer.activation])
    return stack


@pytest.mark.parametrize("count", [1, pytest.param(60_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["default", "thesis"])
@pytest.mark.parametrize("call", ["encode", "decode"])
def test_inference(call: str, name: str, count: int, race: Callable, row: Callable) -> None:
    model = workload(name, OWN_BATCH[name], "fp32").model.eval()
    convs, head = plain(model.encoder.convs), plain(model.encoder.mlp)
    tail, deconvs = plain(model.decoder.mlp), plain(model.decoder.convs)
    channels, height, width = model.decoder.first_shape

    def encode(images: Tensor) -> Tensor:
        x = images / 255
        return head((convs(x).permute(0, 2, 3, 1) if convs else x).flatten(1))[:, : sum(model.dims)]

    def decode(z: Tensor) -> Tensor:
        x = tail(z)
        if deconvs:
            x = deconvs(x.view(-1, height, width, channels).permute(0, 3, 1, 2))
        return x.sigmoid_().view(-1, 3, 28, 28)

    @torch.no_grad()
    def in_runs(function: Callable, rows: Tensor) -> Tensor:
        size = RUN if DEVICE.type == "cpu" else 16 * RUN
        return (
            function(rows)
            if len(rows) == 1
            else torch.cat([function(run) for run in rows.split(size)])
        )

    images = torch.randint(256, (count, 3, 28, 28), dtype=torch.uint8, device=DEVICE)
    instance, group = torch.randn(2, count, 15, device=DEVICE)
    jobs = {
        "encode": {
            "ours": lambda: model.encode(images),
            "plain": lambda: in_runs(encode, images).chunk(2, dim=1),
        },
        "decode": {
            "ours": lambda: model.decode(instance, group),
            "plain": lambda: in_runs(decode, torch.cat([instance, group], dim=1)),
        },
    }[call]
    time = race(jobs, 41 if count == 1 else 2)
    result_bytes = 2 * instance.nbytes if call == "encode" else 4 * images.nbytes
    row(
        "Encoding and decoding, ms",
        {
            "call": f"{name} {call}",
            "images": str(count),
            **{
                rival: f"{seconds * 1e3:.{3 if count == 1 else 0}f}"
                for rival, seconds in time.items()
            },
            "speed-up": f"{time['plain'] / time['ours']:.2f}x",
            "MB beyond the result": f"{(peak_bytes(jobs['ours']) - result_bytes) / 1e6:.1f}",
        },
    )
