"""The context VAE paper's experiments: linear probes by latent size, embeddings and orbits.

Every network is the same and makes the same number of steps. UMAP is included if it is installed:
pip install ".[umap]". With --resume, finished models are reused.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from sklearn.decomposition import PCA

from groupdis import Trainer, commands, ops, recipes
from groupdis.evaluation import context, plots
from groupdis.evaluation.probes import Labelled, linear_probe
from groupdis.training import runs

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


def main() -> None:
    parser = commands.mnist_parser(__doc__)
    parser.add_argument("--latents", type=int, nargs="+", default=[2, 8, 32], metavar="N")
    parser.set_defaults(steps=1500)
    options = parser.parse_args()
    train, test = commands.digits(options)
    out = commands.run_folder(options, "context-experiments")
    methods = projections(options.seed)
    pixels = [(part.images / 255).flatten(1).numpy() for part in (train, test)]
    one_of_each = test.one_of_each()

    scores: dict[str, dict[int, dict[str, float]]] = {}
    for latent in options.latents:
        codes, paths = {}, {}
        for name, title, recipe, arguments in NETWORKS:
            run = out / f"{name}-{latent}"
            trainer = recipe(
                train.images,
                model={"latent": latent, **arguments},
                **commands.settings(options, run),
            )
            commands.fit(trainer, run, options.resume and run.exists())
            if options.no_report:
                continue
            with ops.backend(options.backend):
                scores.setdefault(title, {})[latent] = context.score_code(
                    trainer.model, train, test
                )
                codes[title] = trainer.model.encode(test.images[:SHOWN])
                paths[title] = context.orbits(trainer.model, test.images[one_of_each])
                if name in ("context", "paper"):
                    context.transition_grid(trainer.model, test.images[:5]).save(
                        run / "transitions.png"
                    )
        if options.no_report:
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
        plots.embeddings(codes, test.labels[:SHOWN]).savefig(out / f"embeddings-{latent}.png")
        plots.orbit_paths(paths, test.labels[one_of_each], 3).savefig(out / f"orbits-{latent}.png")
        runs.write_json(out / "scores.json", scores)

    for measure, digits in [("linear_probe", 3), ("psnr", 1), ("orbit_turn", 1)] if scores else []:
        print(f"\n| {measure} |", " | ".join(map(str, options.latents)), "|")
        print("|---" * (1 + len(options.latents)) + "|")
        for title, by_size in scores.items():
            if cells := [f"{s[measure]:.{digits}f}" for s in by_size.values() if measure in s]:
                print(f"| {title} |", " | ".join(cells), "|")
    print(f"\nModels and figures are in {out}.")


if __name__ == "__main__":
    with commands.plain_errors():
        main()
