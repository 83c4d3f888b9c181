"""The run folder: JSON and safetensors only, so opening one executes nothing from it."""

import itertools
import json
import warnings
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from groupdis._files import write_atomically
from groupdis.models import MODELS, Model
from groupdis.training.settings import FREE_ON_RESUME, resolve_device

FORMAT = 1
CONFIG, METRICS, REPORT = "config.json", "metrics.json", "report.html"
WEIGHTS, STATE, SEEN = "model.safetensors", "state.safetensors", "seen.safetensors"
_LATER = "evaluation-"  # and a number: the folders of further reports


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def read_metrics(run: Path) -> dict:
    """They can all be made again, so a missing or damaged file counts as empty."""
    try:
        return dict(json.loads((run / METRICS).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def new_report_folder(run: Path) -> Path:
    """Return `run` if it has no report, and otherwise a free folder inside it."""
    folders = (run / f"{_LATER}{i}" if i else run for i in itertools.count())
    return next(folder for folder in folders if not (folder / REPORT).exists())


def warn_of_failed_verdicts(run: Path | str) -> None:
    """Warn of each direction that any evaluation in the run's folder failed for these weights."""
    run, failed = Path(run), {}
    losses = read_metrics(run).get("losses")
    for folder in [run, *sorted(run.glob(f"{_LATER}*/"))]:
        metrics = read_metrics(folder)
        verdicts = metrics.get("verdicts")
        # A resumed run has more losses than the evaluations that came before.
        if isinstance(verdicts, dict) and metrics.get("losses") == losses:
            for direction, found in verdicts.items():
                if isinstance(found, dict) and found.get("result") == "fail":
                    failed[direction] = f"{found.get('reason', '')} See {folder / REPORT}"
    for reason in failed.values():
        warnings.warn(f"{run} failed its evaluation. {reason}", stacklevel=3)


def write_losses(run: Path, losses: dict[str, list[float]]) -> None:
    """Scores and the report describe earlier weights, so they go."""
    (run / REPORT).unlink(missing_ok=True)
    write_json(run / METRICS, {"losses": losses})


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain, {"crc32": _checksum(plain)} | notes))


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Did the run stop before its first checkpoint?")
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            expected = (file.metadata() or {}).get("crc32")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if expected not in (None, _checksum(tensors)):
        raise ValueError(f"{path} is damaged: its checksum is wrong")
    return tensors


def read_seen(run: Path) -> Tensor:
    """Return the checksums of the images that the run was trained on."""
    return read_tensors(run / SEEN)["checksums"]


def read_config(run: Path) -> dict:
    path = run / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{run} is not a groupdis run: it has no {CONFIG}")
    try:
        config = json.loads(path.read_bytes())
        newer = config["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if newer:
        raise ValueError(
            f"{run} has format {config['format']} but groupdis reads up to {FORMAT}; upgrade it"
        )
    if not {"model", "arguments", "batch_size", "data", "settings"} <= config.keys():
        raise ValueError(f"{path} is damaged: it holds only {list(config)}")
    return config


def require_unused(run: Path) -> None:
    if any((run / name).exists() for name in (METRICS, REPORT)) and not (run / CONFIG).exists():
        raise FileExistsError(f"{run} already holds a report; choose another folder")
    if run.is_file():
        raise FileExistsError(f"{run} is a file, but a run needs a folder")
    if any((run / name).exists() for name in (CONFIG, WEIGHTS, STATE)):
        raise FileExistsError(f"{run} already holds a run; resume it or choose another folder")


def begin(run: Path, config: dict, resume: bool) -> dict[str, Tensor] | None:
    """Write the run's config, and return the state to continue from, if any."""
    config = {"format": FORMAT} | config
    state = None
    if resume:
        before, now = _fixed(read_config(run)), _fixed(json.loads(json.dumps(config)))
        # Other data often changes the defaults, and another batch changes the data's digest.
        if changed := [name for name, value in now.items() if before.get(name) != value]:
            reasons = [
                "it was trained on other data, or other batches of it"
                if name == "data"
                else f"its {name} was {before.get(name)} and is now {now[name]}"
                for name in changed[:2]
            ]
            raise ValueError(f"cannot resume {run}: {'; '.join(reasons)}")
        # With neither file, the run was killed before its first checkpoint.
        if (run / STATE).exists() or (run / WEIGHTS).exists():
            state = read_tensors(run / STATE)
            if (done := int(state["steps_done"])) > (steps := config["settings"]["steps"]):
                raise ValueError(f"{run} has made {done} steps, more than {steps}")
    else:
        require_unused(run)
    run.mkdir(parents=True, exist_ok=True)
    write_json(run / CONFIG, config)
    return state


def _fixed(config: dict) -> dict:
    settings = {k: v for k, v in config["settings"].items() if k not in FREE_ON_RESUME}
    named = {name: config[name] for name in ("model", "batch_size")}
    return {"data": config["data"]} | named | config["arguments"] | settings


def load(run: Path | str, device: torch.device | str = "cpu") -> Any:
    """Open the model that a trainer saved in the folder `run`, in eval mode."""
    run = Path(run)
    config = read_config(run)
    weights = read_tensors(run / WEIGHTS)
    try:
        with torch.random.fork_rng([]):  # the initial weights are thrown away
            model: Model = MODELS[config["model"]](**config["arguments"])
        model.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{run} is damaged: its {CONFIG} and {WEIGHTS} disagree: {error!r}"
        ) from error
    with safetensors.safe_open(run / WEIGHTS, "pt") as file:
        if stopped := (file.metadata() or {}).get("unfinished"):
            warnings.warn(f"{run} is unfinished, at {stopped}; resume it first", stacklevel=2)
    return model.to(resolve_device(device)).eval()
