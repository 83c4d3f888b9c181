"""Reads a run of format 1 as one of today's. Its files stay as they are until it is resumed."""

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


def config_of_format_1(config: dict, weights: Path) -> dict:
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


def tensors_of_format_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Serves the weights and the state, in which their names start with "model/"."""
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
