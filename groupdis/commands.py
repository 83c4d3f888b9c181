"""What the command line and the example scripts share: flags, run folders and error reports.

Anything slow to import is imported where it is used, which keeps --help quick.
"""

import functools
import itertools
import json
import os
import signal
import sys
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
from groupdis._progress import say
from groupdis.methods import presets

if TYPE_CHECKING:
    from groupdis.data import Digits, ImageSet
    from groupdis.evaluation import Evaluation
    from groupdis.training import Trainer

PRESETS = tuple(presets("groups"))
POSITIVE = click.IntRange(min=1)


class _Path(click.Path):
    def convert(self, value: Any, *context: Any) -> Any:
        return super().convert(as_path(value), *context)  # a shell leaves --out=~/run as it is


PATH = _Path(path_type=Path)
_NOT_REMEMBERED = ("out", "resume", "device", "download", "no_report", "tensorboard")
_IN_SETTINGS = ("steps", "seed")  # a run's settings hold these, however it was started

device_option = click.option("--device", default="auto", help="cpu, cuda, ... [a GPU if present]")
TRAINING_OPTIONS = [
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
    click.option("--tensorboard", is_flag=True, help="Log to RUN/tensorboard."),
]


def options(*decorators: Callable) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add several options to a command, in this order."""
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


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

    def fit(self, trainer: "Trainer", validation: "ImageSet | None" = None) -> bool:
        """Train, and say whether this process should go on to report."""
        from groupdis import workflow
        from groupdis.training.trainer import claimed

        self.held.enter_context(claimed(self.out, self.resume))
        trainer.notes["options"] = self.flags
        leads = workflow.fit(trainer, self.out, self.resume, True, self.tensorboard, validation)
        return leads and not self.no_report


def training_command(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the training flags to a function that takes a `Job` and then its own options."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @plain_errors
        @functools.wraps(command)
        def start(**options: Any) -> None:
            from groupdis.training import runs
            from groupdis.training.trainer import claimed

            context = click.get_current_context()
            out = options["out"] = run_folder(options["out"], name, options["resume"])
            # A folder of several runs has no config of its own to resume.
            resumed = options["resume"] and (out / CONFIG).exists()
            saved, given = runs.remembered(out) if resumed else {}, given_flags()
            for option in context.command.params:
                if option.name in saved and option.name not in given:
                    options[option.name] = option.type_cast_value(context, saved[option.name])
            if options.get("download"):
                options["data"] = options["data"] or Path("data")
            kept = [p.name for p in context.command.params if isinstance(p, click.Option)]
            left_out = _NOT_REMEMBERED + _IN_SETTINGS
            flags = {n: options[n] for n in kept if n in options and n not in left_out}
            options["flags"] = json.loads(json.dumps(flags, default=os.path.abspath))
            options["held"] = ExitStack()
            job = Job(**{field.name: options.pop(field.name) for field in fields(Job)})
            with job.held, groupdis.ops.backend(job.backend):
                job.held.enter_context(claimed(out, resumed))
                command(job, **options)

        return options(*TRAINING_OPTIONS)(start)

    return decorate


def run_folder(out: Path | None, name: str, resume: bool) -> Path:
    """By default, the first free of runs/name, runs/name-2, ..., or to resume, the last."""
    from groupdis.training.ranks import Ranks

    def found() -> Path:
        folders = (Path("runs", name if i == 1 else f"{name}-{i}") for i in itertools.count(1))
        last = free = next(folders)
        while free.exists():
            last, free = free, next(folders)
        return last if resume else free

    return out or Ranks().from_leader(found)


def given_flags() -> dict[str, Any]:
    """Return the running command's parameters, but for those left to their defaults."""
    context = click.get_current_context()
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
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


def report(folder: Path, evaluation: "Evaluation", model: Any, images: "ImageSet | None") -> None:
    from groupdis import workflow

    workflow.write_report(folder, evaluation, model, images)
