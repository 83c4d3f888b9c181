import sys

import pytest

from scripts import gpu_check
from scripts.gpu_check import Stage, run


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ([sys.executable, "-c", "pass"], "passed"),
        ([sys.executable, "-c", "raise SystemExit(1)"], "FAILED"),
        ([sys.executable, "-c", "import time; time.sleep(60)"], "out of time"),
        (["no-such-sanitizer"], "not run: there is no no-such-sanitizer"),
    ],
)
def test_a_stage_passes_only_if_its_command_does(command, verdict, tmp_path):
    assert run(Stage("stage", 2, command), tmp_path).startswith(f"| stage | {verdict} |")


@pytest.mark.parametrize(
    ("installed", "builds", "expected"),
    [
        (True, False, ["kernels | passed"]),
        (False, True, ["build | passed", "kernels | passed"]),
        (False, False, ["build | passed", "kernels | FAILED"]),
    ],
)
def test_it_builds_only_if_the_kernels_do_not_run(
    installed, builds, expected, tmp_path, monkeypatch
):
    library = tmp_path / "library"
    if installed:
        library.touch()
    monkeypatch.setattr(gpu_check, "KERNELS", Stage("kernels", 9, ["ls", str(library)]))
    command = ["touch" if builds else "true", str(library)]
    monkeypatch.setattr(gpu_check, "BUILD", Stage("build", 9, command))
    assert [line[2:].rsplit(" | ", 1)[0] for line in gpu_check.get_kernels(tmp_path)] == expected
