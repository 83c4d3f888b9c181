import sys

import pytest

from scripts.gpu_check import Stage, run


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ([sys.executable, "-c", "pass"], "passed"),
        ([sys.executable, "-c", "raise SystemExit(1)"], "FAILED"),
        ([sys.executable, "-c", "import time; time.sleep(60)"], "out of time"),
        (["no-such-sanitizer"], "FAILED: no no-such-sanitizer"),
    ],
)
def test_a_stage_passes_only_if_its_command_does(command, verdict, tmp_path):
    assert run(Stage("stage", 2, command), tmp_path).startswith(f"| stage | {verdict} |")
