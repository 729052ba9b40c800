"""The logic of ci/gpu.sh, with stand-ins for what it runs. Time on a GPU is too dear to find its faults."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gpuact as ga
from benchmarks import tunings
from tests import emulator
from tests.backends import needs_emulator
from tests.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bash and GNU's tools")

STAND_IN = """#!/bin/bash
echo "$(basename "$0") $*" >>"$CALLS"
[[ $* != *--collect-only* ]] || printf 'tests/a.py::one\\ntests/a.py::two\\n'
[[ -z $FAILS || $* != *$FAILS* ]]
"""
STAGES = {"smoke", "versions", "tests", "memcheck", "racecheck", "accuracy", "warm", "speed", "llama"}


def rehearse(folder, *stages, fails=""):
    """The exit status, each stage's outcome, and the commands in order."""
    for name in ("python3", "nvidia-smi", "compute-sanitizer"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    settings = {"PATH": f"{folder}:{os.environ['PATH']}", "CALLS": folder / "calls", "FAILS": fails}
    status = subprocess.run(
        [ROOT / "ci/gpu.sh", folder, *stages], env=settings, capture_output=True
    ).returncode
    outcomes = {
        line.split()[0]: line.split()[-1] for line in (folder / "stages.txt").read_text().splitlines()
    }
    return status, outcomes, (folder / "calls").read_text().splitlines()


def test_every_stage_runs_and_the_model_is_last(tmp_path):
    status, outcomes, calls = rehearse(tmp_path)
    assert (status, outcomes) == (0, dict.fromkeys(STAGES, "passed"))
    assert calls[-1] == "python3 -m benchmarks.llama --device cuda"
    assert {call.split()[2] for call in calls if "--tool" in call} == {"memcheck", "racecheck"}


@pytest.mark.parametrize("fails", ["import cupy, torch", "-k smoke"])
def test_a_failed_smoke_test_stops_everything(tmp_path, fails):
    assert rehearse(tmp_path, fails=fails)[:2] == (1, {"smoke": "FAILED"})


def test_another_failure_stops_nothing(tmp_path):
    status, outcomes, _ = rehearse(tmp_path, fails="--tool racecheck")
    assert (status, outcomes) == (1, dict.fromkeys(STAGES, "passed") | {"racecheck": "FAILED"})


def test_stages_can_be_chosen(tmp_path):
    assert rehearse(tmp_path, "llama")[:2] == (0, {"llama": "passed"})


@needs_emulator
@pytest.mark.parametrize(
    ("choices", "call"),
    [
        (tunings.MAPS, ga.relu),
        (tunings.SUMS, lambda x: ga.bias_act.backward(x, x[0], x, activation="relu")),
        (tunings.ROWS, ga.softmax),
    ],
    ids=["maps", "sums", "rows"],
)
def test_each_tuning_launches_something_of_its_own(cuda, choices, call):
    with emulator.recording(executes=False) as launches:
        x, seen = cuda.xp.empty((2**14, 4096), np.float16), set()
        for tuning in choices.values():
            launches.clear()
            with tunings.applied(tuning):
                call(x)
            seen.add(launches[0][:4])
    assert len(seen) == len(choices)
