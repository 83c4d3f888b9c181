"""Train a grouped adversarial autoencoder on digits that share a colour, a class or a writer."""

from pathlib import Path

import click

from groupdis import commands, evaluate, recipes
from groupdis.data.mnist import load_writers
from groupdis.evaluation import digits


@click.command(help=__doc__)
@commands.mnist_options
@click.option("--preset", type=click.Choice(commands.PRESETS), default="default")
@click.option("--group-by", type=click.Choice(["color", "digit", "writer"]), default="color")
@commands.training_command("cmnist")
def main(job: commands.Job, data: Path | None, download: bool, preset: str, group_by: str) -> None:
    train, test = commands.digits(data, download)
    if group_by == "writer":
        fitted, shown = map(digits.by_writer, (train, test), load_writers(data, download))
    else:
        fitted = digits.by_digit(train)
        shown = digits.by_digit(test) if group_by == "digit" else digits.colored(test, seed=1)
    # Images without groups are grouped by colouring them.
    images = train.images if group_by == "color" else fitted
    trainer = recipes.grouped(images, preset=preset, **job.settings)
    if not job.fit(trainer, shown):
        return
    if group_by == "writer":
        found = evaluate(trainer.model, fitted, shown)
    else:
        scorer = digits.evaluate_colored if group_by == "color" else digits.evaluate_by_digit
        found = scorer(trainer.model, train, test)
    commands.report(job.out, found, trainer.model, shown)
    print(f"{job.out / 'swap_grid.png'} shows the top row's images in the left column's groups.")


if __name__ == "__main__":
    main()
