"""Launches for row programs: one if a team can hold its row, or else one for parts and one for the rest."""

from __future__ import annotations

from ...plan import Axis
from ...views import View, integer
from ..shared import memo_graphs
from ..variant import Route, Variant, divisors
from .operands import Operands
from .runs import FEWEST_THREADS, Runs, Tiling
from .schedule import Schedule, shared_bytes

FILLS_THE_CHIP = 10**6
"""From this many elements, rows are cut into parts if they are too few to give every multiprocessor one."""

STEPS, STEPS_DOWN = 8, 12
"""More steps spread the cost of a thread's start and of its team's exchanges, but leave fewer blocks."""

_PART_SHAPES = (256, 8), (256, 4), (FEWEST_THREADS, 4), (FEWEST_THREADS, 2), (FEWEST_THREADS, 1)
"""Threads and steps, from the largest block."""


def add(schedule: Schedule, operands: Operands, axes: list[Axis]) -> None:
    """The first axis is the row. Where another's elements lie closer, a thread takes rows side by side."""
    if beside := operands.transposed_axis(axes):
        axes = [axes[beside], *axes[:beside], *axes[beside + 1 :]]
        operands = operands._replace(spec=operands.spec._replace(axis=1))
    runs, program = Runs(operands, axes, is_down=bool(beside)), operands.spec.recipe.rows
    assert program is not None
    if not program.stages:
        _add_merged(schedule, runs, _parts(schedule, runs), integer(0))
    elif not _add_whole(schedule, runs):
        parts = _parts(schedule, runs)
        walk = runs.walk_teams(parts)
        variant = _holding(schedule, runs, walk.threads)
        count = walk.threads // parts.team * program.totals * variant.total_lanes
        scratch = schedule.scratch(operands.spec.compute, (count,))
        schedule.launch_teams("row_parts", variant, [*operands.views, scratch], walk, parts)
        _add_merged(schedule, runs, parts, scratch)


def _steps(runs: Runs, steps: int) -> int:
    """Single elements need more of them in flight."""
    return steps if runs.lanes > 1 else 4 * steps


def _are_plenty(schedule: Schedule, runs: Runs, packs: int) -> bool:
    """Whether each multiprocessor gets several blocks of that many packs."""
    return runs.packs * runs.count >= 4 * schedule.device.multiprocessors * packs


def _holding(schedule: Schedule, runs: Runs, threads: int = 0) -> Variant:
    spec, views, widest = runs.operands.spec, runs.operands.views, runs.operands.spec.compute.itemsize
    held = [k for k in runs.operands.large if k < len(spec.inputs) and runs.routes[k] is not Route.SAME]
    variant = runs.variant(schedule.device.capability, threads)
    return variant._replace(held=tuple([k for k in held if views[k].dtype.itemsize <= widest]))


def _add_whole(schedule: Schedule, runs: Runs) -> bool:
    """False, with nothing added, if rows are too long or too few."""
    device, steps = schedule.device, _steps(runs, STEPS_DOWN if runs.is_down else STEPS)
    steps = steps if _are_plenty(schedule, runs, FEWEST_THREADS * steps) else steps // 2
    tiling = runs.in_parts(*runs.tiling(steps, runs.most_threads)[:2], 1)
    walk = runs.walk_teams(tiling)
    if runs.length * runs.count >= FILLS_THE_CHIP and walk.threads < tiling.threads * device.multiprocessors:
        return False
    variant = _holding(schedule, runs, walk.threads)
    for has_memo in (True, False) if memo_graphs(variant.spec.recipe) else (False,):
        if shared_bytes(variant := variant._replace(has_memo=has_memo), tiling) <= device.shared_bytes:
            schedule.launch_teams("whole_rows", variant, runs.operands.views, walk, tiling)
            return True
    return False


def _parts(schedule: Schedule, runs: Runs) -> Tiling:
    """The largest blocks of which each multiprocessor gets several, and can hold two."""
    device, program = schedule.device, runs.operands.spec.recipe.rows
    for threads, steps in _PART_SHAPES:
        steps = _steps(runs, steps)
        if threads > FEWEST_THREADS and not _are_plenty(schedule, runs, threads * steps):
            continue
        tiling = runs.tiling(steps, threads)
        if not (program and program.stages):
            break
        # A part is a whole block's.
        tiling = runs.in_parts(tiling.width, threads // tiling.width, tiling.parts)
        if 2 * shared_bytes(_holding(schedule, runs), tiling) <= device.shared_bytes:
            break
    return tiling


def _add_merged(schedule: Schedule, runs: Runs, parts: Tiling, scratch: View) -> None:
    shares = parts.parts if runs.operands.spec.recipe.map.results else 1
    if scratch.slot is not None and shares > 1:
        # Every share of a row merges all of its parts again, so there are no more than the chip can use.
        groups = runs.count * runs.tiles(parts) // (runs.depth if runs.is_down else parts.parts)
        fewest, most = (-(-blocks * schedule.device.multiprocessors // groups) for blocks in (2, 32))
        shares = min(shares, most, max(fewest, runs.depth // (8 * parts.parts)))
    tiling, count = runs.in_parts(parts.width, parts.team, shares), parts.parts * parts.width
    walk = runs.walk_teams(tiling)
    variant = runs.variant(schedule.device.capability, walk.threads)
    blocks = divisors([(tiling.parts, (1, 0)), (1, (0, count))], variant.is_wide)
    schedule.launch_teams(
        "merged_rows", variant, [*runs.operands.views, scratch], walk, tiling, blocks, count
    )
