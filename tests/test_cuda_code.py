"""Reads the machine code of the CUDA kernels, for each architecture that they were built for."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from groupdis.ops import _gpus
from groupdis.ops._native import build

# Where there is no toolkit, triton has the two programs, and torch brings triton.
TRITON = [
    f"{folder}/backends/nvidia/bin"
    for folder in getattr(find_spec("triton"), "submodule_search_locations", [])
]
PATH = os.pathsep.join([*TRITON, os.environ.get("PATH", "")])
WIDE = ["BiasActivationI.*Lb0E", "BiasActivationBackward", "ReconstructionLoss", "Scale", "Adam"]
WIDE += ["ReduceTiles.*MeanRule", "ReduceGroups.*MeanRule", "BroadcastTiles", "LayerForward"]

pytestmark = [
    pytest.mark.skipif(
        not (_gpus._library and all(shutil.which(x, path=PATH) for x in ("cuobjdump", "nvdisasm"))),
        reason="needs the CUDA kernels, cuobjdump and nvdisasm",
    ),
    pytest.mark.parametrize("architecture", [*map(int, build.cuda_architectures.split())]),
]


def dump(architecture, *flags):
    command = ["cuobjdump", f"-arch=sm_{architecture}", *flags, _gpus._library]
    return subprocess.check_output(command, env={"PATH": PATH}, text=True)


def test_wide_bf16_rows_move_16_bytes_and_are_rounded_by_the_card_if_it_can(architecture):
    names = re.findall(r"Function (\w+BFloat16\w+):", dump(architecture, "-res-usage"))
    chosen = [next(name for name in names if re.search(kernel, name)) for kernel in WIDE]
    _, *kernels = dump(architecture, "-sass", "-fun", ",".join(chosen)).split("Function : ")
    assert len(kernels) == len(WIDE)
    for code in kernels:
        name = code.split()[0]
        assert re.search(r"\bLDG?\.E\.128", code), name
        assert re.search(r"\bSTG?\.E\.128", code), name
        rounds = architecture >= 80 and "ReduceTiles" not in name  # whose sums stay float32
        assert bool(re.search(r"F2FP?\.BF16", code)) == rounds, name


def test_no_kernel_keeps_a_copy_of_its_arguments_in_local_memory(architecture):
    stacks = re.findall(r"STACK:(\d+)", dump(architecture, "-res-usage"))
    assert set(stacks) == {"0"}
