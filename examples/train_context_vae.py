"""Train a context-augmented VAE on digits that are shifted, scaled and turned."""

from pathlib import Path

import click

from groupdis import commands, evaluate, load_images, recipes
from groupdis.evaluation import context


@click.command(help=__doc__)
@commands.mnist_options
@click.option("--preset", type=click.Choice(["default", "paper"]), default="default")
@click.option("--latent", type=commands.POSITIVE, default=32, metavar="N", help="The code's size.")
@commands.training_command("context")
def main(job: commands.Job, data: Path | None, download: bool, preset: str, latent: int) -> None:
    train, test = commands.digits(data, download)
    trainer = recipes.context_vae(
        train.images, preset=preset, model={"latent": latent}, **job.settings
    )
    if not job.fit(trainer):
        return
    fitted, shown = (
        load_images(part.images, factors={"digit": part.labels}) for part in (train, test)
    )
    found = evaluate(trainer.model, fitted, shown)
    found.scores["linear_probe"] = found.readings[0].scores["z"]["linear"]
    found.scores |= context.score_transitions(trainer.model, test.images)
    commands.report(job.out, found, trainer.model, shown)
    print(f"{job.out / 'transitions.png'} shows each true action above its decoded transition.")


if __name__ == "__main__":
    main()
