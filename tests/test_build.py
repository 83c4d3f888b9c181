"""The build's choice of compilers, with scripts that stand in for them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from groupdis import _toolkits

ROOT = Path(__file__).parents[1]
# It writes its arguments into its output.
WORKS = """#!/bin/sh
case "$*" in
  --version) echo stand-in;;
  --list-gpu-code) echo sm_75 sm_80 sm_90;;
  *groupdis/_*) for last; do :; done; printf '%s ' "$@" >"$last";;
  *) exit 1;;
esac
"""
REJECTS = """#!/bin/sh
echo 'host_config.h:143:2: error: #error -- unsupported "GNU" version!' >&2
exit 1
"""


def program(path, text=WORKS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def build(tmp_path):
    """Runs setup.py, and returns its result and the command line of each library."""
    for module in ("ninja", "pybind11", "setuptools"):
        pytest.importorskip(module)

    def run(first=WORKS, second=REJECTS, **variables):
        program(tmp_path / "first/bin/nvcc", first)
        program(tmp_path / "second/bin/nvcc", second)
        environment = {"PATH": os.defpath, "CXX": program(tmp_path / "cxx")}
        environment |= {"CUDA_HOME": tmp_path / "first", "CUDA_PATH": tmp_path / "second"}
        command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path / "temp"]
        result = subprocess.run(
            command, cwd=ROOT, env=environment | variables, capture_output=True, text=True
        )
        made = tmp_path.glob("groupdis/*.so")
        return result, {path.name.partition(".")[0]: path.read_text() for path in made}

    return run


def test_the_first_nvcc_that_works_is_given_the_compiler(build, tmp_path):
    result, made = build(REJECTS, WORKS)
    assert result.returncode == 0
    assert f"-ccbin={tmp_path}/cxx" in made["_kernels_cuda"]
    assert f"-L{tmp_path}/second/lib" in made["_kernels_cuda"]
    assert 'ARCHITECTURES="75 80 90"' in made["_C"]
    assert "torch/include" not in made["_C"], "torch 2.10's pybind11 would not compile"


def test_an_nvcc_that_fails_leaves_a_cpu_build_that_knows_why(build):
    result, made = build(REJECTS)
    assert result.returncode == 0
    assert "_kernels_default" in made
    assert "_kernels_cuda" not in made
    assert 'ARCHITECTURES=""' in made["_C"]
    assert r"first/bin/nvcc failed with: #error -- unsupported \"GNU\" version!" in made["_C"]


def test_a_cpu_build_can_be_asked_for_and_drops_older_cuda_kernels(build):
    assert "_kernels_cuda" in build()[1]
    result, made = build(GROUPDIS_CUDA="0")
    assert result.returncode == 0
    assert "_kernels_cuda" not in made
    assert "GROUPDIS_CUDA was 0" in made["_C"]


@pytest.mark.parametrize(
    ("asked", "message"), [("1", "insists on the CUDA kernels, but"), ("yes", "must be 0, 1 or")]
)
def test_cuda_can_be_insisted_on(build, asked, message):
    result, _ = build(REJECTS, GROUPDIS_CUDA=asked)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.usefixtures("build")
def test_missing_headers_of_python_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    find = runpy.run_path(str(ROOT / "setup.py"))["find_python_headers"]
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(SystemExit, match=r"has no Python\.h.*apt install python3"):
        find()


def test_nvcc_is_sought_where_torch_looks_and_then_in_its_wheel(tmp_path, monkeypatch):
    places = ["home", "named", "on_path", "usual", "site/nvidia/cu13"]
    expected = [program(tmp_path / place / "bin/nvcc") for place in places]
    record = tmp_path / "site/nvidia_cuda_nvcc-13.0.dist-info/RECORD"
    record.parent.mkdir()
    record.write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "named"))
    monkeypatch.setenv("PATH", str(tmp_path / "on_path/bin"))
    monkeypatch.setattr(_toolkits, "USUAL_HOME", tmp_path / "usual")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / "site")])
        assert _toolkits.find_nvccs() == expected
        patch.setenv("CUDA_PATH", str(tmp_path / "usual/../home"))
        assert _toolkits.find_nvccs() == expected[:1] + expected[2:]


def test_cards_with_bf16_get_a_ptx_of_their_own():
    assert [flag.partition("=")[2] for flag in _toolkits.code_flags([70, 75, 86, 120])] == [
        "arch=compute_70,code=[sm_70,sm_75]",
        "arch=compute_86,code=[sm_86,sm_120,compute_86]",
    ]


def test_nvcc_gets_the_compiler_behind_a_launcher_unless_another_is_named(monkeypatch):
    given = "/cuda/bin/nvcc", ["ccache", "/bin/own++", "-m64"]
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    assert _toolkits.host_flags(*given)[1:] == ["-ccbin=/bin/own++", "-Xcompiler=-m64"]
    monkeypatch.setenv("NVCC_CCBIN", "g++-12")
    assert _toolkits.host_flags(*given) == ["-L/cuda/lib"]
