"""The context VAE paper's experiments: linear probes by latent size, embeddings and orbits.

Every network is the same and makes the same number of steps. UMAP is included if it is installed:
pip install ".[umap]". With --resume, finished models are reused.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import torch
from sklearn.decomposition import PCA

from groupdis import Trainer, commands, recipes
from groupdis._files import signed_json, write_files, write_picture
from groupdis.evaluation import context, plots
from groupdis.evaluation.probes import Labelled, linear_probe

# A folder's name, a title, the recipe, and the model's arguments.
NETWORKS: list[tuple[str, str, Callable[..., Trainer], dict]] = [
    ("context", "context VAE", recipes.context_vae, {}),
    ("paper", "context VAE, paper", partial(recipes.context_vae, preset="paper"), {}),
    ("vae", "VAE", recipes.vae, {}),
    ("beta", "beta-VAE, 4", recipes.vae, {"beta": 4}),
    ("mixture", "mixture VAE, 10", recipes.vae, {"components": 10}),
    ("augmented", "VAE, augmented", partial(recipes.vae, augmented=True), {}),
]
SHOWN = 3000  # test digits in each plot


def projections(seed: int) -> dict[str, Callable[..., Any]]:
    methods: dict[str, Callable[..., Any]] = {"PCA": partial(PCA, random_state=seed)}
    if find_spec("umap"):
        from umap import UMAP

        methods["UMAP"] = UMAP  # unseeded, because a seed confines it to one thread
    else:
        print('UMAP is left out; pip install ".[umap]" adds it.')
    return methods


@click.command(help=__doc__)
@commands.mnist_options
@click.option("--latent", "latents", type=commands.POSITIVE, multiple=True, default=[2, 8, 32])
@commands.training_command("context-experiments")
def main(job: commands.Job, data: Path | None, download: bool, latents: tuple[int, ...]) -> None:
    train, test = commands.digits(data, download)
    methods = projections(job.seed)
    pixels = [(part.images / 255).flatten(1).numpy() for part in (train, test)]
    one_of_each = test.one_of_each()

    scores: dict[str, dict[int, dict[str, float]]] = {}
    for latent in latents:
        codes, paths = {}, {}
        for name, title, recipe, arguments in NETWORKS:
            part = replace(job.within(f"{name}-{latent}"), steps=job.steps or 1500)
            trainer = recipe(train.images, model={"latent": latent, **arguments}, **part.settings)
            if not part.fit(trainer):
                continue
            scores.setdefault(title, {})[latent] = context.score_code(trainer.model, train, test)
            codes[title] = trainer.model.encode(test.images[:SHOWN])
            paths[title] = context.orbits(trainer.model, test.images[one_of_each])
            if name in ("context", "paper"):
                moves = context.transition_grid(trainer.model, test.images[:5] / 255)
                write_picture(part.out / "transitions.png", moves)
        if not codes:
            continue
        for title, method in methods.items():
            fitted = method(n_components=latent)
            projected = [
                torch.tensor(fitted.fit_transform(pixels[0])),
                torch.tensor(fitted.transform(pixels[1])),
            ]
            accuracy = linear_probe(*map(Labelled, projected, (train.labels, test.labels)))
            scores.setdefault(title, {})[latent] = {"linear_probe": accuracy}
            codes[title] = projected[1][:SHOWN]
        figures = {
            "embeddings": plots.embeddings(codes, test.labels[:SHOWN]),
            "orbits": plots.orbit_paths(paths, test.labels[one_of_each], 3),
        }
        for name, figure in figures.items():
            write_picture(job.out / f"{name}-{latent}.png", figure)
        write_files({job.out / "scores.json": signed_json(scores)})

    for measure in ("linear_probe", "psnr", "orbit_turn"):
        rows = {
            title: {
                str(size): found[measure] for size, found in by_size.items() if measure in found
            }
            for title, by_size in scores.items()
        }
        commands.table(measure, rows)
    commands.say(f"\nModels and figures are in {job.out}.")


if __name__ == "__main__":
    main()
