"""The run folder: JSON and safetensors only, so opening one executes nothing from it."""

import json
import warnings
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from groupdis import _files
from groupdis._boundary import boundary
from groupdis._files import CONFIG, REPORT, PathLike, as_path
from groupdis.data import Preparation
from groupdis.data.columns import Columns
from groupdis.models import MODELS, Model
from groupdis.training.results import report_files
from groupdis.training.settings import FREE_ON_RESUME, resolve_device

FORMAT = 2
WEIGHTS, STATE, SEEN = "model.safetensors", "state.safetensors", "seen.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(plain, {"crc32": _checksum(plain)} | notes)
    # In a run's own folder, even a file that was damaged beyond recognition is the run's.
    _files.write_files({path: content}, overwrite=_files.is_ours(path.with_name(CONFIG)))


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
    return _migrated(config)


def _migrated(config: dict) -> dict:
    if config["format"] == 1:
        preparation = Preparation.of_format_1(config["arguments"]["image_shape"])
        config |= {"preparation": asdict(preparation), "columns": {}}
    return config


def how_read(run: Path, config: dict) -> tuple[Preparation, Columns]:
    """Return how the run's training data was read."""
    try:
        return Preparation(**config["preparation"]), Columns(**config["columns"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{run / CONFIG} is damaged: {error!r}") from error


def has_checkpoint(run: Path) -> bool:
    """A run that was stopped before its first one holds nothing that could be lost."""
    return (run / STATE).exists() or (run / WEIGHTS).exists()


def require_writable(run: Path, resume: bool) -> None:
    """Raise if training into `run`, or its report, would replace anything but what it resumes."""
    if resume:
        read_config(run)
    elif has_checkpoint(run) and _files.is_ours(run / CONFIG):
        raise FileExistsError(f"{run} already holds a run; resume it or choose another folder")
    elif _files.is_ours(run / REPORT):
        raise FileExistsError(f"{run} already holds a report; choose another folder")
    elif has_checkpoint(run):
        raise FileExistsError(f"{run} already holds weights; choose another folder")
    else:
        _files.require_ours([run / CONFIG, run / SEEN])
    _files.require_ours(report_files(run))


def begin(run: Path, config: dict, resume: bool) -> tuple[dict, dict[str, Tensor] | None]:
    """Write the config of a locked run. Return it, and the state to continue from, if any."""
    require_writable(run, resume)
    config, state = json.loads(_files.as_json({"format": FORMAT} | config)), None
    if resume:
        saved = read_config(run)
        before, now = _fixed(saved), _fixed(config)
        # Other data often changes the defaults, and another batch changes the data's digest.
        if changed := [name for name, value in now.items() if before.get(name) != value]:
            reasons = [
                "it was trained on other data, or other batches of it"
                if name == "data"
                else f"its {name} was {before.get(name)} and is now {now[name]}"
                for name in changed[:2]
            ]
            raise ValueError(f"cannot resume {run}: {'; '.join(reasons)}")
        config["preparation"] = saved["preparation"]
        if has_checkpoint(run):
            state = read_tensors(run / STATE)
            if (done := int(state["steps_done"])) > (steps := config["settings"]["steps"]):
                raise ValueError(f"{run} has made {done} steps, more than {steps}")
    for leftover in run.glob(f"*{_files.PARTIAL}"):  # of a process that was killed
        leftover.unlink()
    _files.write_files({run / CONFIG: _files.as_json(config)}, overwrite=resume)
    return config, state


def _fixed(config: dict) -> dict:
    settings = {k: v for k, v in config["settings"].items() if k not in FREE_ON_RESUME}
    named = {name: config[name] for name in ("model", "batch_size")}
    return {"data": config["data"]} | named | config["arguments"] | settings


@boundary
def load(run: PathLike, device: torch.device | str = "cpu") -> Any:
    """Open the model that a trainer saved in the folder `run`, in eval mode."""
    run = as_path(run)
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
    model.preparation, model.columns = how_read(run, config)
    with safetensors.safe_open(run / WEIGHTS, "pt") as file:
        if stopped := (file.metadata() or {}).get("unfinished"):
            warnings.warn(f"{run} is unfinished, at {stopped}; resume it first", stacklevel=2)
    return model.to(resolve_device(device)).eval()
