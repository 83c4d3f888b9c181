"""The thesis's experiments: its questions Q1 to Q4, those it leaves open, and other methods.

A model makes 2,000 steps, or 5,000 if it is a VAE, which needs them to find hue. --resume reuses
finished ones.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from groupdis import commands, recipes
from groupdis._files import signed_json, write_files, write_picture
from groupdis.data import ImageSet
from groupdis.evaluation import digits, plots, write_report
from groupdis.models import GroupModel

# By folder: the preset, the model's arguments, and what a group's members share.
MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "default": ("default", {}, "color"),
    "thesis": ("thesis", {}, "color"),
    "thesis-before": ("thesis", {"regularize": "before"}, "color"),
    "plain": ("plain", {}, "color"),
    "mean-vae": ("mean-vae", {}, "color"),
    "mean-vae-beta-4": ("mean-vae", {"beta": 4}, "color"),
    "mlvae": ("mlvae", {}, "color"),
    "gvae": ("gvae", {}, "color"),
    "default-by-digit": ("default", {}, "digit"),
    "thesis-by-digit": ("thesis", {}, "digit"),
    "mlvae-by-digit": ("mlvae", {}, "digit"),
}
Curve = tuple[list[int], list[float]]


def learning_curve(
    reader: nn.Module, dims: int, inputs: list[Tensor], labels: list[Tensor], **how: float
) -> Curve:
    """Train `reader` and listing 5.6's classifier on the first inputs, and test on the second."""
    drop, steps = nn.Dropout(how["dropout"]), int(how["steps"])
    layers = nn.Linear(dims, 256), drop, nn.Linear(256, 256), nn.Tanh(), drop, nn.Linear(256, 10)
    whole = nn.Sequential(reader, *layers).to(labels[0].device)
    optimizer = torch.optim.Adam(whole.parameters(), how["rate"], fused=True)
    curve: Curve = [], []
    for step in range(1, steps + 1):
        rows = torch.randint(len(labels[0]), (100,))
        optimizer.zero_grad()
        F.cross_entropy(whole.train()(inputs[0][rows]), labels[0][rows]).backward()
        optimizer.step()
        if step % max(1, steps // 10) == 0:
            with torch.no_grad():
                answers = torch.cat([whole.eval()(run).argmax(1) for run in inputs[1].split(1000)])
            curve[0].append(step)
            curve[1].append((answers == labels[1]).float().mean().item())
    return curve


class FreshEncoder(nn.Module):
    """The posterior means of a model that has not been trained."""

    def __init__(self, like: GroupModel) -> None:
        super().__init__()
        self.encoder, self.dims = type(like)(**like.arguments).encoder, sum(like.dims)

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images / 255)[:, : self.dims]


def questions(model: GroupModel, sets: list[ImageSet], **how: float) -> dict[str, Curve]:
    labels = [part.factors["digit"].to(model.device) for part in sets]
    images = [part.images().to(model.device) for part in sets]
    codes = [model.encode(part) for part in images]
    frozen = {
        "Q2, whole latent": [torch.cat(both, dim=1) for both in codes],
        "Q3, instance code": [both.instance for both in codes],
        "Q4, group code": [both.group for both in codes],
    }
    fresh = FreshEncoder(model)
    return {
        "Q1, fresh encoder": learning_curve(fresh, fresh.dims, images, labels, rate=3e-4, **how)
    } | {
        name: learning_curve(nn.Identity(), inputs[0].shape[1], inputs, labels, rate=1e-3, **how)
        for name, inputs in frozen.items()
    }


@click.command(help=__doc__)
@commands.mnist_options
@click.option("--only", type=click.Choice(list(MODELS)), multiple=True, help="[all]")
@commands.training_command("thesis-experiments")
def main(job: commands.Job, data: Path | None, download: bool, only: tuple[str, ...]) -> None:
    train, test = commands.digits(data, download)
    colored = [digits.colored(train, 0), digits.colored(test, 1)]
    tables: dict[str, dict[str, dict[str, float]]] = {"color": {}, "digit": {}, "questions": {}}
    curves = {}
    for name in only or MODELS:
        preset, arguments, shared = MODELS[name]
        steps = job.steps or (5000 if preset.endswith("vae") else 2000)
        part, start = replace(job.within(name), steps=steps), time.perf_counter()
        images = train.images if shared == "color" else digits.by_digit(train)
        trainer = recipes.grouped(images, preset=preset, model=arguments, **part.settings)
        if not part.fit(trainer):
            continue
        cost = {"steps": steps, "minutes": (time.perf_counter() - start) / 60}
        scorer = digits.evaluate_colored if shared == "color" else digits.evaluate_by_digit
        found = scorer(trainer.model, train, test)
        shown = colored[1] if shared == "color" else digits.by_digit(test)
        write_report(part.out, found, trainer.model, shown)
        scores = found.as_json()["scores"]
        words = "_from_", "psnr", "survives", "shows"
        tables[shared][name] = cost | {
            key: scores[key] for word in words for key in scores if word in key
        }
        for dropout in (0.0, 0.5) if name in ("default", "thesis") else ():
            torch.manual_seed(job.seed)
            title = f"{name}, dropout {dropout}"
            curves[title] = questions(trainer.model, colored, steps=steps, dropout=dropout)
            tables["questions"][title] = {q: curve[1][-1] for q, curve in curves[title].items()}
            write_picture(job.out / "learning_curves.png", plots.curves(dict(curves)), dpi=110)  # type: ignore[arg-type]
        write_files({job.out / "scores.json": signed_json(tables | {"curves": curves})})
    for title, rows in tables.items():
        commands.table(title, rows)
    commands.say(f"\nModels, reports and learning curves are in {job.out}.")


if __name__ == "__main__":
    main()
