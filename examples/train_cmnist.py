"""Train a grouped adversarial autoencoder on coloured digits that come in groups of one colour."""

from groupdis import commands, ops, recipes
from groupdis.evaluation.colored import colored_grid, score_colored

LABELS = {
    "digit_from_instance": "digit from instance code (keep)",
    "color_r2_from_group": "colour R2 from group code (keep)",
    "digit_from_group": "digit from group code (leak)",
    "digit_chance": "  by always naming the commonest digit",
    "color_r2_from_instance": "colour R2 from instance code (leak)",
    "psnr": "reconstruction PSNR, dB",
    "swap_psnr": "swap PSNR, dB",
}


def main() -> None:
    parser = commands.mnist_parser(__doc__)
    parser.add_argument("--preset", choices=recipes.GROUP_PRESETS, default="default")
    options = parser.parse_args()

    train, test = commands.digits(options)
    run = commands.run_folder(options, "cmnist")
    trainer = recipes.group_aae(
        train.images, preset=options.preset, **commands.settings(options, run)
    )
    commands.fit(trainer, run, options.resume)
    if options.no_report:
        return

    with ops.backend(options.backend):
        print("Scoring on the test digits:")
        commands.report(run, score_colored(trainer.model, train, test), LABELS)
        colored_grid(trainer.model, test).save(run / "swap_grid.png")
    print(f"{run / 'swap_grid.png'} shows the top row's digits in the left column's colours.")


if __name__ == "__main__":
    with commands.plain_errors():
        main()
