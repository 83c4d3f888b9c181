"""Train on DATA without each part of the default recipe in turn, and with other methods.

Every row has the same networks and sees as many images. It is scored on a fifth of the groups,
which it never saw. The swapper is left out, since that changes no code.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import click
import torch

import groupdis
from groupdis import commands, recipes
from groupdis.data import ImageSet

FOLDS = 5
TERMS = "instance_kl", "group_kl", "generator", "contrast", "spread", "discrepancy", "leak"
ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    **{f"no {term}": {"model": {"loss_weights": {term: 0}}} for term in TERMS},
    "no augmentation": {"augment": False},
    **{method: {"preset": method} for method in ("mlvae", "gvae", "dcodr")},
}
SHOWN = "psnr", "retrieval_map_group", "prior_distance_instance", "prior_distance_group"
Scores = dict[str, float]


def split(images: ImageSet, fold: int) -> tuple[ImageSet, ImageSet]:
    names, groups = images.require_groups().unique(return_inverse=True)
    if len(names) < 2 * FOLDS:
        raise ValueError(f"this needs {2 * FOLDS} groups, and {images.origin} has {len(names)}")
    places = torch.randperm(len(names), generator=torch.Generator().manual_seed(1))
    held = places[groups] % FOLDS == fold
    return images.subset(~held), images.subset(held)


def measured(
    name: str, train: ImageSet, test: ImageSet, steps: int | None, seed: int
) -> Iterator[tuple[str, Scores]]:
    """Yield the row `name` and, after the default's, one without each of its maps."""

    def scores(model: groupdis.models.Model) -> Scores:
        found = groupdis.evaluate(model, train, test, progress=False).as_json()
        kept = {k: v for k, v in found["scores"].items() if "_from_" in k or k in SHOWN}
        effects = {name: verdict["effect"] for name, verdict in found["verdicts"].items()}
        return kept | {name: effect for name, effect in effects.items() if effect is not None}

    usual = recipes.plan("aae", train)
    how: dict[str, Any] = {
        "steps": steps or usual.settings.steps,
        "batch_size": usual.source.batch_size,
        "augment": usual.choices["augment"][0] == "on",
        "seed": seed,
    } | ROWS[name]
    if "preset" not in how:
        how["model"] = how.get("model", {}) | {"fit_swapper": False}
    start = time.perf_counter()
    model = recipes.grouped(train, **how).fit(progress=False)
    yield name, {"seconds": time.perf_counter() - start} | scores(model)
    for part in model.maps if name == "default" else ():
        (without := copy.deepcopy(model)).maps[part].use(False)
        yield f"no {part}", scores(without)


@click.command(help=__doc__)
@click.argument("data", type=commands.PATH)
@click.option("--only", multiple=True, type=click.Choice(list(ROWS)), help="Repeat for more.")
@click.option("--image-size", type=commands.POSITIVE, help="Smaller images are quicker.")
@click.option("--steps", type=commands.POSITIVE)
@click.option(
    "--folds",
    type=click.IntRange(1, FOLDS),
    default=1,
    help="Average over so many runs, each with its own seed and held-out groups. [1]",
)
@commands.plain_errors
def main(
    data: Path, only: tuple[str, ...], image_size: int | None, steps: int | None, folds: int
) -> None:
    images, runs = groupdis.load_images(data, size=image_size), defaultdict(list)
    for name in only or ROWS:
        for fold in range(folds):
            for row, scores in measured(name, *split(images, fold), steps, fold):
                runs[row].append(scores)
    table = {
        row: {key: mean(run[key] for run in each if key in run) for key in each[0]}
        for row, each in runs.items()
    }
    commands.table("recipe", table)


if __name__ == "__main__":
    main()
