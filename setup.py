"""Builds groupdis._C and one kernel library per instruction set, plus one for CUDA if nvcc exists.

Everything is compiled against LibTorch's stable ABI, so the result runs on any torch from 2.10 on,
not only on the one that pip put into the build environment. That needs just torch's headers, so
ninja is driven directly: torch's BuildExtension would refuse an nvcc of another major version.
"""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
SOURCES = runpy.run_path(str(ROOT / "groupdis/_sources.py"))

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS: dict[str, list[str]] = {"default": []}
if platform.machine() in {"x86_64", "AMD64"}:
    INSTRUCTION_SETS["avx2"] = AVX2
    # The bf16 instructions are used only where the kernels have found them at run time.
    INSTRUCTION_SETS["avx512"] = AVX2 + [f"-mavx512{x}" for x in ("f", "bw", "vl", "dq", "bf16")]

# Code for an architecture also runs on later ones with the same major version.
DEFAULT_ARCHITECTURES = [75, 80, 90, 100, 120]


def find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(command[0]):
        raise SystemExit(
            f"groupdis needs a C++17 compiler, and {command[0]!r} was not found. Install one "
            "(on Debian or Ubuntu: apt install g++), or name yours in the CXX variable."
        )
    return command


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")


def cuda_architectures(nvcc: str) -> list[int]:
    """Return what TORCH_CUDA_ARCH_LIST asks for, or else the defaults that this nvcc knows."""
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        matches = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry) for entry in wanted]
        if not all(matches):
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST must hold numbers like 8.6, not {wanted}.")
        return sorted({int(match[1] + match[2]) for match in matches if match})
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return [number for number in DEFAULT_ARCHITECTURES if f"sm_{number}" in known]


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        spec = find_spec("torch")
        if spec is None or spec.origin is None:
            raise SystemExit("Building groupdis needs torch 2.10 or later: pip install torch")
        torch = Path(spec.origin).parent
        cxx = find_compiler()
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        common = ["-std=c++17", "-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{CSRC}"]
        common += [f"-I{folder}", "-isystem", str(torch / "include")]
        host = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
        # libtorch pulls in the CPU library, and the CUDA one where the user's torch has it.
        link = ["-shared", f"-L{torch / 'lib'}", "-ltorch"]
        keep = "-undefined,dynamic_lookup" if sys.platform == "darwin" else "--no-as-needed"
        cpu = [*cxx, *common, *host, "-ffp-contract=fast", "-Wno-psabi", f"-Wl,{keep}"]

        if "clang" not in subprocess.check_output([*cxx, "--version"], text=True):
            cpu += ["-fschedule-insns", "-fsched-pressure"]  # interleave the halves of a Pair

        jobs: dict[str, tuple[list[str], list[str]]] = {}
        architectures = cuda_architectures(NVCC) if NVCC else []
        if NVCC:
            # One PTX serves every architecture, which halves the time, and ships for future ones.
            ptx = f"compute_{architectures[0]}"
            codes = [*(f"sm_{number}" for number in architectures), ptx]
            cuda = [NVCC, *common, "-DUSE_CUDA", "--expt-relaxed-constexpr", "--cudart=static"]
            cuda += [f"-arch={ptx}", f"-code={','.join(codes)}", "-Xptxas=--warn-on-spills"]
            cuda += [f"-Xcompiler={','.join(host)}", f"-Xlinker={keep}"]
            cuda += ["-Xlinker=--exclude-libs,ALL"]  # our cudart stays apart from torch's
            jobs["_kernels_cuda"] = cuda, ["cuda/kernels.cu"]
        else:
            print("groupdis: nvcc was not found, so this build has CPU kernels only.")
        for name, flags in INSTRUCTION_SETS.items():
            jobs[f"_kernels_{name}"] = [*cpu, *flags], ["cpu/kernels.cpp", "cpu/products.cpp"]
        source_hash = SOURCES["source_hash"](CSRC)
        facts = [f'-DGD_SOURCE_HASH="{source_hash}"']
        facts += [f'-DGD_CUDA_ARCHITECTURES="{" ".join(map(str, architectures))}"']
        python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        jobs["_C"] = [*cpu, "-O1", *facts, *python], ["module.cpp"]

        op_headers = SOURCES["write_op_headers"](CSRC, folder)
        headers = [str(path) for path in (op_headers, *CSRC.rglob("*.h"))]
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]
            writer.rule("run", "$line", description="groupdis: compiling $name")
            for name, (command, parts) in jobs.items():
                target = str(Path(self.get_ext_fullpath(f"groupdis.{name}")).resolve())
                sources = [str(CSRC / part) for part in parts]
                line = shlex.join([*command, *sources, *link, "-o", target])
                variables = {"line": ninja.escape(line), "name": name}
                writer.build([target], "run", [*sources, *headers], variables=variables)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-C", folder], check=True)


NVCC = find_nvcc()
LIBRARIES = ["_C", *(f"_kernels_{name}" for name in [*INSTRUCTION_SETS, *["cuda"] * bool(NVCC)])]

setup(
    ext_modules=[Extension(f"groupdis.{name}", sources=[]) for name in LIBRARIES],
    cmdclass={"build_ext": NinjaBuild},
)
