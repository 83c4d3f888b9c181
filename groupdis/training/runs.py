"""The run folder: JSON and safetensors only, so opening one executes nothing from it."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from groupdis.models import MODELS, Model
from groupdis.training.settings import FREE_ON_RESUME, Settings

FORMAT = 1
CONFIG, WEIGHTS, STATE, METRICS = (
    "config.json",
    "model.safetensors",
    "state.safetensors",
    "metrics.json",
)


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the new one, whenever the process or the disk gives out."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def write_losses(run: Path, losses: dict[str, list[float]]) -> None:
    """Scores describe the weights that they were taken on, so they go when the losses change."""
    path = run / METRICS
    if not path.exists() or json.loads(path.read_bytes()).get("losses") != losses:
        write_json(path, {"losses": losses})


def write_scores(run: Path, scores: dict[str, float]) -> None:
    write_json(run / METRICS, json.loads((run / METRICS).read_bytes()) | {"scores": scores})


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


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
    return config


def begin(
    run: Path, model: Model, data: str, settings: Settings, resume: bool
) -> dict[str, Tensor] | None:
    """Write the run's config, and return the state to continue from, if any."""
    config = {
        "format": FORMAT,
        "model": type(model).__name__,
        "arguments": model.arguments,
        "data": data,
        "settings": asdict(settings),
    }
    state = None
    if resume:
        before, now = _fixed(read_config(run)), _fixed(json.loads(json.dumps(config)))
        for name, value in now.items():
            if before.get(name) != value:
                raise ValueError(
                    f"cannot resume {run}: its {name} was {before.get(name)} and is now {value}"
                )
        # With neither file, the run was killed before its first checkpoint.
        if (run / STATE).exists() or (run / WEIGHTS).exists():
            state = read_tensors(run / STATE)
            if (done := int(state["steps_done"])) > settings.steps:
                raise ValueError(f"{run} has made {done} steps, more than {settings.steps}")
    elif any((run / name).exists() for name in (CONFIG, WEIGHTS, STATE, METRICS)):
        raise FileExistsError(f"{run} already holds a run; resume it or choose another folder")
    run.mkdir(parents=True, exist_ok=True)
    write_json(run / CONFIG, config)
    return state


def _fixed(config: dict) -> dict:
    settings = {k: v for k, v in config["settings"].items() if k not in FREE_ON_RESUME}
    return {"model": config["model"], "data": config["data"]} | config["arguments"] | settings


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
    return model.to(device).eval()
