"""Other libraries that do the same work, where they are installed, and the command's start-up."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from benchmarks.baselines import AsListed
from benchmarks.measure import DEVICE
from benchmarks.test_ops import both_ways
from benchmarks.workloads import digits, workload
from groupdis import load_images, ops

TABLE = "Peers, ms"


def add(row: Callable, work: str, peer: str, time: dict[str, float]) -> None:
    cells = {
        name: f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"
        for name, seconds in time.items()
    }
    speed_up = f"{time['theirs'] / time['ours']:.2f}x"
    row(TABLE, {"work": work, "peer": peer, **cells, "speed-up": speed_up})


@pytest.mark.parametrize("shape", [(128, 30), (50_000, 24)], ids=str)
def test_pooling(shape: tuple[int, int], race: Callable, row: Callable) -> None:
    scatter = pytest.importorskip("torch_geometric.utils").scatter
    z, count = torch.randn(shape, device=DEVICE, requires_grad=True), shape[0] // 8
    groups = torch.randint(count, shape[:1], device=DEVICE)
    jobs = {
        "ours": both_ways(lambda z: ops.group_mean(z, groups, count), [z])[0],
        "theirs": both_ways(
            lambda z: scatter(z, groups, 0, count, "mean").index_select(0, groups), [z]
        )[0],
    }
    add(row, f"group mean of {shape[0]}x{shape[1]}", "PyG", race(jobs))


def test_adversarial_autoencoder(race: Callable, row: Callable) -> None:
    """pythae's model with the thesis's networks, under fused Adam. It has no pooling."""
    models = pytest.importorskip("pythae.models")
    from pythae.models import nn as bases
    from pythae.models.base.base_utils import ModelOutput

    listed = AsListed(digits()[0].images, 100, 2e-4)

    def part(base: type, layers: list[nn.Module], output: Callable) -> nn.Module:
        module = type("Part", (base,), {"forward": lambda _, x: ModelOutput(**output(x))})()
        module.layers = nn.ModuleList(layers)
        return module

    def posterior(x: torch.Tensor) -> dict:
        hidden = listed.trunk(x)
        return {"embedding": listed.mean(hidden), "log_covariance": listed.log_sigma(hidden)}

    model = models.Adversarial_AE(
        models.Adversarial_AE_Config(
            input_dim=(3, 28, 28), latent_dim=30, reconstruction_loss="bce"
        ),
        part(bases.BaseEncoder, [listed.trunk, listed.mean, listed.log_sigma], posterior),
        part(bases.BaseDecoder, [listed.decoder], lambda z: {"reconstruction": listed.decoder(z)}),
        part(bases.BaseDiscriminator, [listed.judge], lambda z: {"embedding": listed.judge(z)}),
    )
    parts = nn.ModuleList([model.encoder, model.decoder]), model.discriminator
    optimizers = [torch.optim.Adam(each.parameters(), 2e-4, fused=True) for each in parts]
    images = (listed.digits[:100] / 255).repeat(1, 3, 1, 1)

    def theirs() -> None:
        losses = model({"data": images})
        for optimizer, loss in zip(
            optimizers, (losses.autoencoder_loss, losses.discriminator_loss), strict=True
        ):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
        for optimizer in optimizers:
            optimizer.step()

    with workload("thesis", precision="fp32").running() as step:
        add(row, "AAE step, both in fp32", "pythae", race({"ours": step, "theirs": theirs}))


@pytest.mark.parametrize(("count", "side"), [(3000, 50), (100, 1500)])
def test_reading_a_folder(
    count: int,
    side: int,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    race: Callable,
    row: Callable,
) -> None:
    from torchvision import datasets, transforms

    (tmp_path / "data/a").mkdir(parents=True)
    noise = Image.merge("RGB", [Image.effect_noise((side // 10,) * 2, 50) for _ in "RGB"])
    picture = noise.resize((side, side))
    for number in range(count):
        picture.save(tmp_path / f"data/a/{number}.jpg")
    resized = transforms.Compose([transforms.Resize(48), transforms.PILToTensor()])
    monkeypatch.setenv("GROUPDIS_CACHE", str(tmp_path / "cache"))

    def ours() -> None:
        (tmp_path / "data/a/0.jpg").touch()  # voids the cache
        load_images(tmp_path / "data", size=48, progress=False)

    def theirs() -> None:
        folder = datasets.ImageFolder(tmp_path / "data", resized)
        list(
            torch.utils.data.DataLoader(
                folder,
                count // 16,
                num_workers=torch.get_num_threads(),
                multiprocessing_context="fork",
            )
        )

    time = race({"ours": ours, "theirs": theirs}, 3)
    add(row, f"first read of {count} JPEGs of {side}x{side}", "torchvision", time)


def test_start_up(race: Callable, row: Callable) -> None:
    commands = {
        "groupdis --help": ["-m", "groupdis", "--help"],
        "import torch": ["-c", "import torch"],
        "import groupdis.ops": ["-c", "import groupdis.ops"],
    }
    jobs = {
        name: lambda words=words: subprocess.check_output([sys.executable, *words])
        for name, words in commands.items()
    }
    row("Start-up, s", {name: f"{seconds:.2f}" for name, seconds in race(jobs, 3).items()})
