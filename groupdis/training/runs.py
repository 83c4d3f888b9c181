"""The run folder: JSON and safetensors only, so opening one executes nothing from it."""

import json
import re
import warnings
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from groupdis import _files
from groupdis._boundary import boundary
from groupdis._files import CONFIG, REPORT, PathLike, as_path
from groupdis.data import Preparation
from groupdis.data.columns import Columns
from groupdis.methods import METHODS, method_of
from groupdis.models import Model
from groupdis.training import migration
from groupdis.training.results import report_files
from groupdis.training.settings import FREE_ON_RESUME, resolve_device

FORMAT = 3
WEIGHTS, STATE, SEEN = "model.safetensors", "state.safetensors", "seen.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # Tied weights share their memory, which the format does not allow.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in plain.values())
    plain |= {n: t.clone() for n, t in plain.items() if users[t.untyped_storage().data_ptr()] > 1}
    notes |= {"crc32": _checksum(plain), "format": str(FORMAT)}
    content = safetensors.torch.save(plain, notes)
    # In a run's own folder, even a file that was damaged beyond recognition is the run's.
    _files.write_files({path: content}, overwrite=_files.is_ours(path.with_name(CONFIG)))


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Did the run stop before its first checkpoint?")
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            notes = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if notes.get("crc32") not in (None, _checksum(tensors)):
        raise ValueError(f"{path} is damaged: its checksum is wrong")
    # A resumed run has its new config before it has new weights, so each file tells its own format.
    return migration.tensors_of(tensors, int(notes.get("format", 1)))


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
    return migration.config_of(config, run / WEIGHTS)


def how_read(run: Path, config: dict) -> tuple[Preparation | None, Columns]:
    """Return how the run's training data was read. Vectors have no preparation."""
    try:
        fields = config["preparation"]
        return Preparation(**fields) if fields else None, Columns(**config["columns"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{run / CONFIG} is damaged: {error!r}") from error


def remembered(run: Path) -> dict[str, Any]:
    """Return the options that a run was started with, for resuming it."""
    config = read_config(run)
    options = config.get("notes", {}).get("options", {})
    return options | {name: config["settings"][name] for name in ("steps", "seed")}


def read_choices(config: dict) -> dict[str, tuple[str, str]]:
    return {name: (value, why) for name, (value, why) in config.get("choices", {}).items()}


def write_choices(run: Path, choices: dict[str, tuple[str, str]]) -> None:
    _files.write_files({run / CONFIG: _files.as_json(read_config(run) | {"choices": choices})})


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
        earlier, own = saved["preparation"] or {}, config["preparation"] or {}
        if earlier.get("format_1") == own.get("format_1"):  # otherwise the same pixels must do
            before, now = before | earlier, now | own
        # Other data often changes the defaults, and another batch changes the data's digest.
        if changed := [name for name, value in now.items() if before.get(name) != value]:
            reasons = [
                "it was trained on other data, or other batches of it"
                if name == "data"
                else f"its {name} was {before.get(name)} and is now {now[name]}"
                for name in changed[:2]
            ]
            raise ValueError(
                f"cannot resume {run}: {'; '.join(reasons)}. Give it the data, "
                "and any objects, that it began with."
            )
        config["preparation"] = saved["preparation"]
        if saved["settings"]["steps"] == config["settings"]["steps"]:  # it may have finished
            config["choices"] = config["choices"] | saved["choices"]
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


def rebuilt(run: Path, encoder: nn.Module | None = None, decoder: nn.Module | None = None) -> Model:
    """Return the run's model without its weights."""
    config = read_config(run)
    arguments = dict(config["arguments"])
    for role, module in [("encoder", encoder), ("decoder", decoder)]:
        if module is not None:
            if not arguments.get(role):
                raise ValueError(f"{run} was trained with the built-in {role}, and takes no other")
            arguments[role] = module
    try:
        with torch.random.fork_rng([]):  # the initial weights are thrown away
            model: Model = METHODS[method_of(config["model"])].model_class(**arguments)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{run / CONFIG} is damaged: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"cannot open {run}: {error}") from None
    model.preparation, model.columns = how_read(run, config)
    model.choices = read_choices(config)
    return model


@boundary
def load(
    run: PathLike,
    device: torch.device | str = "cpu",
    *,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
) -> Any:
    """Open the model that a trainer saved in the folder `run`, in eval mode.

    A run holds weights, never code. If it had networks of your own, give modules of the same build,
    and the weights are loaded into them.
    """
    run = as_path(run)
    model, weights = rebuilt(run, encoder, decoder), read_tensors(run / WEIGHTS)
    weights = migration.completed(weights, model.state_dict())
    shapes = [{name: x.shape for name, x in side.items()} for side in (model.state_dict(), weights)]
    if differing := shapes[0].items() ^ shapes[1].items():
        name = min(differing)[0]
        found = re.fullmatch(r"(encoder|decoder)\.module\.(.*)", name)
        if found and (encoder is not None or decoder is not None):
            raise ValueError(f"this {found[1]} differs from that of {run}, in {found[2]}")
        raise ValueError(f"{run} is damaged: its {CONFIG} and {WEIGHTS} disagree on {name}")
    if (run / SEEN).exists():
        model.seen = read_seen(run)
    model.to(resolve_device(device), torch.float32).load_state_dict(weights)
    with safetensors.safe_open(run / WEIGHTS, "pt") as file:
        if stopped := (file.metadata() or {}).get("unfinished"):
            warnings.warn(f"{run} is unfinished, at {stopped}; resume it first", stacklevel=2)
    return model.eval()
