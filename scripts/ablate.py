"""Train on DATA without each part of the default recipe in turn, and with other methods.

Every row has the same networks and sees as many images. It is scored on groups that are held out of
DATA, with the swapper left out, since that changes no code.
"""

import copy
import time
from pathlib import Path
from typing import Any

import click

import groupdis
from groupdis import commands, recipes

TERMS = "instance_kl", "group_kl", "generator", "contrast", "spread", "discrepancy", "leak"
ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    **{f"no {term}": {"model": {"loss_weights": {term: 0}}} for term in TERMS},
    "no augmentation": {"augment": False},
    **{method: {"preset": method} for method in ("mlvae", "gvae", "dcodr")},
}


@click.command(help=__doc__)
@click.argument("data", type=commands.PATH)
@click.option("--only", multiple=True, type=click.Choice(list(ROWS)), help="Repeat for more.")
@click.option("--steps", type=click.IntRange(1))
@click.option("--seed", type=int, default=0)
@commands.plain_errors
def main(data: Path, only: tuple[str, ...], steps: int | None, seed: int) -> None:
    train, test = groupdis.load_images(data).split(by="groups")
    usual, table = recipes.plan("aae", train), {}
    alike: dict[str, Any] = {
        "steps": steps or usual.settings.steps,
        "batch_size": usual.source.batch_size,
        "augment": usual.choices["augment"][0] == "on",
        "seed": seed,
    }

    def scores(model: groupdis.models.Model) -> dict[str, float]:
        found = groupdis.evaluate(model, train, test, progress=False).scores
        shown = ("psnr", "retrieval_map_group")
        return {name: score for name, score in found.items() if "_from_" in name or name in shown}

    for name in only or ROWS:
        how, start = alike | ROWS[name], time.perf_counter()
        if "preset" not in how:
            how["model"] = how.get("model", {}) | {"fit_swapper": False}
        model = recipes.grouped(train, **how).fit(progress=False)
        table[name] = {"seconds": time.perf_counter() - start} | scores(model)
        for part in model.maps if name == "default" else ():
            if model.maps[part].in_use:
                (without := copy.deepcopy(model)).maps[part].use(False)
                table[f"no {part}"] = scores(without)
    commands.table("recipe", table)


if __name__ == "__main__":
    main()
