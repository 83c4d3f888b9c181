#!/usr/bin/env bash
# Builds the CPU kernels for aarch64 and runs the op tests on them, under emulation on x86-64.
# It needs micromamba, and on Debian: apt install g++-aarch64-linux-gnu qemu-user
# Arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$root" "$work/source"
cd "$work/source"

micromamba create -qy -p "$work/python" --platform linux-aarch64 -c conda-forge python=3.14
python3 -m venv "$work/host"
"$work/host/bin/pip" install -q ninja # the emulated Python starts this one, and the cross compiler
for_aarch64() {
  "$work/host/bin/pip" install -q --upgrade --target "$work/site" --python-version 3.14 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$@"
}
for_aarch64 --no-deps torch==2.10.0 torchvision==0.25.0 # or pip would add the CUDA of x86-64
for_aarch64 filelock typing-extensions sympy networkx jinja2 fsspec numpy pillow tqdm psutil \
  setuptools pybind11 ninja pytest pytest-benchmark hypothesis

emulated() {
  PATH="$work/host/bin:$PATH" PYTHONPATH="$work/site" \
    qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$work/python/bin/python" "$@"
}
CXX=aarch64-linux-gnu-g++ GROUPDIS_CUDA=0 emulated setup.py -q build_ext --inplace
ls groupdis/_kernels_default.*aarch64*.so
emulated -m pytest -q tests/ops -k "not cuda" "$@"
