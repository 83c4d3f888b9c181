"""Everything that only a GPU can check, in one command that needs no network.

It takes the installed kernels or, if those do not run, builds them in place for the card that is
present. It then runs the CUDA tests, compute-sanitizer and the benchmarks, and writes a summary and
their logs. Each stage has a time limit, and a stage that fails or runs out does not stop the next.
"""

import argparse
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


class Stage(NamedTuple):
    name: str
    seconds: int
    command: list[str]
    environment: tuple[tuple[str, str], ...] = ()


def sanitizer(tool: str) -> Stage:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", "kns=groupdis", *PYTEST, "tests/ops", "-k", "cuda and float32"]
    # Without the cache, each tensor is an allocation whose bounds the tool knows.
    return Stage(tool, 130, command, (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),))


def tests(name: str, *selection: str) -> Stage:
    return Stage(name, 130, [*PYTEST, *selection], (("GROUPDIS_TEST_HUGE", "1"),))


# Without the kernels, every later stage would skip its tests or time the twins.
_PROBE = "from groupdis.ops._gpus import obstacle; raise SystemExit(obstacle(0) or 0)"
KERNELS = Stage("kernels", 60, [sys.executable, "-c", _PROBE])
BUILD = Stage(
    "build", 240, [sys.executable, "setup.py", "build_ext", "--inplace"], (("GROUPDIS_CUDA", "1"),)
)
CHECKS = [
    tests("ops", "tests/ops", "tests/test_op_integration.py", "-k", "cuda"),
    tests("huge", "tests/test_huge.py", "-k", "cuda"),
    tests("training", *(f"tests/test_{n}.py" for n in ("data", "training", "runs")), "-k", "cuda"),
    tests("graphs-and-streams", "tests/test_gpu_training.py"),
    tests("examples", "tests/test_examples.py", "-k", "main_job or transitions"),
    *map(sanitizer, ["memcheck", "racecheck", "synccheck"]),
]
# In order of importance, since compiling the baselines may use up the time.
BENCHMARKS = {
    "batches": ["benchmarks/test_batches.py"],
    "inference": ["benchmarks/test_inference.py"],
    "steps": ["benchmarks/test_steps.py", "-k", "own"],
    "ops": ["benchmarks/test_ops.py"],
    "large-steps": ["benchmarks/test_steps.py", "-k", "1024", "-m", "long"],
}


def run(stage: Stage, out: Path) -> str:
    """Return the stage's line of the summary."""
    if not shutil.which(stage.command[0]):
        return f"| {stage.name} | not run: there is no {stage.command[0]} | |"
    start = time.monotonic()
    with (out / f"{stage.name}.log").open("w") as log:
        environment = os.environ | dict(stage.environment)
        process = subprocess.Popen(stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            verdict = "passed" if process.wait(stage.seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then prints what it has
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
    return f"| {stage.name} | {verdict} | {time.monotonic() - start:.0f} |"


def get_kernels(out: Path) -> list[str]:
    """Return the summary's first lines. The last says whether the kernels run."""
    line = run(KERNELS, out)
    return [line] if "passed" in line else [run(BUILD, out), run(KERNELS, out)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check", help="for the results")
    parser.add_argument(
        "--seconds", type=int, default=470, help="the time limit of the whole check"
    )
    parser.add_argument(
        "--only", nargs="+", choices=["checks", *BENCHMARKS], help="these parts only"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU")
    deadline = time.monotonic() + options.seconds
    options.out.mkdir(parents=True, exist_ok=True)
    # As in an installation, a newer card's code is made from the PTX of sm_80.
    card = torch.cuda.get_device_capability()
    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{} {}.{}".format(*min(card, (8, 0)), *card)
    wanted = options.only or ["checks", *BENCHMARKS]

    lines = get_kernels(options.out)
    if "passed" in lines[-1]:
        with ThreadPoolExecutor(len(CHECKS)) as pool:  # these are not timed, so they share the card
            lines += pool.map(
                lambda stage: run(stage, options.out), CHECKS if "checks" in wanted else []
            )
        for name in (name for name in BENCHMARKS if name in wanted):
            left = int(deadline - time.monotonic()) - 5
            stage = Stage(f"benchmark-{name}", left, [*PYTEST, *BENCHMARKS[name]])
            lines.append(
                run(stage, options.out) if left > 0 else f"| {stage.name} | out of time | |"
            )

    source_hash = runpy.run_path(str(ROOT / "groupdis/_sources.py"))["source_hash"](ROOT / "csrc")
    heading = f"# {torch.cuda.get_device_name()}, torch {torch.__version__}, csrc {source_hash}"
    summary = "\n".join([heading, "", "| stage | result | seconds |", "|---|---|---|", *lines, ""])
    tables = [log.read_text() for log in sorted(options.out.glob("benchmark-*.log"))]
    (options.out / "summary.md").write_text("\n".join([summary, *tables]))
    print(summary)
    sys.exit(any("FAILED" in line or "out of time" in line for line in lines))


if __name__ == "__main__":
    main()
