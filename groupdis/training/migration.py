"""Reads a run of an earlier format as one of today's. Only resuming it changes its files."""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from groupdis.data import Preparation
from groupdis.nn import Network

_RENAMED = {
    r"^count/discriminators$": "count/adversary",
    r"^count/separator$": "count/critic",
    r"^count/invariance$": "count/clustering",
    r"(^|/)discriminators\.": r"\1adversary.judges.",
    r"(^|/)separator\.leak$": r"\1pressure.information",
    r"(^|/)separator\.within$": r"\1pressure.within",
    r"(^|/)separator\.": r"\1critic.",
    r"(^|/)invariance\.": r"\1clustering.",
    r"(^|/)active\.(projection|offset)$": r"\1maps.narrowing.\2",
    r"(^|/)active\.mask$": r"\1maps.mask.lively",
    r"(^|/)active\.": r"\1maps.mask.",
    r"(^|/)flow\.": r"\1maps.flow.",
}
_DROPPED_LOSSES = {"kinship", "pressure"}
_DROPPED_PARTS = re.compile(r"(^|/)pressure\.")
_ADDED_PARTS = re.compile(r"(model/)?(maps\.snap|swapper)\.")


def config_of(config: dict, weights: Path) -> dict:
    if config["format"] < 2:
        config = _config_of_format_1(config, weights)
    return _config_of_format_2(config) if config["format"] < 3 else config


def tensors_of(tensors: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    """Serves the weights and the state, in which their names start with "model/"."""
    if version < 2:
        tensors = _tensors_of_format_1(tensors)
    return _tensors_of_format_2(tensors) if version < 3 else tensors


def completed(tensors: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the parts that formats 1 and 2 lack, not yet fitted, from a new model's tensors."""
    if any(map(_ADDED_PARTS.match, tensors)):
        return tensors
    return tensors | {name: x for name, x in fresh.items() if _ADDED_PARTS.match(name)}


def _config_of_format_2(config: dict) -> dict:
    """What the defaults then chose becomes the run's options, so that it resumes as it began."""
    arguments, notes = config["arguments"], config.get("notes", {})
    options = {n: v for n, v in notes.get("options", {}).items() if n != "width"}
    given = options.get("arguments", {})
    if "init" not in options:
        given = options["arguments"] = given | {"network": arguments["network"]}
    if config["model"] == "GroupAAE":
        arguments |= {"snap": None, "fit_swapper": None}
        options = {"members": 4, "batch_size": 64} | options
        if "augment" in config.get("choices", {}):
            options["augment"] = config["choices"]["augment"][0]
        for holder in (arguments, given):
            if weights := holder.get("loss_weights"):
                holder["loss_weights"] = {n: weights[n] for n in weights.keys() - _DROPPED_LOSSES}
    return config | {"notes": notes | {"options": options}}


def _tensors_of_format_2(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`discrepancy` takes the column of `kinship`, with zeros, and that of `pressure` goes."""
    kept = {name: x for name, x in tensors.items() if not _DROPPED_PARTS.search(name)}
    if len(kept) < len(tensors) and "history" in kept:
        for name in ("loss_sums", "history"):
            if kept[name].numel():
                *same, kinship, leak, _, critic = kept[name].unbind(-1)
                kept[name] = torch.stack([*same, torch.zeros_like(kinship), leak, critic], dim=-1)
    return kept


def _config_of_format_1(config: dict, weights: Path) -> dict:
    arguments = config["arguments"]
    for name in arguments.keys() & {"network", "discriminator"}:  # it may lack its defaults
        arguments[name] = json.loads(json.dumps(asdict(Network(**arguments[name]))))
    if config["model"] == "GroupAAE":
        separate, pool = arguments.pop("separate"), arguments.pop("pool")
        if separate:
            flow = arguments["flow"] if arguments["prior"]["kind"] == "GaussianPrior" else None
            with (
                suppress(OSError, safetensors.SafetensorError),
                safetensors.safe_open(weights, "pt") as file,
            ):
                # It named a flow even where the prior's width ruled one out.
                flow = flow if "flow.fitted" in list(file.keys()) else None
            arguments |= {"mask": True, "narrow": True, "fit_flow": None, "flow": flow}
        else:
            del arguments["flow"]
            config["model"] = "ThesisAAE" if pool else "PlainAAE"
    flags = config.get("notes", {}).get("flags", {})
    # The preparation holds the size and the channels.
    options = {
        n: v for n, v in flags.items() if v is not None and n not in ("image_size", "channels")
    }
    return config | {
        "preparation": asdict(Preparation.of_format_1(arguments["image_shape"])),
        "columns": {},
        "choices": {},
        "notes": {"options": options},
    }


def _tensors_of_format_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        renamed[name] = tensor
    prefix = "model/" if "steps_done" in renamed else ""
    if f"{prefix}pressure.within" not in renamed:  # only the default model used its maps
        return {name: x for name, x in renamed.items() if not name.startswith(f"{prefix}maps.")}
    mask = renamed[f"{prefix}maps.mask.lively"]
    added = {"mask.kept": mask, "mask.fitted": torch.tensor(True)}
    added |= {"narrowing.fitted": torch.tensor(True)}
    added |= {"flow.used": mask} if f"{prefix}maps.flow.fitted" in renamed else {}
    return renamed | {f"{prefix}maps.{name}": tensor for name, tensor in added.items()}
