"""Train a context-augmented VAE on digits that are shifted, scaled and turned."""

from groupdis import commands, ops, recipes
from groupdis.evaluation import context, plots

LABELS = {
    "linear_probe": "digit from the code, linear probe",
    "psnr": "reconstruction PSNR, dB",
    "transition_psnr": "decode(transition(encode(x), a)), dB",
    "reencoded_psnr": "decode(encode(a(x))), dB",
}


def main() -> None:
    parser = commands.mnist_parser(__doc__)
    parser.add_argument("--preset", choices=recipes.CONTEXT_PRESETS, default="default")
    parser.add_argument("--latent", type=int, default=32, metavar="N", help="the code's size")
    options = parser.parse_args()

    train, test = commands.digits(options)
    run = commands.run_folder(options, "context")
    trainer = recipes.context_vae(
        train.images,
        preset=options.preset,
        model={"latent": options.latent},
        **commands.settings(options, run),
    )
    commands.fit(trainer, run, options.resume)
    if options.no_report:
        return

    model = trainer.model
    with ops.backend(options.backend):
        print("Scoring on the test digits:")
        scores = context.score_code(model, train, test) | context.score_transitions(
            model, test.images
        )
        commands.report(run, scores, LABELS)
        context.transition_grid(model, test.images[:5]).save(run / "transitions.png")
        plots.embeddings({"test digits": model.encode(test.images)}, test.labels).savefig(
            run / "embedding.png"
        )
    print(f"{run / 'transitions.png'} shows each true action above its decoded transition.")


if __name__ == "__main__":
    with commands.plain_errors():
        main()
