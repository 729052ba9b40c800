"""Cuts a loop into runs and packs, and shares the packs out among threads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...plan import Axis
from ...specs import BIT, Virtual
from ...views import Shape
from ..variant import (
    ADDRESSES,
    MOST_THREADS,
    NARROW_LIMIT,
    WARP,
    WIDEST_ACCESS,
    Route,
    Variant,
    Walk,
    divisors,
)
from .operands import Operands

FEWEST_THREADS = 128

_SHORTEST_RUN = 64
"""In bytes. A shorter run that is not whole packs would be mostly edges."""


class Tiling(NamedTuple):
    """`width` teams side by side, whose members take `steps` packs each. That is one of `parts`."""

    width: int = 1
    team: int = 1
    steps: int = 1
    parts: int = 1

    @property
    def threads(self) -> int:
        """In a block."""
        return max(FEWEST_THREADS, self.width * self.team)


_ONE_PACK_EACH = Tiling()


class Runs:
    """A loop whose first `inner` axes make a run. Packs start where they are aligned in a leading operand.

    A thread steps along its run or, if `is_down`, from run to run along the first outer axis, in the same
    columns. Then the runs along that axis have `size` elements in all, which may cut the last one short.
    """

    def __init__(
        self, operands: Operands, axes: Sequence[Axis], inner: int = 1, is_down: bool = False, size: int = 0
    ) -> None:
        self.operands, self.inner, self.outer, self.is_down = operands, axes[:inner], axes[inner:], is_down
        self.length = math.prod([length for length, _ in self.inner])
        self.count = math.prod([length for length, _ in self.outer])
        self.size = size or self.length * (self.outer[0].length if is_down else 1)
        self.transposed, self.is_aligned = operands.transposed_axis(axes), operands.are_aligned
        self._cut(operands.lanes)
        if not (operands.writes_mask or self._suits_packs()):
            self._cut(1)

    def redirect(self, operands: Operands, axes: Sequence[Axis]) -> None:
        """Keep the packs, but take other places for operands that are not large."""
        self.operands, self.inner, self.outer = operands, axes[: len(self.inner)], axes[len(self.inner) :]
        self.routes = tuple(map(self._route, range(len(operands.views))))

    def _cut(self, lanes: int) -> None:
        operands, views = self.operands, self.operands.views
        self.lanes, self.phase, self.phases = lanes, 0, [0] * len(self.outer)
        leaders = [
            k for k in operands.large if views[k].dtype is not BIT and operands.is_contiguous(k, self.inner)
        ]
        if leaders and not operands.writes_mask:  # a mask is aligned from its first element
            lead = leaders[-1]  # an output if possible, since loads are cheaper to shift
            itemsize, first = views[lead].dtype.itemsize, int(self.is_down)
            self.phase = operands.starts[lead] // itemsize % lanes
            self.phases[first:] = [strides[lead] // itemsize % lanes for _, strides in self.outer[first:]]
        # One kernel serves a single run of any length.
        edges = self.length % lanes, self.size % lanes, self.phase, *self.phases
        self.is_ragged = lanes > 1 and (not self.outer or any(edges))
        self.packs = -(-(self.length + (lanes - 1 if any(self.phases) else self.phase)) // lanes)
        self.routes = tuple(map(self._route, range(len(views))))

    def _suits_packs(self) -> bool:
        operands = self.operands
        if self.is_ragged and self.outer and self.length * operands.itemsize < _SHORTEST_RUN:
            return False
        are_wide = [
            self.routes[k] not in (Route.LANES, Route.COLUMNS)
            for k in operands.large
            if operands.views[k].dtype.itemsize > 1
        ]
        return any(are_wide) and (all(are_wide) or bool(self.transposed))

    def _route(self, k: int) -> Route:
        operands, dtype = self.operands, self.operands.views[k].dtype
        if not any(strides[k] for _, strides in self.inner):
            return Route.SAME
        is_index = type(dtype) is Virtual and dtype is not BIT
        if self.lanes == 1 or is_index or not (self.is_aligned or dtype is BIT):
            return Route.LANES
        itemsize, is_input = dtype.itemsize, k < len(operands.spec.inputs)
        fills_access = self.lanes * itemsize == WIDEST_ACCESS and itemsize < 8
        if not operands.is_contiguous(k, self.inner):
            is_transposed = is_input and self.transposed and k in operands.large
            return Route.COLUMNS if is_transposed and fills_access and any(self.phases) else Route.LANES
        grain = min(WIDEST_ACCESS, self.lanes * itemsize)
        drifts = [
            axis.strides[k] - phase * itemsize for axis, phase in zip(self.outer, self.phases, strict=True)
        ]
        if not any(n % grain for n in (operands.starts[k] - self.phase * itemsize, *drifts)):
            return Route.WHOLE
        if is_input:
            return Route.SHIFTED if grain == WIDEST_ACCESS and itemsize < 8 else Route.LANES
        can_join = fills_access and k in operands.large and not (self.transposed or operands.writes_mask)
        return Route.SHIFTED if can_join else Route.LANES

    def variant(self, capability: tuple[int, int], threads: int = 0) -> Variant:
        packing = self.lanes, self.routes, self.is_ragged, self.is_aligned, self._is_wide(threads)
        return Variant(self.operands.spec, capability, *packing, self.most_threads, self.packs_in_flight)

    @property
    def most_threads(self) -> int:
        """Totals for each lane need more registers than the largest block leaves a thread."""
        return MOST_THREADS // 2 if self.is_down and self.lanes > 1 else MOST_THREADS

    @property
    def packs_in_flight(self) -> int:
        """Single elements need more of them. Each shifted operand takes twice the registers."""
        return 4 if self.lanes == 1 else 1 if self.routes.count(Route.SHIFTED) > 1 else 2

    def _is_wide(self, threads: int) -> bool:
        # A team may reach as far again beyond the last run, or a block's worth of runs.
        reach = 2 * self.size + MOST_THREADS * self.length * self.is_down
        extent = sum([length * max(map(abs, strides)) for length, strides in self.inner])
        return any(n >= NARROW_LIMIT for n in (threads, reach, extent))

    # Teams

    @property
    def depth(self) -> int:
        """Packs in the direction of the steps."""
        return self.outer[0].length if self.is_down else self.packs

    def tiling(self, steps: int, most_threads: int, narrowest: int = 4) -> Tiling:
        """Members take up to that many steps. Across runs, a warp takes `narrowest` packs or more."""
        if not self.is_down:
            width, smallest = 1, 2 if self.lanes > 1 else 4
        elif self.lanes == 1 or Route.SHIFTED in self.routes[len(self.operands.spec.inputs) :]:
            width, smallest = WARP, 1
        else:
            width, smallest = (2, WARP // 2) if self.transposed else (narrowest, 1)
        widest = power_of_two(min(WARP, self.packs)) if self.is_down else 1
        width, wanted = min(width, widest), max(-(-self.depth // steps), min(self.depth, smallest))
        team = power_of_two(min(most_threads // width, wanted))
        width = min(widest, max(width, FEWEST_THREADS // team))
        return self.in_parts(width, team, -(-self.depth // (team * steps)))

    def in_parts(self, width: int, team: int, parts: int) -> Tiling:
        """At most that many, none of them empty."""
        steps = -(-self.depth // (team * parts))
        return Tiling(width, team, steps, -(-self.depth // (team * steps)))

    def tiles(self, tiling: Tiling) -> int:
        """Along a run."""
        return -(-self.packs // tiling.width) if self.is_down else tiling.parts

    # Walks

    def walk_packs(self) -> Walk:
        """A thread for each pack. Beside a transposed operand, a warp takes a little of several runs."""
        if (j := self.transposed - len(self.inner)) < 0:
            return self._walk([Axis(self.packs, self._along(1)), *self._others()])
        side = 2 if self.lanes > 1 else 8
        runs = Axis(self.outer[j].length, self._across(j))
        tiles = Axis(-(-self.packs // side), self._along(side))
        return self._walk([Axis(side, self._along(1)), runs, tiles, *self._others(j)])

    def walk_teams(
        self,
        tiling: Tiling,
        per_part: Mapping[int, int] | None = None,
        per_tile: Mapping[int, int] | None = None,
    ) -> Walk:
        """Partial totals have strides of their own from part to part, and from tile to tile along a run."""
        width, team, steps, parts = tiling
        if not self.is_down:
            part = Axis(parts, self._with_totals(self._along(team * steps), per_tile))
            return self._walk([Axis(team, self._along(1)), part, *self._others()], self._along(team), tiling)
        part = Axis(parts, self._with_totals(self._across(0, team * steps), per_part))
        tile = Axis(self.tiles(tiling), self._with_totals(self._along(width), per_tile))
        grid = [Axis(width, self._along(1)), Axis(team, self._across(0)), part, tile, *self._others(0)]
        return self._walk(grid, self._across(0, team), tiling)

    def _walk(self, grid: list[Axis], hop: Shape = (), tiling: Tiling = _ONE_PACK_EACH) -> Walk:
        threads = math.prod([length for length, _ in grid])
        is_wide, (width, team, steps, _) = self._is_wide(threads), tiling
        layout = divisors(grid, is_wide), divisors(self.inner, is_wide), self.length, self.phase
        return Walk(threads, *layout, hop, steps, width, team, (team - 1) * width, 0, self.size)

    # The strides of a place

    def _along(self, packs: int) -> Shape:
        return (packs * self.lanes,)

    def _across(self, j: int, runs: int = 1) -> Shape:
        remaining = -self.length * runs if self.is_down and j == 0 else 0
        return 0, remaining, self.phases[j] * runs, *[stride * runs for stride in self.outer[j].strides]

    def _others(self, taken: int = -1) -> list[Axis]:
        return [Axis(length, self._across(j)) for j, (length, _) in enumerate(self.outer) if j != taken]

    def _with_totals(self, strides: Shape, totals: Mapping[int, int] | None) -> Shape:
        if not totals:
            return strides
        full = (*strides, *[0] * (ADDRESSES + len(self.routes) - len(strides)))
        return tuple([totals.get(k, stride) for k, stride in enumerate(full, -ADDRESSES)])


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
