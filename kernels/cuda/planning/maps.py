"""Launches for maps whose outputs all have the loop's shape."""

from __future__ import annotations

from ...plan import Axis
from ..launch import Grid
from ..variant import Route
from .operands import Operands
from .runs import Runs
from .schedule import Schedule

THREADS = 256


def add(schedule: Schedule, operands: Operands, axes: list[Axis]) -> bool:
    """False, with nothing added, if no packs are aligned both in a mask and in another output."""
    runs = Runs(operands, axes, operands.run_axes(axes))
    if operands.writes_mask and Route.LANES in runs.routes[len(operands.spec.inputs) :]:
        return False
    walk, packs = runs.walk_packs(), _packs(runs)
    variant = runs.variant(schedule.device.capability, walk.threads)._replace(threads=THREADS, packs=packs)
    grid = Grid(-(-walk.threads // (THREADS * packs)), THREADS)
    schedule.add("mapping", variant, grid, operands.views, walk)
    return True


def _packs(runs: Runs) -> int:
    """On several axes, each further pack takes divisions to find."""
    return runs.packs_in_flight if runs.lanes == 1 or len(runs.inner) + len(runs.outer) == 1 else 1
