"""Picks the kernels and their grids for a recipe on a GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph.graph import NOTHING
from ..plan import Allocate, Axis, Launch, Planner, loop_order, merged_axes
from ..specs import BIT, Operand, Recipe, Spec, Virtual
from ..views import Shape, View
from . import driver
from .launch import Kernel
from .runs import LONG_RUN, Operands, Runs, Tiling, power_of_two
from .variant import (
    MOST_THREADS,
    NARROW_LIMIT,
    WARP,
    WIDEST_ACCESS,
    Route,
    Sum,
    Variant,
    Walk,
    axis,
    memo_graphs,
    slot_size,
    slots,
)

FILLS_THE_CHIP = 10**6
"""From this many elements, rows are cut into parts if they are too few to give every multiprocessor one."""

_SUM_THREADS = 256
_LONGEST_CHAIN = 32
_WORTH_HOPPING = 16
"""Runs, from which totals across them make few partial totals."""


class MapShape(NamedTuple):
    """For benchmarks to vary."""

    threads: int = 256
    """In a block."""
    vectors: int = 2
    """16-byte accesses per thread, on contiguous arrays."""


DEFAULT_SHAPE = MapShape()


class CudaPlanner(Planner):
    """For the GPU of that index. `residues` are the slots' addresses modulo 16; later slots are aligned."""

    def __init__(
        self,
        allocate: Allocate,
        launch: Callable[[Launch], None],
        device: int,
        residues: Sequence[int],
        map_shape: MapShape = DEFAULT_SHAPE,
    ) -> None:
        super().__init__(allocate, launch)
        self.device, self.residues, self.map_shape = driver.device(device), residues, map_shape

    def _operands(
        self, recipe: Recipe, inputs: list[View], outputs: list[View], axes: Sequence[Axis], axis: int = 0
    ) -> Operands:
        views, residues = inputs + outputs, self.residues
        read, written = (tuple([Operand(view.dtype) for view in side]) for side in (inputs, outputs))
        spec = Spec(recipe, read, written, axis)
        starts = [
            view.offset
            + (
                0
                if view.dtype is BIT or view.slot is None or view.slot >= len(residues)
                else residues[view.slot]
            )
            for view in views
        ]
        large = [
            k
            for k, view in enumerate(views)
            if (view.dtype is BIT or not isinstance(view.dtype, Virtual))
            and all(a.strides[k] or a.length == 1 for a in axes)
        ]
        return Operands(spec, views, starts, large)

    def _launch_walk(
        self,
        name: str,
        variant: Variant,
        views: Sequence[View],
        walk: Walk,
        tiling: Tiling,
        totals: int,
        *more: Any,
    ) -> None:
        held, threads = _held_bytes(variant, tiling), tiling.threads
        kernel = Kernel(self.device, name, variant, (), views, walk._replace(exchange=held), *more)
        shared_bytes = held + _exchange_bytes(variant, tiling, totals)
        self.launch(kernel.launcher(-(-walk.threads // threads), threads, shared_bytes))

    # Maps

    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View]) -> None:
        views, masks = inputs + outputs, [view for view in outputs if view.dtype is BIT]
        axes = merged_axes(shape, views, loop_order(shape, masks + outputs + inputs))
        axes = axes or [Axis(1, tuple([view.dtype.itemsize for view in views]))]
        operands = self._operands(recipe, inputs, outputs, axes)
        if any(output.shape != shape for output in outputs):
            self._add_sums(operands, axes)
            return
        runs = Runs(operands, axes, operands.flat_axes(axes))
        values = range(len(outputs) - len(masks))
        if masks and any(runs.route(len(inputs) + k) is Route.LANES for k in values):
            # No packs are aligned in both a mask and this output. The masks go first, in case it is an input.
            for chosen in (slice(len(values), None), slice(len(values))):
                graph = recipe.map._replace(results=recipe.map.results[chosen]).pruned()
                self.add(recipe._replace(map=graph), shape, inputs, outputs[chosen])
            return
        kernel, walk, packs = _map_kernel(self.device, runs, self.map_shape)
        self.launch(kernel.launcher(-(-walk.threads // packs), self.map_shape.threads))

    # Sums

    def _add_sums(self, operands: Operands, axes: list[Axis]) -> None:
        """One pass leaves partial totals of every output that is a sum, and one more adds them all up."""
        spec, views = operands.spec, [*operands.views]
        sums = [k for k in range(len(spec.inputs), len(views)) if k not in operands.large]
        runs = _runs_for_sums(operands, axes, sums)
        along = [k for k in sums if not any(strides[k] for _, strides in runs.inner)]
        down = [k for k in sums if runs.is_down and not runs.outer[0].strides[k]]
        packs = runs.packs * math.prod([length for length, _ in runs.outer])
        steps = min(_LONGEST_CHAIN, max(1, packs // (4 * _SUM_THREADS * self.device.multiprocessors)))
        tiling = runs.tiling(steps, _SUM_THREADS, narrowest=8 if len(down) == len(sums) else WARP)

        axes, inner = [*runs.inner, *runs.outer], len(runs.inner)
        strides, jobs = [[*a.strides] for a in axes], []
        per_tile: dict[int, int] = {}
        per_part: dict[int, int] = {}
        for k in sums:
            # Each axis, as the partial totals have it: its length, and the output's stride along it.
            lengths = [length for length, _ in axes]
            if k in along:
                lengths[:inner] = [runs.tiles(tiling)] + [1] * (inner - 1)
            if k in down:
                lengths[inner] = tiling.parts
            final = [a.strides[k] for a in axes]
            per_tile |= {k: 0} if k in along else {}
            if all(n == 1 or stride for n, stride in zip(lengths, final, strict=True)):
                continue
            partial = self.allocate(spec.compute, tuple(lengths), range(len(axes)))
            jobs.append((partial, views[k]._replace(shape=partial.shape, strides=tuple(final))))
            views[k] = partial
            for j, stride in enumerate(partial.strides):
                strides[j][k] = 0 if (k in along and j < inner) or (k in down and j == inner) else stride
            per_tile |= {k: partial.strides[0]} if k in along else {}
            per_part |= {k: partial.strides[inner]} if k in down else {}

        axes = [Axis(length, tuple(new)) for (length, _), new in zip(axes, strides, strict=True)]
        placed = self._operands(spec.recipe, views[: len(spec.inputs)], views[len(spec.inputs) :], axes)
        runs = runs.with_operands(placed._replace(large=operands.large), axes)
        walk = runs.walk_teams(tiling, per_part=per_part, per_tile=per_tile)
        variant = runs.variant(self.device.capability, walk)._replace(
            summed=tuple(down if runs.is_down else along)
        )
        self._launch_walk(
            "summing", variant, views, walk, tiling, sum(map(variant.sum_lanes, variant.summed))
        )
        if jobs:
            self._finish_sums(spec.recipe, jobs)

    def _finish_sums(self, recipe: Recipe, jobs: Sequence[tuple[View, View]]) -> None:
        partials, finals = ([*side] for side in zip(*jobs, strict=True))
        operands = self._operands(Recipe(NOTHING, combine=recipe.combine), partials, finals, [])
        loops = [merged_axes(partial.shape, [partial, final], range(partial.ndim)) for partial, final in jobs]
        is_wide = max(partial.size for partial in partials) >= NARROW_LIMIT // WARP
        sums = tuple([_sum(axes, loops, is_wide) for axes in loops])
        is_aligned = all(
            operands.starts[k] % v.dtype.itemsize == 0 and all(n % v.dtype.itemsize == 0 for n in v.strides)
            for k, v in enumerate(operands.views)
        )
        variant = Variant(
            operands.spec, self.device.capability, 1, (), is_aligned=is_aligned, is_wide=is_wide
        )
        threads = max(math.prod([item.length for item in job.grid]) for job in sums)
        kernel = Kernel(self.device, "finishing", variant, (), operands.views, sums)
        blocks = len(sums) * -(-threads // MOST_THREADS)
        self.launch(kernel.launcher(blocks, MOST_THREADS, MOST_THREADS * variant.spec.compute.itemsize))

    # Rows

    def add_rows(
        self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View], axis: int
    ) -> None:
        """One launch if a team can hold its row. Else one for the totals of parts, and one for the rest."""
        rows, views, device = recipe.rows, inputs + outputs, self.device
        assert rows is not None
        others = merged_axes(shape, views, [j for j in loop_order(shape, views) if j != axis])
        axes = [Axis(shape[axis], tuple([view.strides[axis] for view in views]))]
        axes += others or [Axis(1, (0,) * len(views))]
        operands = self._operands(recipe, inputs, outputs, axes)
        if beside := operands.transposed_axis(axes):
            axes.insert(0, axes.pop(beside))
            operands = operands._replace(spec=operands.spec._replace(axis=1))
        runs = Runs(operands, axes, is_down=bool(beside))
        if not rows.stages:
            self._merge_rows(runs, self._parts(runs), View(np.dtype(np.uint8), (), ()), 0)
            return
        tiling = runs.tiling(4 if runs.lanes > 1 else 16, MOST_THREADS, is_one_part=True)
        walk = runs.walk_teams(tiling, has_parts=False)
        variant = self._holding(runs, walk)
        totals = max(len(stage.terms.results) for stage in rows.stages) * variant.total_lanes
        if math.prod(shape) < FILLS_THE_CHIP or walk.threads >= tiling.threads * device.multiprocessors:
            room = device.shared_bytes - _exchange_bytes(variant, tiling, totals)
            for candidate in [variant._replace(has_memo=True)] * bool(memo_graphs(recipe)) + [variant]:
                if _held_bytes(candidate, tiling) <= room:
                    self._launch_walk("whole_rows", candidate, views, walk, tiling, totals)
                    return
        tiling = self._parts(runs, variant, totals)
        walk = runs.walk_teams(tiling)
        count = walk.threads // tiling.team * rows.totals * variant.total_lanes
        scratch = self.allocate(operands.spec.compute, (count,), (0,))
        self._launch_walk("row_parts", self._holding(runs, walk), [*views, scratch], walk, tiling, totals)
        self._merge_rows(runs, tiling, scratch, totals)

    def _holding(self, runs: Runs, walk: Walk) -> Variant:
        (spec, views, _, large), variant = runs.operands, runs.variant(self.device.capability, walk)
        held = [k for k in large if k < len(spec.inputs) and variant.routes[k] is not Route.SAME]
        return variant._replace(
            held=tuple([k for k in held if views[k].dtype.itemsize <= spec.compute.itemsize])
        )

    def _parts(self, runs: Runs, holding: Variant | None = None, totals: int = 0) -> Tiling:
        """The largest blocks that leave plenty for each multiprocessor, and room for a second one there."""
        packs = runs.packs * math.prod([length for length, _ in runs.outer])
        for threads, steps in ((256, 8), (256, 4), (128, 4), (128, 2), (128, 1)):
            steps *= 1 if runs.lanes > 1 else 4
            tiling = runs.tiling(steps, threads)
            if holding:
                tiling = runs.in_parts(tiling._replace(team=threads // tiling.width), tiling.parts)
                if (
                    2 * (_held_bytes(holding, tiling) + _exchange_bytes(holding, tiling, totals))
                    > self.device.shared_bytes
                ):
                    continue
            if threads == 128 or packs >= 4 * self.device.multiprocessors * threads * steps:
                break
        return tiling

    def _merge_rows(self, runs: Runs, parts: Tiling, scratch: View, totals: int) -> None:
        recipe, multiprocessors = runs.operands.spec.recipe, self.device.multiprocessors
        shares = parts.parts if recipe.map.results else 1
        if totals and shares > 1:
            # Every share merges all parts again, so there are no more of them than the chip needs.
            groups = runs.walk_teams(parts).threads // (parts.threads * parts.parts)
            cheap = max(-(-2 * multiprocessors // groups), runs.depth // (8 * parts.parts))
            shares = min(shares, cheap, -(-32 * multiprocessors // groups))
        tiling = runs.in_parts(parts, shares)
        walk, count = runs.walk_teams(tiling), parts.parts * parts.width
        variant = runs.variant(self.device.capability, walk)
        blocks = axis(tiling.parts, (1, 0), variant.is_wide), axis(1, (0, count), variant.is_wide)
        self._launch_walk(
            "merged_rows", variant, [*runs.operands.views, scratch], walk, tiling, totals, blocks, count
        )


def _held_bytes(variant: Variant, tiling: Tiling) -> int:
    return (
        tiling.steps * tiling.threads * slots(variant)[1] * slot_size(variant)
        if variant.held or variant.has_memo
        else 0
    )


def _exchange_bytes(variant: Variant, tiling: Tiling, totals: int) -> int:
    if tiling.width * tiling.team <= WARP:
        return 0
    return tiling.threads // WARP * tiling.width * totals * variant.spec.compute.itemsize


def _map_kernel(device: driver.Device, runs: Runs, shape: MapShape) -> tuple[Kernel, Walk, int]:
    """With its walk, and the packs of a block."""
    walk, is_one_row = runs.walk_packs(), len(runs.inner) + len(runs.outer) == 1
    # Narrow accesses need more of them in flight.
    packs = 4 if runs.lanes == 1 else shape.vectors if is_one_row else 1
    variant, options = runs.variant(device.capability, walk), (shape.threads, packs)
    return Kernel(device, "mapping", variant, options, runs.operands.views, walk), walk, shape.threads * packs


def _runs_for_sums(operands: Operands, axes: list[Axis], sums: Sequence[int]) -> Runs:
    """Threads step along a run if every sum does, or else across runs, along the axis that most sums do."""
    itemsize, lanes = operands.spec.storage.itemsize, operands.lanes
    folded = [sum(not strides[k] for k in sums) for _, strides in axes]
    if len(axes) == 1:
        return Runs(operands, axes)
    hop = max(
        range(1, len(axes)),
        key=lambda j: (folded[j] * (axes[j].length >= _WORTH_HOPPING), folded[j], axes[j].length),
    )
    folds_all, is_long = folded[hop] == len(sums), axes[0].length * itemsize >= LONG_RUN
    is_better_along = is_long or not folds_all or axes[hop].length < _WORTH_HOPPING
    if folded[0] == len(sums) and is_better_along and not operands.transposed_axis(axes):
        return Runs(operands, axes)
    inner = operands.flat_axes(axes[:hop]) if folds_all else 1
    run, rows, rest = axes[:inner], axes[hop], axes[inner:hop] + axes[hop + 1 :]
    length = math.prod([n for n, _ in run])
    # Rows that end inside a pack, or are very short, are taken several at a time.
    together = max(lanes // math.gcd(length, lanes), power_of_two(-(-8 * lanes // length)))
    if folds_all and 1 < together < rows.length and operands.are_contiguous([*run, rows]):
        size, run = length * rows.length, [*run, Axis(together, rows.strides)]
        rows = Axis(-(-rows.length // together), tuple([together * stride for stride in rows.strides]))
        return Runs(operands, [*run, rows, *rest], len(run), is_down=True, size=size)
    return Runs(operands, [*run, rows, *rest], inner, is_down=True)


def _sum(axes: Sequence[Axis], loops: Sequence[Sequence[Axis]], is_wide: bool) -> Sum:
    """The job for a loop over partial totals and an output. It gets as many axes as any of `loops`."""

    def padded(is_kept: bool) -> tuple[Any, ...]:
        own, *others = ([a for a in loop if bool(a.strides[1]) == is_kept] for loop in (axes, *loops))
        own += [Axis(1, (0, 0))] * (max(1, *map(len, others)) - len(own))
        return tuple([axis(*item, is_wide) for item in own])

    kept, reduced = padded(True), padded(False)
    elements, terms = (math.prod([item.length for item in side]) for side in (kept, reduced))
    width = min(8, power_of_two(elements)) if axes[0].strides[1] else 1
    team = min(MOST_THREADS // width, power_of_two(-(-terms // 4)))
    grid = (width, (1, 0)), (team, (0, 1)), (-(-elements // width), (width, 0))
    return Sum(tuple([axis(*item, is_wide) for item in grid]), width, team, elements, kept, terms, reduced)


def flat(
    recipe: Recipe, dtype: np.dtype, inputs: int, device: int, map_shape: MapShape = DEFAULT_SHAPE
) -> Launch:
    """For contiguous arrays of one dtype and any one size but 0: the inputs, then an array for each result.

    That size follows the buffers, and so the stream.
    """
    count = inputs + len(recipe.map.results)
    spec = Spec(recipe, (Operand(dtype),) * inputs, (Operand(dtype),) * (count - inputs))
    longest_narrow = (NARROW_LIMIT - 1) // dtype.itemsize

    @functools.cache
    def launcher(is_long: bool, *residues: int) -> Launch:
        length = 2**60 if is_long else longest_narrow
        views = [View(dtype, (length,), (dtype.itemsize,), slot) for slot in range(count)]
        runs = Runs(Operands(spec, views, residues, range(count)), [Axis(length, (dtype.itemsize,) * count)])
        kernel, walk, packs = _map_kernel(driver.device(device), runs, map_shape)
        start, function, variable = kernel.device.launch, kernel.function, kernel.variable
        tile, phase, threads, all_but_size = (
            packs * runs.lanes,
            walk.phase,
            map_shape.threads,
            kernel.fixed[:-8],
        )

        def launch(numbers: np.ndarray, buffers: Sequence[int]) -> None:
            parameters = variable(numbers, buffers) + all_but_size + buffers[-1].to_bytes(8, "little")
            start(function, -(-(buffers[-1] + phase) // tile), threads, 0, parameters, buffers[-2])

        return launch

    def any_launch(numbers: np.ndarray, buffers: Sequence[int]) -> None:
        residues = [address % WIDEST_ACCESS for address in buffers[:count]]
        launcher(buffers[-1] > longest_narrow, *residues)(numbers, buffers)

    return any_launch
