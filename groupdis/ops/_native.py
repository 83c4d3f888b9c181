"""Loads the compiled kernels. A failure is an ImportError: nothing falls back to plain PyTorch."""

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


def _load(name: str) -> None:
    spec = find_spec(f"groupdis._kernels_{name}")
    if spec is None:
        raise ImportError(f"groupdis's {name} kernels are missing. {_REINSTALL}")
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        cause = error.__cause__ or error
        raise ImportError(
            f"groupdis's {name} kernels did not load ({cause}). {_REINSTALL}"
        ) from error


# Following torch's choice means that ATEN_CPU_CAPABILITY lowers ours too.
instruction_set = {"AVX2": "avx2", "AVX512": "avx512"}.get(
    torch.backends.cpu.get_cpu_capability(), "default"
)
_load(instruction_set)

has_cuda_kernels = bool(build.cuda_architectures) and torch.version.cuda is not None
if has_cuda_kernels:
    _load("cuda")

kernels = torch.ops.groupdis
