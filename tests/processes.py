"""Running code in a fresh interpreter, for what is decided once per process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
HANG_SECONDS = 240


def run_python(*arguments, cwd=ROOT, **environment):
    """The output of an interpreter that must succeed and warn of nothing. A variable set to None is unset."""
    environment = os.environ | {"PYTHONPATH": ROOT} | environment
    process = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert (process.returncode, process.stderr) == (0, ""), process.stdout + process.stderr
    return process.stdout.strip()


def run_script(script, **options):
    """Like `run_python`, for indented code that has `np` and `ga` imported."""
    return run_python("-c", "import numpy as np, gpuact as ga\n" + textwrap.dedent(script), **options)
