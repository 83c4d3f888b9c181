"""The `groupdis` command. Slow imports happen inside each command, which keeps --help quick."""

import re
import sys
from pathlib import Path
from typing import Any

import click

import groupdis
from groupdis import _files, commands
from groupdis._progress import say
from groupdis.commands import PATH, POSITIVE, device_option, options, plain_errors
from groupdis.methods import METHODS

run_argument = click.argument("run", type=PATH)
data_argument = click.argument("data", type=PATH)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace even a file that groupdis did not write."
)
_COLUMN_OPTIONS = [
    click.option("--path-column", metavar="NAME", help="A table's column of paths. [path]"),
    click.option("--group-column", metavar="NAME", help="The groups' column or array. [group]"),
]
_FACTOR_OPTIONS = [
    click.option(
        "--factor",
        multiple=True,
        metavar="NAME=KIND",
        help="Read a factor as classes or as numbers. Repeat for more. [by its values]",
    ),
    click.option(
        "--circular",
        multiple=True,
        metavar="NAME[=PERIOD]",
        help="A factor that is an angle, such as yaw or hour=24. Repeat for more. [period 360]",
    ),
]
_PREPARATION_OPTIONS = [
    click.option("--image-size", metavar="N|HxW", help="Resize to this. [up to 64 a side]"),
    click.option("--channels", type=POSITIVE, metavar="N", help="[1 if all images are grey]"),
    click.option(
        "--fit",
        type=click.Choice(["auto", "crop", "pad"]),
        help="For other proportions. [auto: crop, unless over a third would be lost]",
    ),
    click.option(
        "--bits", type=POSITIVE, metavar="N", help="In use in 16-bit files. [by the data]"
    ),
    click.option(
        "--background",
        type=click.Choice(["white", "black", "grey"]),
        help="Behind what is transparent. [one that the drawings show on]",
    ),
]
CHECK_FAILED = 3  # 1 is an error, and 2 a wrong flag


class _MethodChoice(click.Choice):
    """It reads the table when it is asked, since a user's script may add to it."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(METHODS)


def _switch(name: str, about: str) -> Any:
    """The flag alone means on."""
    values = click.Choice(["auto", "on", "off"])
    return click.option(name, type=values, is_flag=False, flag_value="on", help=about)


def _reading(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn flags into keywords of `train` and `load_images`."""

    def pairs(name: str, default: str) -> dict[str, str]:
        texts = (text if "=" in text else f"{text}={default}" for text in flags.pop(name, ()))
        return dict(text.rpartition("=")[::2] for text in texts)

    if size := flags.pop("image_size", None):
        if not re.fullmatch(r"\d+([x,]\d+)?", size.lower()):
            raise ValueError(f"--image-size must look like 64 or 96x84, got {size!r}")
        flags["image_size"] = [int(side) for side in re.findall(r"\d+", size)]
    named = {"kinds": pairs("factor", ""), "circular": pairs("circular", "360")}
    return flags | {name: given for name, given in named.items() if given}


def _load_for_use(run: Path, device: str = "cpu") -> Any:
    """Open a run whose codes the user is about to rely on."""
    from groupdis.training import results

    model = groupdis.load(run, device)
    results.warn_of_failed_verdicts(run)
    return model


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(groupdis.__version__)
def main() -> None:
    """Split images that come in groups into a group code and an instance code.

    DATA is a folder with a subfolder of images for each group, a CSV file with the columns `path`
    and `group`, or an .npz file with the arrays `images` (or `vectors`) and `groups`.
    """


@main.command()
@data_argument
@click.option(
    "--model",
    type=_MethodChoice(),
    help="Only aae keeps the codes apart. context, paper and vae need no groups. [aae]",
)
@options(*_PREPARATION_OPTIONS, *_COLUMN_OPTIONS, *_FACTOR_OPTIONS)
@click.option("--hold-out", type=click.Choice(["auto", "groups", "images", "none"]), help="[auto]")
@click.option("--instance-dims", type=POSITIVE, metavar="N", help="The instance code's size. [16]")
@click.option("--group-dims", type=POSITIVE, metavar="N", help="The group code's size. [16]")
@click.option("--latent", type=POSITIVE, metavar="N", help="The size of a single code. [32]")
@click.option("--beta", type=float, help="The KL's weight in mlvae, gvae, mean-vae and vae. [1]")
@click.option("--width", type=float, metavar="X", help="Scales the built-in networks. [1]")
@click.option("--encoder", metavar="NAME", help="A pretrained model of timm's, which stays frozen.")
@click.option("--train-encoder", is_flag=True, help="Let that model learn too.")
@click.option("--init", type=PATH, metavar="RUN", help="Start from this run's model.")
@click.option("--members", type=POSITIVE, metavar="N", help="Of each group in a batch. [8 in aae]")
@_switch("--augment", "Warp groups and mirror batches. [auto: with few images]")
@_switch("--flow", "Even out the instance code afterwards. [auto: if a stubborn leak is left]")
@options(*commands.TRAINING_OPTIONS)
@plain_errors
def train(data: Path, out: Path | None, resume: bool, no_report: bool, **_: Any) -> None:
    """Train on DATA, and write the run and its report."""
    flags = _reading(commands.given_flags())
    flags |= {"out": commands.run_folder(out, "groupdis", resume), "report": not no_report}
    flags.pop("no_report", None)
    groupdis.train(**flags)


def _require_output(out: Path, suffixes: tuple[str, ...], overwrite: bool, *inputs: Path) -> None:
    if out.suffix.lower() not in suffixes:
        raise ValueError(f"--out must end in {' or '.join(suffixes)}, got {out}")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"--out would overwrite the input {out}")
    _files.require_ours([] if overwrite else [out])
    out.parent.mkdir(parents=True, exist_ok=True)


@main.command()
@run_argument
@data_argument
@click.option("--out", type=PATH, required=True, help="An .npz or .csv file.")
@options(*_COLUMN_OPTIONS, overwrite_option, device_option)
@plain_errors
def encode(run: Path, data: Path, out: Path, overwrite: bool, device: str, **columns: Any) -> None:
    """Write the codes of each image in DATA, which needs no groups."""
    from groupdis import encoding

    _require_output(out, (".npz", ".csv"), overwrite, data)
    arrays = encoding.encode(_load_for_use(run, device), data, **columns)
    encoding.write_codes(out, arrays, overwrite)
    say(f"Wrote the codes of {len(arrays['paths']):,} images to {out}")


@main.command()
@run_argument
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, help="A .png or .jpg file.")
@options(overwrite_option, device_option)
@plain_errors
def swap(run: Path, images: tuple[Path, ...], out: Path, overwrite: bool, device: str) -> None:
    """Redraw each image as the group of each image."""
    _require_output(out, (".png", ".jpg", ".jpeg"), overwrite, *images)
    if len(images) > 64:
        raise ValueError(f"a grid takes at most 64 images, got {len(images)}")
    model = _load_for_use(run, device)
    if not isinstance(model, groupdis.models.GroupModel):
        raise ValueError(f"{run} holds a {type(model).__name__}, which has no group code to swap")
    if model.takes_vectors:
        raise ValueError(f"{run} takes vectors, which have no picture; use encode and decode")
    from groupdis.pictures import swap_grid

    batch = groupdis.load_images(images, like=model).floats()
    _files.write_picture(out, swap_grid(model, batch, batch), overwrite)
    say(f"{out} shows the top row's images, redrawn as the left column's groups.")


@main.command()
@run_argument
@data_argument
@click.option(
    "--out", type=PATH, metavar="DIR", help="[RUN, or RUN/evaluation-N if it has a report]"
)
@click.option(
    "--check", is_flag=True, help=f"Exit with {CHECK_FAILED} if a verdict fails, or none passes."
)
@options(*_COLUMN_OPTIONS, *_FACTOR_OPTIONS, overwrite_option, device_option)
@plain_errors
def evaluate(
    run: Path, data: Path, out: Path | None, check: bool, overwrite: bool, device: str, **flags: Any
) -> None:
    """Measure the leak in each direction on DATA, and write a report."""
    from groupdis import workflow
    from groupdis.data.folders import require_apart
    from groupdis.training import results

    model = groupdis.load(run, device)
    out = out or results.new_report_folder(run)
    with _files.locked(out):
        if _files.is_ours(out / _files.CONFIG) and not out.samefile(run):
            raise ValueError(f"{out} holds another run; choose another --out")
        require_apart(out, data)
        _files.require_ours([] if overwrite else results.report_files(out))
        images = groupdis.load_images(data, like=model, **_reading(flags))
        say("\n".join([f"Read {images.describe()}.", *images.details()]))
        found = groupdis.evaluate(model, images, run=run)
        workflow.write_report(out, found, model, found.tested, run=run, overwrite=overwrite)
    if check and not found.passed:
        sys.exit(CHECK_FAILED)


@main.command()
@run_argument
@click.option("--out", type=PATH, metavar="DIR", required=True, help="A folder for the two files.")
@overwrite_option
@plain_errors
def export(run: Path, out: Path, overwrite: bool) -> None:
    """Write the encoder and the decoder as ONNX files."""
    from groupdis.export import export_onnx

    model = _load_for_use(run)
    say("Wrote " + ", ".join(map(str, export_onnx(model, out, overwrite))))
    if model.preparation:
        say(f"They take images prepared as {model.preparation.describe()}.")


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
