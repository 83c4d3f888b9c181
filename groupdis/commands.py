"""What the example scripts share: their flags, their run folders and their error reports."""

import argparse
import itertools
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from groupdis import ops
from groupdis.data import Digits, load_mnist
from groupdis.training import Trainer, runs
from groupdis.training.settings import PRECISIONS


def mnist_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="use full MNIST from this torchvision root")
    add("--download", action="store_true", help="fetch MNIST into DIR (default: data) if missing")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: a new one under runs)")
    add("--steps", type=int, metavar="N", help="training steps (default: by preset and data)")
    add("--seed", type=int, default=0, metavar="S")
    add("--device", default="auto", metavar="D", help="cpu, cuda, ... (default: a GPU if present)")
    add("--precision", choices=PRECISIONS, default="auto", help="auto: bf16 where it is fast")
    add("--backend", choices=ops.BACKENDS, default="native", help="our kernels, or plain PyTorch")
    add("--resume", action="store_true", help="continue the run in --out, or the latest one")
    add("--no-report", action="store_true", help="skip evaluation and figures")
    return parser


def digits(options: argparse.Namespace) -> tuple[Digits, Digits]:
    root = options.data or (Path("data") if options.download else None)
    train, test = load_mnist(root, options.download)
    counts = f"{len(train.images):,} training and {len(test.images):,} test digits"
    if root:
        print(f"Using MNIST from {root}: {counts}.")
    else:
        print(
            f"Using the sample of MNIST shipped with groupdis: {counts}. --data DIR uses all of it."
        )
    return train, test


def settings(options: argparse.Namespace, run: Path) -> dict[str, Any]:
    """Return the fields of `Settings` that the flags set. A resumed run keeps its length."""
    given = {name: getattr(options, name) for name in ("seed", "device", "precision", "backend")}
    if options.steps is not None:
        given["steps"] = options.steps
    elif options.resume:
        given["steps"] = runs.read_config(run)["settings"]["steps"]
    return given


def run_folder(options: argparse.Namespace, name: str) -> Path:
    """Return --out, or the first free of runs/name, runs/name-2, ...; to resume, the last."""
    if options.out:
        return options.out
    folders = (Path("runs", name if i == 1 else f"{name}-{i}") for i in itertools.count(1))
    last = folder = next(folders)
    while folder.exists():
        last, folder = folder, next(folders)
    return last if options.resume else folder


def fit(trainer: Trainer, run: Path, resume: bool) -> None:
    kernels = (
        "native kernels"
        if ops.has_kernels(trainer.device) and trainer.settings.backend == "native"
        else "plain PyTorch"
    )
    precision = str(trainer.dtype).removeprefix("torch.")
    print(f"Training on {trainer.device} in {precision} with {kernels}, into {run}.")
    start = time.perf_counter()
    trainer.fit(run, resume)
    print(f"Reached step {trainer.steps_done:,} in {time.perf_counter() - start:.0f} s.")


def report(run: Path, scores: dict[str, float], labels: dict[str, str]) -> None:
    """Print the scores that have a label, and add all of them to the run's metrics."""
    width = max(map(len, labels.values()))
    for name, label in labels.items():
        print(f"  {label:<{width}}  {scores[name]:7.3f}")
    runs.write_scores(run, scores)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with a message, not a traceback, when the cause lies in what the user gave."""
    try:
        yield
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Add --resume to continue.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
