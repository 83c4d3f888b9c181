"""Builds groupdis._C, one kernel library per instruction set, and one for CUDA if an nvcc can.

Everything is compiled against LibTorch's stable ABI, so the result runs on any torch from 2.10 on,
not only on the one that pip put into the build environment. That needs just torch's headers, so
ninja is driven directly: torch's BuildExtension would refuse an nvcc of another major version.
"""

import json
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
TOOLKITS = runpy.run_path(str(ROOT / "groupdis/_toolkits.py"))

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS: dict[str, list[str]] = {"default": []}
if platform.machine() in {"x86_64", "AMD64"}:
    INSTRUCTION_SETS["avx2"] = AVX2
    # The bf16 instructions are used only where the kernels have found them at run time.
    INSTRUCTION_SETS["avx512"] = AVX2 + [f"-mavx512{x}" for x in ("f", "bw", "vl", "dq", "bf16")]

CUDA = Extension("groupdis._kernels_cuda", sources=[])
Jobs = dict[str, tuple[list[str], list[str]]]  # by library: its command, and its files in csrc


def find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise SystemExit(
            f"groupdis needs a C++17 compiler, and {command[0]!r} was not found. Install one "
            "(on Debian or Ubuntu: apt install g++), or name yours in the CXX variable."
        )
    return command


def find_python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").exists():
        raise SystemExit(
            f"groupdis needs Python's headers, and {folder} has no Python.h. Install them "
            f"(on Debian or Ubuntu: apt install python{sysconfig.get_python_version()}-dev)."
        )
    return folder


def find_torch() -> Path:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("Building groupdis needs torch 2.10 or later: pip install torch")
    return Path(spec.origin).parent


def plan_jobs(folder: Path, nvcc: str | None, why_no_cuda: str) -> Jobs:
    cxx = find_compiler()
    common = ["-std=c++17", "-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{CSRC}"]
    common += [f"-I{folder}", "-isystem", str(find_torch() / "include")]
    host = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
    keep = "-undefined,dynamic_lookup" if sys.platform == "darwin" else "--no-as-needed"
    cpu = [*cxx, *common, *host, "-ffp-contract=fast", "-Wno-psabi", f"-Wl,{keep}"]
    if "clang" not in subprocess.check_output([*cxx, "--version"], text=True):
        cpu += ["-fschedule-insns", "-fsched-pressure"]  # interleave the halves of a Pair

    jobs: Jobs = {}
    architectures = TOOLKITS["architectures"](nvcc) if nvcc else []
    if nvcc:
        cuda = [nvcc, *common, "-DUSE_CUDA", "--expt-relaxed-constexpr", "--cudart=static"]
        cuda += [*TOOLKITS["code_flags"](architectures), "-Xptxas=--warn-on-spills"]
        cuda += [*TOOLKITS["host_flags"](nvcc, cxx), f"-Xcompiler={','.join(host)}"]
        # Our cudart stays apart from torch's.
        cuda += [f"-Xlinker={keep}", "-Xlinker=--exclude-libs,ALL"]
        jobs["_kernels_cuda"] = cuda, ["cuda/kernels.cu"]
    for name, flags in INSTRUCTION_SETS.items():
        jobs[f"_kernels_{name}"] = [*cpu, *flags], ["cpu/kernels.cpp", "cpu/products.cpp"]
    facts = {
        "SOURCE_HASH": SOURCES["source_hash"](CSRC),
        "CUDA_ARCHITECTURES": " ".join(map(str, architectures)),
        "WHY_NO_CUDA": why_no_cuda,
    }
    defined = [f"-DGD_{name}={json.dumps(fact)}" for name, fact in facts.items()]
    python = ["-isystem", pybind11.get_include(), "-isystem", find_python_headers()]
    # Without torch's headers, whose own copy of pybind11 may refuse the stable ABI.
    jobs["_C"] = [*cxx, "-std=c++17", *host, f"-Wl,{keep}", *defined, *python], ["module.cpp"]
    return jobs


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        wanted, failures = TOOLKITS["cuda_wanted"](), []
        for nvcc in [] if wanted is False else TOOLKITS["find_nvccs"]():
            if not (error := self.attempt(nvcc)):
                return
            failures.append(f"{nvcc} failed with: {error}")
        why = "GROUPDIS_CUDA was 0" if wanted is False else "; ".join(failures)
        why = why or "no nvcc was found"
        if wanted:
            raise SystemExit(f"GROUPDIS_CUDA=1 insists on the CUDA kernels, but {why}")
        print(f"groupdis: this build has CPU kernels only, because {why}")
        self.extensions.remove(CUDA)
        Path(self.get_ext_fullpath(CUDA.name)).unlink(missing_ok=True)  # an earlier build's
        if error := self.attempt(None, why):
            raise SystemExit(f"groupdis's CPU kernels did not compile: {error}")

    def attempt(self, nvcc: str | None, why_no_cuda: str = "") -> str:
        """Build whatever an earlier attempt has not, and return the first error if there is one."""
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        op_headers = SOURCES["write_op_headers"](CSRC, folder)
        headers = [str(path) for path in (op_headers, *CSRC.rglob("*.h"))]
        # libtorch pulls in the CPU library, and the CUDA one where the user's torch has it.
        link = ["-shared", f"-L{find_torch() / 'lib'}", "-ltorch"]
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]
            writer.rule("run", "$line", description="groupdis: compiling $name")
            for name, (command, parts) in plan_jobs(folder, nvcc, why_no_cuda).items():
                target = str(Path(self.get_ext_fullpath(f"groupdis.{name}")).resolve())
                sources = [str(CSRC / part) for part in parts]
                line = shlex.join([*command, *sources, *link, "-o", target])
                variables = {"line": ninja.escape(line), "name": name}
                writer.build([target], "run", [*sources, *headers], variables=variables)
        return run_ninja(folder)


def run_ninja(folder: Path) -> str:
    command = [shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", str(folder)]
    command += ["-j", jobs] if (jobs := os.environ.get("MAX_JOBS")) else []
    errors = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            errors += re.findall(r"\b(?:error|fatal)\b.*?: +(.*\S)", line)[:1]
    return next(iter(errors), "the message in `pip install -v`") if process.returncode else ""


CPU_LIBRARIES = ["_C", *(f"_kernels_{name}" for name in INSTRUCTION_SETS)]

setup(
    ext_modules=[*(Extension(f"groupdis.{name}", sources=[]) for name in CPU_LIBRARIES), CUDA],
    cmdclass={"build_ext": NinjaBuild},
)
