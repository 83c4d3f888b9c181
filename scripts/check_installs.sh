#!/usr/bin/env bash
# The slow ways to install, each used from outside the checkout. Name cases to run only those.
# It needs an index with torch 2.11, micromamba for the cases cpu_torch and nvcc_12, and clang++.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$root/.python-version" "$work" # for pyenv
cd "$work"
unset PYTHONPATH
git clone -q "$root" source

# A fresh environment that borrows the dependencies of `base`, which saves unpacking torch again.
python3 -m venv base
base/bin/pip install -q torch==2.14.1 torchvision==0.29.1 build
(cd source && ../base/bin/python -m build -q --sdist -o ../dist)
base/bin/pip wheel -q --no-deps -w dist ./source
base/bin/pip install -q dist/*.whl
base/bin/pip uninstall -qy groupdis
fresh() {
  python3 -m venv "$1"
  echo "$work"/base/lib/python*/site-packages >"$(echo "$1"/lib/python*/site-packages)/base.pth"
}

main_job() { # the environment, and what doctor must say of the CUDA kernels
  "$1/bin/python" -m groupdis doctor | tee doctor.txt | sed -n 1,4p
  grep -Eq "CUDA kernels +$2" doctor.txt
  "$1/bin/python" source/examples/train_cmnist.py --steps 100 --out "run-$1"
  test -s "run-$1/report.html"
}

op_tests() {
  mkdir -p outside
  cp -r source/tests outside
  (cd outside && "../$1/bin/python" -m pytest -q tests/ops)
}

without_nvcc() {
  local kept="" folder
  for folder in ${PATH//:/ }; do [[ -x $folder/nvcc ]] || kept+=":$folder"; done
  env -u CUDA_HOME -u CUDA_PATH PATH="${kept#:}" "$@"
}

from_file() {
  fresh "$1"
  "$1/bin/pip" install -q "$2"
  main_job "$1" sm_
}
wheel() { from_file wheel dist/*.whl; }
sdist() { from_file sdist dist/*.tar.gz; }

git_without_nvcc() { # so the one in NVIDIA's wheels builds the kernels
  git clone -q source hidden
  sed -i 's|^USUAL_HOME = .*|USUAL_HOME = "/nowhere"|' hidden/groupdis/_toolkits.py
  git -C hidden -c user.name=check -c user.email=check commit -qam "Hide the usual toolkit"
  fresh plain
  without_nvcc plain/bin/pip install -q "git+file://$work/hidden"
  main_job plain sm_
}

clang() {
  fresh clanged
  rm -rf source/build
  CXX=clang++ GROUPDIS_CUDA=1 clanged/bin/pip install -q ./source
  main_job clanged sm_
  op_tests clanged
}

torch_2_11() {
  python3 -m venv older
  older/bin/pip install -q "torch==2.11.*" dist/*.whl
  op_tests older
}

cpu_torch() {
  local version
  version=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  micromamba create -qy -p "$work/cpu" -c conda-forge "python=$version" pytorch-cpu pytest hypothesis pip torchvision pillow tqdm filelock
  cpu/bin/python -m pip install -q --no-deps dist/*.whl
  cpu/bin/python -c "import torch; assert torch.version.cuda is None; print(torch.__version__)"
  op_tests cpu
}

nvcc_12() {
  micromamba create -qy -p "$work/cuda12" -c conda-forge "cuda-version=12.6" cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static
  fresh twelve
  rm -rf source/build
  CUDA_HOME=$work/cuda12 twelve/bin/pip install -q ./source
  main_job twelve "sm_75 sm_80 sm_90$"
}

no_compiler() {
  fresh bare
  if CXX=no-such-compiler bare/bin/pip install ./source >install.log 2>&1; then return 1; fi
  grep "needs a C++17 compiler" install.log
}

for case in ${@:-wheel sdist git_without_nvcc torch_2_11 cpu_torch nvcc_12 clang no_compiler}; do
  echo "== $case"
  "$case"
done
echo "Every case passed."
