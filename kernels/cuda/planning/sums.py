"""Launches for maps with outputs that are sums: one pass leaves partial totals, and one adds them all up."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...graph.graph import NOTHING
from ...plan import Axis, merged_axes
from ...specs import Operand, Recipe, Spec
from ...views import View
from ..launch import Grid
from ..shared import cell_size
from ..variant import MOST_THREADS, NARROW_LIMIT, WARP, Sum, Variant, divisors
from .operands import LONG_RUN, Operands
from .runs import Runs, power_of_two
from .schedule import Schedule

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 4
MOST_STEPS = 32
_PACKS_PER_LINE = 8

_WORTH_CROSSING = 16
"""From this many runs, totals across them leave few partial totals."""


def add(schedule: Schedule, operands: Operands, axes: list[Axis]) -> None:
    spec, device = operands.spec, schedule.device
    sums = [k for k in range(len(spec.inputs), len(operands.views)) if k not in operands.large]
    runs = _runs(operands, axes, sums)
    axes, inner = [*runs.inner, *runs.outer], len(runs.inner)
    along = [k for k in sums if not any(strides[k] for _, strides in runs.inner)]
    down = [k for k in sums if runs.is_down and not axes[inner].strides[k]]
    steps = runs.packs * runs.count // (_THREADS * _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors)
    tiling = runs.tiling(min(max(steps, 1), MOST_STEPS), _THREADS, _PACKS_PER_LINE if down == sums else WARP)

    # Along an axis that the pass folds, an output has a total for each tile or for each part.
    partials, finals = {}, {}
    for k in sums:
        shape, strides = [length for length, _ in axes], tuple([strides[k] for _, strides in axes])
        if k in along:
            shape[:inner] = [runs.tiles(tiling)] + [1] * (inner - 1)
        if k in down:
            shape[inner] = tiling.parts
        if any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True)):
            partials[k] = schedule.scratch(spec.compute, tuple(shape), 0 if k in along else inner)
            finals[k] = operands.views[k]._replace(shape=tuple(shape), strides=strides)

    def redirected(j: int) -> Axis:
        folded = along if j < inner else down if j == inner else []
        strides = enumerate(axes[j].strides)
        return Axis(
            axes[j].length,
            tuple([partials[k].strides[j] if k in partials and k not in folded else n for k, n in strides]),
        )

    runs.redirect(operands.with_outputs(partials), list(map(redirected, range(len(axes)))))
    per_part = {k: partials[k].strides[inner] for k in down if k in partials}
    walk = runs.walk_teams(
        tiling, per_part, {k: partials[k].strides[0] if k in partials else 0 for k in along}
    )
    variant = runs.variant(device.capability, walk.threads)._replace(
        threads=_THREADS, summed=tuple(down if runs.is_down else along)
    )
    schedule.launch_teams("summing", variant, runs.operands.views, walk, tiling)
    if partials:
        _finish(schedule, variant, [*partials.values()], [*finals.values()])


def _runs(operands: Operands, axes: list[Axis], sums: Sequence[int]) -> Runs:
    """Threads step along a run if every sum does, or else across runs, along the axis that most sums do."""
    if len(axes) == 1:
        return Runs(operands, axes)
    if (j := operands.transposed_axis(axes)) and axes[0].length % operands.lanes:
        # Ragged rows could not be stored in packs. Across them, a warp's elements at least lie together.
        axes = [axes[j], *axes[:j], *axes[j + 1 :]]
    folds = [sum(not strides[k] for k in sums) for _, strides in axes]
    are_many = [length >= _WORTH_CROSSING for length, _ in axes]
    j = max(range(1, len(axes)), key=lambda j: (folds[j] * are_many[j], folds[j], axes[j].length))
    folds_all, is_short = folds[j] == len(sums), axes[0].length * operands.itemsize < LONG_RUN
    is_better_across = (is_short and folds_all and are_many[j]) or operands.transposed_axis(axes)
    if folds[0] == len(sums) and not is_better_across:
        return Runs(operands, axes)
    inner = operands.run_axes(axes[:j]) if folds_all else 1
    run, rows, rest = axes[:inner], axes[j], axes[inner:j] + axes[j + 1 :]
    length, lanes = math.prod([axis.length for axis in run]), operands.lanes
    # Rows that end inside a pack, or are very short, are taken several at a time.
    together = max(
        lanes // math.gcd(length % lanes, lanes), power_of_two(-(-_PACKS_PER_LINE * lanes // length))
    )
    if not (folds_all and 1 < together < rows.length and operands.are_contiguous([*run, rows])):
        return Runs(operands, [*run, rows, *rest], inner, is_down=True)
    groups = Axis(-(-rows.length // together), tuple([together * stride for stride in rows.strides]))
    axes = [*run, Axis(together, rows.strides), groups, *rest]
    return Runs(operands, axes, inner + 1, is_down=True, size=length * rows.length)


def _finish(schedule: Schedule, first: Variant, partials: list[View], finals: list[View]) -> None:
    loops = [
        merged_axes(pair[0].shape, pair, range(pair[0].ndim)) for pair in zip(partials, finals, strict=True)
    ]
    is_wide = max(partial.size for partial in partials) >= NARROW_LIMIT // WARP
    jobs = tuple([_job(axes, loops, is_wide) for axes in loops])
    read, written = (tuple([Operand(view.dtype) for view in side]) for side in (partials, finals))
    spec = Spec(Recipe(NOTHING, combine=first.spec.recipe.combine), read, written)
    variant = Variant(spec, first.capability, 1, (), is_aligned=first.is_aligned, is_wide=is_wide)
    threads = max(math.prod([axis.length for axis in job.grid]) for job in jobs)
    grid = Grid(len(jobs) * -(-threads // MOST_THREADS), MOST_THREADS, MOST_THREADS * cell_size(variant))
    schedule.add("finishing", variant, grid, partials + finals, jobs)


def _job(axes: Sequence[Axis], loops: Sequence[Sequence[Axis]], is_wide: bool) -> Sum:
    """For a loop over partial totals and an output. Jobs must be of one type, so all get as many axes."""

    def padded(is_kept: bool) -> list[Axis]:
        own, *others = ([a for a in loop if bool(a.strides[1]) == is_kept] for loop in (axes, *loops))
        return own + [Axis(1, (0, 0))] * (max(1, *map(len, others)) - len(own))

    kept, reduced = padded(True), padded(False)
    elements, terms = (math.prod([axis.length for axis in side]) for side in (kept, reduced))
    width = power_of_two(min(8, elements)) if axes[0].strides[1] else 1  # 8 floats fill a sector
    team = power_of_two(min(MOST_THREADS // width, -(-terms // 4)))
    grid = divisors([(width, (1, 0)), (team, (0, 1)), (-(-elements // width), (width, 0))], is_wide)
    return Sum(grid, width, team, elements, divisors(kept, is_wide), terms, divisors(reduced, is_wide))
