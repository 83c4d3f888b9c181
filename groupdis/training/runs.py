"""The run folder: JSON and safetensors only, so opening one executes nothing from it."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from groupdis.models import MODELS, Model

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
