"""Finds CUDA compilers and their flags. The build reads this, so it imports nothing of ours."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from itertools import takewhile
from pathlib import Path

USUAL_HOME = "/usr/local/cuda"
# Code for an architecture also runs on later ones with the same major version.
DEFAULT_ARCHITECTURES = [75, 80, 90, 100, 120]
_FIRST_WITH_BFLOAT16 = 80


def cuda_wanted() -> bool | None:
    """Return what GROUPDIS_CUDA asks for. None is to build the CUDA kernels if that works."""
    answers = {"auto": None, "0": False, "1": True}
    if (asked := os.environ.get("GROUPDIS_CUDA") or "auto") not in answers:
        raise SystemExit(f"GROUPDIS_CUDA must be 0, 1 or auto, not {asked!r}.")
    return answers[asked]


def find_nvccs() -> list[str]:
    """Return each nvcc in the places where torch looks, and then that of NVIDIA's wheel."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), None, f"{USUAL_HOME}/bin"]
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        folders += [str(Path(f.locate()).parent) for f in wheel.files or () if f.name == "nvcc"]
    distinct: dict[str, str] = {}
    for nvcc in filter(None, (shutil.which("nvcc", path=folder) for folder in folders)):
        distinct.setdefault(os.path.realpath(nvcc), nvcc)
    return list(distinct.values())


def architectures(nvcc: str) -> list[int]:
    """Return what TORCH_CUDA_ARCH_LIST asks for, or else the defaults that this nvcc knows."""
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        matches = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry) for entry in wanted]
        if not all(matches):
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST must hold numbers like 8.6, not {wanted}.")
        return sorted({int(match[1] + match[2]) for match in matches if match})
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout
    # An nvcc that knows none is given the first, so that it says what is wrong with it.
    listed = [number for number in DEFAULT_ARCHITECTURES if f"sm_{number}" in known.split()]
    return listed or DEFAULT_ARCHITECTURES[:1]


def code_flags(numbers: list[int]) -> list[str]:
    """Make one PTX for cards without bf16 instructions, and one for all that have them.

    The kernels use nothing newer, so a PTX for each would only take longer. The last one ships,
    for cards that are yet to come.
    """
    older = [number for number in numbers if number < _FIRST_WITH_BFLOAT16]
    families = [family for family in (older, numbers[len(older) :]) if family]
    flags = []
    for family in families:
        ptx = f"compute_{family[0]}"
        codes = [f"sm_{number}" for number in family] + [ptx] * (family is families[-1])
        flags.append(f"--generate-code=arch={ptx},code=[{','.join(codes)}]")
    return flags


def host_flags(nvcc: str, cxx: list[str]) -> list[str]:
    """Give nvcc the compiler of the command `cxx`, unless NVCC_CCBIN names another."""
    flags = [f"-L{Path(nvcc).resolve().parents[1] / 'lib'}"]  # a wheel has no lib64
    if os.environ.get("NVCC_CCBIN"):
        return flags
    programs = list(takewhile(lambda word: not word.startswith("-"), cxx))  # as in `ccache g++`
    options = [f"-Xcompiler={word}" for word in cxx[len(programs) :]]
    return [*flags, f"-ccbin={shutil.which(programs[-1]) or programs[-1]}", *options]
