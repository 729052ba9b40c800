"""Launches for maps whose outputs all have the loop's shape."""

from __future__ import annotations

from ...plan import Axis
from ..launch import Grid, Kernel
from ..variant import Route
from .operands import Operands
from .runs import Runs
from .schedule import Schedule

_THREADS = 256


def add(schedule: Schedule, operands: Operands, axes: list[Axis]) -> bool:
    """False, with nothing added, if no packs are aligned both in a mask and in another output."""
    runs = Runs(operands, axes, operands.run_axes(axes))
    if operands.writes_mask and Route.LANES in runs.routes[len(operands.spec.inputs) :]:
        return False
    walk, packs = runs.walk_packs(), _packs(runs)
    kernel = Kernel("mapping", runs.variant(schedule.device.capability, walk.threads), (_THREADS, packs))
    schedule.add(kernel, Grid(-(-walk.threads // (_THREADS * packs)), _THREADS), operands.views, walk)
    return True


def _packs(runs: Runs) -> int:
    """For each thread. Narrow accesses need more of them in flight."""
    return 4 if runs.lanes == 1 else 2 if len(runs.inner) + len(runs.outer) == 1 else 1
