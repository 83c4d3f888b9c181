"""What the command line and the example scripts share: flags, run folders and error reports.

Anything slow to import is imported where it is used, which keeps --help quick.
"""

import functools
import itertools
import json
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import groupdis
from groupdis._files import CONFIG, as_path

if TYPE_CHECKING:
    from groupdis.data import Digits, ImageSet
    from groupdis.evaluation import Evaluation
    from groupdis.training import Trainer

PRESETS = ("default", "thesis", "plain", "mlvae", "gvae", "mean-vae")
POSITIVE = click.IntRange(min=1)


class _Path(click.Path):
    def convert(self, value: Any, *context: Any) -> Any:
        return super().convert(as_path(value), *context)  # a shell leaves --out=~/run as it is


PATH = _Path(path_type=Path)
_NOT_REMEMBERED = ("out", "resume", "device", "download", "no_report", "tensorboard")
_IN_SETTINGS = ("steps", "seed")  # a run's settings hold these, however it was started

device_option = click.option("--device", default="auto", help="cpu, cuda, ... [a GPU if present]")
_TRAINING_OPTIONS = [
    click.option("--out", type=PATH, metavar="RUN", help="The run's folder. [a new one in runs]"),
    click.option("--steps", type=POSITIVE, metavar="N", help="Training steps. [by the data]"),
    click.option("--batch-size", type=POSITIVE, metavar="N", help="Over all ranks. [by recipe]"),
    click.option("--seed", default=0, metavar="S", help="Decides weights, batches and noise. [0]"),
    device_option,
    click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "bf16"]),
        default="auto",
        help="[auto: bf16 where it is fast]",
    ),
    click.option(
        "--backend",
        type=click.Choice(["native", "torch"]),
        default="native",
        help="Our kernels, or plain PyTorch. [native]",
    ),
    click.option("--resume", is_flag=True, help="Continue the run, with the flags it had."),
    click.option("--no-report", is_flag=True, help="Skip evaluation and figures."),
    click.option("--tensorboard", is_flag=True, help="Log the losses to RUN/tensorboard."),
]


def options(*decorators: Callable) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add several options to a command, in this order."""
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


def say(text: str) -> None:
    """Print on the first rank alone."""
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """End with a message, not a traceback, when the cause lies in what the user gave."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(
                f"Warning: {message}", err=True
            )
            try:
                command(**options)
            except BrokenPipeError:
                raise
            except (OSError, ValueError, FloatingPointError, ImportError, MemoryError) as error:
                raise click.ClickException(str(error) or "out of memory") from None
            except KeyboardInterrupt:
                advice = " Add --resume to continue." if "resume" in options else ""
                click.echo(f"Interrupted.{advice}", err=True)
                sys.exit(128 + signal.SIGINT)

    return guarded


@dataclass(frozen=True)
class Job:
    """The flags that every training command has, and what they ask for."""

    out: Path
    steps: int | None
    batch_size: int | None
    seed: int
    device: str
    precision: str
    backend: str
    resume: bool
    no_report: bool
    tensorboard: bool
    flags: dict[str, Any]  # saved with the run, for --resume
    held: ExitStack  # the locks of its runs, until the command ends

    @property
    def settings(self) -> dict[str, Any]:
        """Keywords for a recipe."""
        names = "steps", "batch_size", "seed", "device", "precision", "backend"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def within(self, name: str) -> "Job":
        """Return the job of one run among several, which resumes if it has begun."""
        out = self.out / name
        return replace(self, out=out, resume=self.resume and (out / CONFIG).exists())

    def fit(self, trainer: "Trainer") -> bool:
        """Train, and say whether this process should go on to report."""
        from groupdis.training.trainer import claimed

        self.held.enter_context(claimed(self.out, self.resume))
        trainer.notes["flags"] = self.flags
        say(f"{trainer.describe()}, into {self.out}.")
        start = time.perf_counter()
        writers: list[Any] = []
        with ExitStack() as stack:

            def log(step: int, losses: dict[str, float]) -> None:
                if not writers:  # only now is the folder known to be ours
                    from torch.utils.tensorboard import SummaryWriter

                    writer = SummaryWriter(self.out / "tensorboard", purge_step=step)
                    writers.append(stack.enter_context(writer))
                for name, value in losses.items():
                    writers[0].add_scalar(name, value, step)

            trainer.fit(self.out, self.resume, on_log=log if self.tensorboard else None)
        say(f"Reached step {trainer.steps_done:,} in {time.perf_counter() - start:.0f} s.")
        return trainer.ranks.leads and not self.no_report


def training_command(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the training flags to a function that takes a `Job` and then its own options.

    Without --out, the run goes into the first free of runs/name, runs/name-2, ...
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @plain_errors
        @functools.wraps(command)
        def start(**options: Any) -> None:
            from groupdis.training.ranks import Ranks
            from groupdis.training.trainer import claimed

            context = click.get_current_context()
            options |= Ranks().from_leader(lambda: _located(context, name))
            if options.get("download"):
                options["data"] = options["data"] or Path("data")
            kept = [p.name for p in context.command.params if isinstance(p, click.Option)]
            left_out = _NOT_REMEMBERED + _IN_SETTINGS
            flags = {n: options[n] for n in kept if n in options and n not in left_out}
            options["flags"] = json.loads(json.dumps(flags, default=os.path.abspath))
            options["held"] = ExitStack()
            job = Job(**{field.name: options.pop(field.name) for field in fields(Job)})
            with job.held, groupdis.ops.backend(job.backend):
                # A folder of several runs has no config of its own to resume.
                job.held.enter_context(claimed(job.out, job.resume and (job.out / CONFIG).exists()))
                command(job, **options)

        return options(*_TRAINING_OPTIONS)(start)

    return decorate


def _located(context: click.Context, name: str) -> dict[str, Any]:
    """Return the run's folder and, to resume it, its saved value of each flag not given now."""
    from groupdis.training import runs

    out, resume = context.params["out"], context.params["resume"]
    if out is None:
        folders = (Path("runs", name if i == 1 else f"{name}-{i}") for i in itertools.count(1))
        last = out = next(folders)
        while out.exists():
            last, out = out, next(folders)
        out = last if resume else out
    config = runs.read_config(out) if resume and (out / CONFIG).exists() else {}
    saved = {name: config["settings"][name] for name in _IN_SETTINGS if config}
    saved |= config.get("notes", {}).get("flags", {})
    return {"out": out} | {
        option.name: option.type_cast_value(context, saved[option.name])
        for option in context.command.params
        if option.name in saved
        if context.get_parameter_source(option.name) is ParameterSource.DEFAULT
    }


def mnist_options(command: Callable[..., None]) -> Callable[..., None]:
    fetch = click.option("--download", is_flag=True, help="Fetch MNIST into DIR, or into data.")
    root = click.option("--data", type=PATH, metavar="DIR", help="Full MNIST's torchvision root.")
    return root(fetch(command))


def digits(data: Path | None, download: bool) -> "tuple[Digits, Digits]":
    train, test = groupdis.data.load_mnist(data, download)
    counts = f"{len(train.images):,} training and {len(test.images):,} test digits"
    if data:
        say(f"Using MNIST from {data}: {counts}.")
    else:
        say(f"Using the sample of MNIST that groupdis ships: {counts}. --data DIR uses all of it.")
    return train, test


def table(title: str, rows: dict[str, dict[str, float]]) -> None:
    """Print the rows that have any scores, as Markdown."""
    if columns := list({name: None for cells in rows.values() for name in cells}):
        say(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name, cells in rows.items():
        if cells:
            shown = (f"{cells[column]:.4g}" if column in cells else "" for column in columns)
            say(f"| {name} | {' | '.join(shown)} |")


def report(
    folder: Path,
    evaluation: "Evaluation",
    model: Any,
    images: "ImageSet | None",
    run: Path | None = None,
    overwrite: bool = False,
) -> None:
    say(groupdis.evaluation.summary(evaluation))
    page = groupdis.evaluation.write_report(folder, evaluation, model, images, run, overwrite)
    say(f"The report is {page}")
