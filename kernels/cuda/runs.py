"""Cuts a loop into runs and packs, and shares the packs out among threads."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..plan import Axis
from ..specs import BIT, Spec, Virtual
from ..views import Shape, View
from .variant import MOST_THREADS, NARROW_LIMIT, WIDEST_ACCESS, Route, Variant, Walk, axis

SHORTEST_RUN = 64
"""In bytes. A shorter run that is not whole packs would be mostly edges."""

LONG_RUN = 2048
"""From here the edges cost less than an index for each lane of a broadcast operand."""


class Operands(NamedTuple):
    """A spec, and where its operands lie."""

    spec: Spec
    views: Sequence[View]
    starts: Sequence[int]
    """Their addresses, modulo 16 bytes at least."""
    large: Sequence[int]
    """Those that have an element of their own for each of the loop's."""

    @property
    def lanes(self) -> int:
        return 8 if self.spec.has_mask else WIDEST_ACCESS // self.spec.storage.itemsize

    @property
    def written_mask(self) -> int | None:
        outputs = enumerate(self.spec.outputs, len(self.spec.inputs))
        return next((k for k, output in outputs if output.dtype is BIT), None)

    def are_contiguous(self, axes: Sequence[Axis]) -> bool:
        return all(is_contiguous(axes, k, self.views[k].dtype.itemsize) for k in self.large)

    def transposed_axis(self, axes: Sequence[Axis]) -> int | None:
        """An axis along which a large operand's elements lie closer together than along the first."""
        for k in self.large:
            if axes[0].strides[k] != self.views[k].dtype.itemsize:
                nearest = min(range(len(axes)), key=lambda j: abs(axes[j].strides[k]) or math.inf)
                if nearest:
                    return nearest
        return None

    def flat_axes(self, axes: Sequence[Axis]) -> int:
        """How many of these axes make a run. Short rows are joined where they would have edges."""
        lanes, itemsize, count, length = self.lanes, self.spec.storage.itemsize, 1, axes[0].length
        is_offset = any(self.starts[k] % WIDEST_ACCESS for k in self.large)
        while count < len(axes):
            if self.written_mask is not None:
                is_better = length % lanes != 0
            else:
                is_short = (length % lanes != 0 or is_offset) and length * itemsize < LONG_RUN
                is_better = is_short and self.are_contiguous(axes[: count + 1])
            if not is_better:
                break
            count, length = count + 1, length * axes[count].length
        return count


def is_contiguous(axes: Sequence[Axis], k: int, itemsize: int) -> bool:
    for length, strides in axes:
        if strides[k] != itemsize:
            return False
        itemsize *= length
    return True


class Tiling(NamedTuple):
    """A team's threads take `steps` packs each. If that is not all, there are several parts."""

    width: int
    team: int
    steps: int
    parts: int

    @property
    def threads(self) -> int:
        return max(128, self.width * self.team)


class Runs:
    """A loop whose first `inner` axes make a run. Packs start where they are aligned in a leading operand.

    If `is_down`, threads step along the first outer axis, and so packs must start in the same columns there.
    """

    def __init__(
        self,
        operands: Operands,
        axes: Sequence[Axis],
        inner: int = 1,
        is_down: bool = False,
        size: int | None = None,
    ) -> None:
        self.operands, self.inner, self.outer, self.is_down = operands, axes[:inner], axes[inner:], is_down
        self.length = math.prod([length for length, _ in self.inner])
        self.size = size or self.length * (self.outer[0].length if is_down else 1)
        self.transposed = operands.transposed_axis(axes)
        self.is_aligned = not any(
            start % itemsize or any(strides[k] % itemsize for _, strides in axes)
            for k, (start, view) in enumerate(zip(operands.starts, operands.views, strict=True))
            if (itemsize := view.dtype.itemsize) > 1
        )
        self._cut(operands.lanes)
        if operands.written_mask is None and not self._suits_packs():
            self._cut(1)

    def with_operands(self, operands: Operands, axes: Sequence[Axis]) -> Runs:
        """The same packs, with other places for operands that are not large."""
        runs = copy.copy(self)
        runs.operands, runs.inner, runs.outer = operands, axes[: len(self.inner)], axes[len(self.inner) :]
        return runs

    def _cut(self, lanes: int) -> None:
        _, views, starts, large = self.operands
        self.lanes, self.phase, self.phases = lanes, 0, [0] * len(self.outer)
        # Stores gain most from alignment, and outputs come last.
        leaders = [
            k
            for k in large
            if views[k].dtype is not BIT and is_contiguous(self.inner, k, views[k].dtype.itemsize)
        ]
        if lanes > 1 and leaders and self.operands.written_mask is None:
            lead = leaders[-1]
            itemsize = views[lead].dtype.itemsize
            self.phase = starts[lead] // itemsize % lanes
            self.phases[self.is_down :] = [
                strides[lead] // itemsize % lanes for _, strides in self.outer[self.is_down :]
            ]
        self.is_ragged = lanes > 1 and bool(
            self.length % lanes or self.size % lanes or self.phase or any(self.phases) or not self.outer
        )
        self.packs = -(-(self.length + (lanes - 1 if any(self.phases) else self.phase)) // lanes)

    def _suits_packs(self) -> bool:
        spec, views, _, large = self.operands
        routes = [self.route(k) for k in large if views[k].dtype is not BIT]
        if self.is_ragged and self.outer and self.length * spec.storage.itemsize < SHORTEST_RUN:
            return False
        return any(route is not Route.LANES for route in routes) and (
            Route.LANES not in routes or bool(self.transposed)
        )

    def route(self, k: int) -> Route:
        spec, views, starts, _ = self.operands
        dtype, lanes = views[k].dtype, self.lanes
        if not any(strides[k] for _, strides in self.inner):
            return Route.SAME
        itemsize = dtype.itemsize
        if lanes == 1 or spec.operands[k].is_index or not is_contiguous(self.inner, k, itemsize):
            return Route.LANES
        grain = min(WIDEST_ACCESS, lanes * itemsize)
        pairs = zip(self.outer, self.phases, strict=True)
        misses = (starts[k] - self.phase * itemsize) % grain or any(
            (a.strides[k] - n * itemsize) % grain for a, n in pairs
        )
        if not misses and (self.is_aligned or dtype is BIT):
            return Route.WHOLE
        can_shift = k < len(spec.inputs) and self.is_aligned and grain == WIDEST_ACCESS and itemsize < 8
        return Route.SHIFTED if can_shift and not isinstance(dtype, Virtual) else Route.LANES

    def variant(self, capability: tuple[int, int], walk: Walk) -> Variant:
        spec, routes = self.operands.spec, tuple(map(self.route, range(len(self.operands.views))))
        is_wide = self._is_wide(walk.threads)
        return Variant(spec, capability, self.lanes, routes, self.is_ragged, self.is_aligned, is_wide)

    def _is_wide(self, threads: int) -> bool:
        # A team may reach as far again beyond the last run, or a block's worth of runs.
        reach = 2 * self.size + MOST_THREADS * self.length * self.is_down
        extent = sum([length * max(map(abs, strides)) for length, strides in self.inner])
        return max(threads, reach, extent) >= NARROW_LIMIT

    # Strides of a place

    def _along(self, packs: int) -> Shape:
        return (packs * self.lanes,)

    def _across(self, j: int, runs: int = 1) -> Shape:
        remaining = -self.length * runs if self.is_down and j == 0 else 0
        return 0, remaining, self.phases[j] * runs, *[stride * runs for stride in self.outer[j].strides]

    def _rest(self, *taken: int) -> list[Axis]:
        return [Axis(length, self._across(j)) for j, (length, _) in enumerate(self.outer) if j not in taken]

    def _with_totals(self, strides: Shape, totals: Mapping[int, int]) -> Shape:
        if not totals:
            return strides
        count = len(self.operands.views)
        full = (*strides, *[0] * (3 + count - len(strides)))
        return *full[:3], *[totals.get(k, stride) for k, stride in enumerate(full[3:])]

    # Walks

    def _walk(self, grid: list[Axis], hop: Shape = (), tiling: Tiling = Tiling(1, 1, 1, 1)) -> Walk:  # noqa: B008
        threads = math.prod([length for length, _ in grid])
        is_wide = self._is_wide(threads)
        outer, run = (tuple([axis(*item, is_wide) for item in axes]) for axes in (grid, self.inner))
        return Walk(
            threads,
            outer,
            run,
            self.length,
            self.phase,
            hop,
            tiling.steps,
            tiling.width,
            tiling.team,
            0,
            self.size,
        )

    def walk_packs(self) -> Walk:
        """A thread for each pack. Beside a transposed operand, a warp takes two packs of 16 runs."""
        j = (self.transposed or 0) - len(self.inner)
        if j < 0:
            return self._walk([Axis(self.packs, self._along(1)), *self._rest()])
        side = 2 if self.lanes > 1 else 8
        tiles = Axis(-(-self.packs // side), self._along(side))
        return self._walk(
            [Axis(side, self._along(1)), Axis(self.outer[j].length, self._across(j)), tiles, *self._rest(j)]
        )

    @property
    def depth(self) -> int:
        """Packs along the direction of the steps."""
        return self.outer[0].length if self.is_down else self.packs

    def tiling(self, steps: int, most_threads: int, is_one_part: bool = False, narrowest: int = 4) -> Tiling:
        """Teams whose members take about that many steps, or more if that makes one part."""
        depth, width, least = self.depth, 1, 2 if self.lanes > 1 else 4
        if self.is_down:
            width, least = (
                (2, 16) if self.transposed and self.lanes > 1 else (narrowest if self.lanes > 1 else 32, 1)
            )
            width = min(width, power_of_two(self.packs))
        team = min(most_threads // width, power_of_two(max(-(-depth // steps), min(depth, least))))
        if self.is_down:
            width = min(32, power_of_two(self.packs), max(width, 128 // team))
        return self.in_parts(Tiling(width, team, 0, 0), 1 if is_one_part else -(-depth // (team * steps)))

    def in_parts(self, tiling: Tiling, parts: int) -> Tiling:
        """At most that many, none of them empty."""
        steps = -(-self.depth // (tiling.team * parts))
        return Tiling(tiling.width, tiling.team, steps, -(-self.depth // (tiling.team * steps)))

    def tiles(self, tiling: Tiling) -> int:
        """Along a run."""
        return -(-self.packs // tiling.width) if self.is_down else tiling.parts

    def walk_teams(
        self,
        tiling: Tiling,
        has_parts: bool = True,
        per_part: Mapping[int, int] = {},
        per_tile: Mapping[int, int] = {},
    ) -> Walk:
        """Partial totals have strides of their own from part to part, and from tile to tile along a run."""
        width, team, steps, parts = tiling
        if self.is_down:
            first = [Axis(width, self._along(1)), Axis(team, self._across(0))]
            part, hop = self._with_totals(self._across(0, team * steps), per_part), self._across(0, team)
            rest = [Axis(self.tiles(tiling), self._with_totals(self._along(width), per_tile)), *self._rest(0)]
        else:
            first, rest = [Axis(team, self._along(1))], self._rest()
            part, hop = self._with_totals(self._along(team * steps), per_tile), self._along(team)
        return self._walk([*first, *[Axis(parts, part)] * has_parts, *rest], hop, tiling)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
