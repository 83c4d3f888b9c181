"""Loads the CPU's kernels. A failure is an ImportError: nothing falls back to plain PyTorch."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from groupdis._sources import source_hash

_REINSTALL = "Run `pip install .` in the groupdis checkout."

try:
    build = import_module("groupdis._C")
except ImportError as error:
    raise ImportError(f"groupdis's extension did not load ({error}). {_REINSTALL}") from error

_checkout = Path(__file__).parents[2] / "csrc"
if (_checkout / "math/segments.h").exists() and source_hash(_checkout) != build.source_hash:
    raise ImportError(f"groupdis was compiled from other sources than {_checkout}. {_REINSTALL}")


def load(name: str) -> str:
    """Register the kernels of a library, and return its path."""
    spec = find_spec(f"groupdis._kernels_{name}")
    if spec is None or spec.origin is None:
        raise ImportError(f"groupdis's {name} kernels are missing. {_REINSTALL}")
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        cause = error.__cause__ or error
        raise ImportError(
            f"groupdis's {name} kernels did not load ({cause}). {_REINSTALL}"
        ) from error
    return spec.origin


# Following torch's choice means that ATEN_CPU_CAPABILITY lowers ours too.
instruction_set = {"AVX2": "avx2", "AVX512": "avx512"}.get(
    torch.backends.cpu.get_cpu_capability(), "default"
)
load(instruction_set)

kernels = torch.ops.groupdis
