"""The `groupdis` command. Slow imports happen inside each command, which keeps --help quick."""

import re
import sys
from pathlib import Path
from typing import Any

import click

import groupdis
from groupdis import commands
from groupdis.commands import PATH, POSITIVE, Job, device_option, plain_errors, say

run_argument = click.argument("run", type=PATH)
data_argument = click.argument("data", type=PATH)
circular_option = click.option(
    "--circular",
    multiple=True,
    metavar="NAME[=PERIOD]",
    help="A factor that is an angle, such as yaw or hour=24. Repeat for more. [period 360]",
)
CHECK_FAILED = 3  # 1 is an error, and 2 a wrong flag


def _periods(circular: tuple[str, ...]) -> dict[str, Any]:
    parts = (text.rpartition("=") if "=" in text else (text, "", "360") for text in circular)
    return {name: period for name, _, period in parts}


def _load_for_use(run: Path, device: str = "cpu") -> Any:
    """Open a run whose codes the user is about to rely on."""
    from groupdis.training import runs

    model = runs.load(run, device)
    runs.warn_of_failed_verdicts(run)
    return model


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(groupdis.__version__)
def main() -> None:
    """Split images that come in groups into a group code and an instance code.

    DATA is a folder with a subfolder of images for each group, a CSV file with the columns `path`
    and `group`, or an .npz file with the arrays `images` and `groups`.
    """


@main.command()
@data_argument
@click.option(
    "--model",
    type=click.Choice(["aae", *commands.PRESETS[1:], "context"]),
    default="aae",
    help="Only aae keeps the codes apart. context needs no groups. [aae]",
)
@click.option("--image-size", metavar="N|HxW", help="Crop and resize to this. [up to 64 a side]")
@click.option("--channels", type=int, metavar="1|3", help="[1 if all images are grey]")
@click.option("--instance-dims", type=POSITIVE, metavar="N", help="The instance code's size. [16]")
@click.option("--group-dims", type=POSITIVE, metavar="N", help="The group code's size. [16]")
@click.option("--latent", type=POSITIVE, metavar="N", help="The context VAE's code size. [32]")
@click.option("--beta", type=float, help="The KL's weight in mlvae, gvae and mean-vae. [1]")
@circular_option
@commands.training_command("groupdis")
def train(
    job: Job,
    data: Path,
    model: str,
    image_size: str | None,
    channels: int | None,
    circular: tuple[str, ...],
    **given: float,
) -> None:
    """Train on DATA, and write the run and its report."""
    from groupdis import workflow

    arguments = {name: value for name, value in given.items() if value is not None}
    taken = ["latent"] if model == "context" else ["instance_dims", "group_dims"]
    for name in arguments.keys() - {*taken, *["beta"] * model.endswith("vae")}:
        raise ValueError(f"--{name.replace('_', '-')} does not apply to --model {model}")
    if image_size and not re.fullmatch(r"\d+([x,]\d+)?", image_size.lower()):
        raise ValueError(f"--image-size must look like 64 or 96x84, got {image_size!r}")
    sides = [int(side) for side in re.findall(r"\d+", image_size or "")]
    images = groupdis.load_images(
        data, size=(sides * 2)[:2] or None, channels=channels, circular=_periods(circular)
    )
    trainer, training, validation = workflow.prepare(images, model, arguments, **job.settings)
    say(f"Read {images.describe()}. Held out: {validation.describe(briefly=True)}.")
    say(f"Network: {trainer.model.describe()}.")
    if job.fit(trainer):
        found = groupdis.evaluate(trainer.model, training, validation)
        commands.report(job.out, found, trainer.model, validation or training)


def _require_output(out: Path, suffixes: tuple[str, ...], *inputs: Path) -> None:
    if out.suffix.lower() not in suffixes:
        raise ValueError(f"--out must end in {' or '.join(suffixes)}, got {out}")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"--out would overwrite the input {out}")
    out.parent.mkdir(parents=True, exist_ok=True)


@main.command()
@run_argument
@data_argument
@click.option("--out", type=PATH, required=True, help="An .npz or .csv file.")
@device_option
@plain_errors
def encode(run: Path, data: Path, out: Path, device: str) -> None:
    """Write the codes of each image in DATA, which needs no groups."""
    from groupdis import workflow

    _require_output(out, (".npz", ".csv"), data)
    arrays = workflow.encode(_load_for_use(run, device), data)
    workflow.write_codes(out, arrays)
    say(f"Wrote the codes of {len(arrays['paths']):,} images to {out}")


@main.command()
@run_argument
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, help="A .png or .jpg file.")
@device_option
@plain_errors
def swap(run: Path, images: tuple[Path, ...], out: Path, device: str) -> None:
    """Decode each image's instance code with each one's group code."""
    _require_output(out, (".png", ".jpg", ".jpeg"), *images)
    if len(images) > 64:
        raise ValueError(f"a grid takes at most 64 images, got {len(images)}")
    model = _load_for_use(run, device)
    if not isinstance(model, groupdis.models.GroupModel):
        raise ValueError(f"{run} holds a {type(model).__name__}, which has no group code to swap")
    from groupdis.pictures import swap_grid

    batch = groupdis.data.as_image_set(images, model.image_shape).images() / 255
    swap_grid(model, batch, batch).save(out)
    say(f"{out} shows the top row's instance codes with the left column's group codes.")


@main.command()
@run_argument
@data_argument
@click.option(
    "--out", type=PATH, metavar="DIR", help="[RUN, or RUN/evaluation-N if it has a report]"
)
@circular_option
@click.option(
    "--check", is_flag=True, help=f"Exit with {CHECK_FAILED} if a verdict fails, or none passes."
)
@device_option
@plain_errors
def evaluate(
    run: Path, data: Path, out: Path | None, circular: tuple[str, ...], check: bool, device: str
) -> None:
    """Measure the leak in each direction on DATA, and write a report."""
    from groupdis.training import runs

    model = groupdis.load(run, device)
    if out is None:
        out = runs.new_report_folder(run)
    elif (out / runs.CONFIG).exists() and not out.samefile(run):
        raise ValueError(f"{out} holds another run; choose another --out")
    channels, *size = model.image_shape
    images = groupdis.load_images(data, size=size, channels=channels, circular=_periods(circular))
    out.mkdir(parents=True, exist_ok=True)
    found = groupdis.evaluate(model, images, run=run)
    commands.report(out, found, model, found.tested, run)
    if check and not found.passed:
        sys.exit(CHECK_FAILED)


@main.command()
@run_argument
@click.option("--out", type=PATH, metavar="DIR", required=True, help="A folder for the two files.")
@plain_errors
def export(run: Path, out: Path) -> None:
    """Write the encoder and the decoder as ONNX files."""
    from groupdis.export import export_onnx

    say("Wrote " + " and ".join(map(str, export_onnx(_load_for_use(run), out))))


@main.command()
@plain_errors
def doctor() -> None:
    """Describe the build and the devices, and check each kernel."""
    from groupdis import doctor

    say(doctor.describe())
    checks = list(doctor.check())
    say("\n".join(line for line, _ in checks))
    if failed := sum(not passed for _, passed in checks):
        raise ValueError(f"{failed} of {len(checks)} checks failed")
    say("Every kernel agrees with its plain PyTorch twin.")
