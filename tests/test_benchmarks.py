"""The benchmarks are too long to run here, so this only keeps their imports from going stale."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
NEED_OTHER_LIBRARIES = {"accelerator", "job_shop"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Some benchmarks are for Linux only.")
def test_every_benchmark_can_be_imported():
    names = sorted({x.stem for x in FOLDER.glob("*.py")} - NEED_OTHER_LIBRARIES)
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
