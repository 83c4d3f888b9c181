"""model.encode and model.decode against the same layers as a plain nn.Sequential, in float32."""

import copy
from collections.abc import Callable, Iterable
from functools import partial

import pytest
import torch
from torch import Tensor, nn

from benchmarks.baselines import fastest_cudnn
from benchmarks.measure import DEVICE, Job, peak_bytes
from benchmarks.workloads import digits, workload
from groupdis import ops
from groupdis.nn import Dense, HalvingConv

ACTIVATIONS = {"relu": nn.ReLU(inplace=True), "silu": nn.SiLU(inplace=True)}
# Plain PyTorch, too, is faster on runs of images than on all at once. It gets the best of these.
RUNS = (240, 1000) if DEVICE.type == "cpu" else (15_000,)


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


def pixels(kind: str, count: int) -> Tensor:
    """Digits are mostly zeros, which a dense layer skips. Noise has nearly none."""
    if kind == "noise":
        return torch.randint(256, (count, 3, 28, 28), dtype=torch.uint8, device=DEVICE)
    grey = digits()[0].images
    return grey[torch.arange(count) % len(grey)].repeat(1, 3, 1, 1).to(DEVICE)


@pytest.mark.parametrize("count", [1, pytest.param(60_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["default", "thesis"])
@pytest.mark.parametrize("job", ["encode digits", "encode noise", "decode"])
def test_inference(job: str, name: str, count: int, race: Callable, row: Callable) -> None:
    call, _, kind = job.partition(" ")
    model = workload(name, precision="fp32").model.eval()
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
    def in_runs(function: Callable, size: int, rows: Tensor) -> Tensor:
        first = function(rows[:size] if count > size else rows)
        if count <= size:
            return first.contiguous()
        out = first.new_empty(count, *first.shape[1:])
        out[:size] = first
        for start in range(size, count, size):
            out[start : start + size] = function(rows[start : start + size])
        return out

    images = pixels(kind, count)
    instance, group = torch.randn(2, count, 15, device=DEVICE)

    def theirs(function: Callable, size: int) -> Job:
        if call == "encode":
            return lambda: in_runs(function, size, images).chunk(2, dim=1)
        return lambda: in_runs(function, size, torch.cat([instance, group], dim=1))

    ours = {
        "encode": partial(model.encode, images),
        "decode": partial(model.decode, instance, group),
    }
    eager = encode if call == "encode" else decode
    # Freezing lets the compiler lay the weights out once, as it would for a deployed model.
    compiled = torch.compile(eager, fullgraph=True, dynamic=False, options={"freezing": True})
    ways, sizes = {"eager": eager, "compiled": compiled}, RUNS[: 1 if count == 1 else None]
    rivals = {f"{way} {size}": theirs(ways[way], size) for way in ways for size in sizes}
    with fastest_cudnn():
        for rival in rivals.values():
            torch.testing.assert_close(rival(), ours[call](), rtol=0, atol=1e-2)
        time = race({"ours": ours[call], **rivals}, 41 if count == 1 else 3)
    fastest = min(rivals, key=time.__getitem__)
    shown = {"ours": time["ours"]} | {w: min(time[f"{w} {size}"] for size in sizes) for w in ways}
    row(
        "Encoding and decoding, ms",
        {
            "call": f"{name} {job}",
            "images": str(count),
            **{way: f"{s * 1e3:.{3 if count == 1 else 0}f}" for way, s in shown.items()},
            "speed-up": f"{time[fastest] / time['ours']:.2f}x",
            "peak MB, ours / theirs": " / ".join(
                f"{peak_bytes(job) / 1e6:.2f}" for job in (ours[call], rivals[fastest])
            ),
        },
    )


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 64, 64)], ids=str)
def test_swap(shape: tuple[int, int, int], count: int, race: Callable, row: Callable) -> None:
    """A whole model, with the maps and the swapper that follow training, against its twins."""
    trainer = workload("default", precision="fp32", model={"snap": True}, shape=shape, steps=20)
    model = trainer.fit(progress=False)
    posers, donors = torch.rand(2, count, *shape, device=DEVICE)

    @torch.no_grad()
    def on_twins(core: Callable) -> Tensor:
        with ops.backend("torch"):
            return torch.cat(list(map(core, posers.split(50), donors[:, None].split(50))))

    compiled = torch.compile(model.to_swaps, dynamic=False, options={"freezing": True})
    jobs: dict[str, Job] = {
        "ours": partial(model.swap, posers, donors),
        "eager": partial(on_twins, model.to_swaps),
        "compiled": partial(on_twins, compiled),
    }
    with fastest_cudnn():
        torch.testing.assert_close(jobs["compiled"](), jobs["ours"](), rtol=0, atol=1e-2)
        time = race(jobs, 41 if count == 1 else 3)
    cells = {name: f"{seconds * 1e3:.2f}" for name, seconds in time.items()}
    gain = min(time["eager"], time["compiled"]) / time["ours"]
    images = f"{count} of {'x'.join(map(str, shape))}"
    row("Swapping, ms", {"images": images, **cells, "speed-up": f"{gain:.2f}x"})
