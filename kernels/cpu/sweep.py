"""The SIMD loops over a tile. They are emitted by hand: LLVM's vectoriser gives up on in-place use."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from ..graph.graph import Graph
from ..graph.rows import Combine
from ..llvm.intrinsics import Scalars
from ..llvm.lowering import lower, only_picks
from ..llvm.target import I64, Registers
from ..specs import BFLOAT16, Access, Operand, Spec
from .target import Cpu, processor

CHAIN = 64
"""The most terms that are added one after another."""

_WORTH_ALIGNING = 512
"""Elements in a row, from which aligned stores repay one more partial step."""

PREFETCH_BYTES = 2048

NO_STRIDE = I64(0)
"""As a row stride: every row is the same."""

_DOWN_PARTS = 2


class Reach(enum.IntEnum):
    """How far from the core the arrays lie."""

    NEAR = enum.auto()
    FAR = enum.auto()
    """The hardware's own prefetching falls behind."""
    MEMORY = enum.auto()
    """The result cannot stay in the cache either, so stores bypass it."""


class Place(NamedTuple):
    """An operand's part of the tile."""

    operand: Operand
    address: ir.Value
    row_stride: ir.Value


@dataclasses.dataclass
class Sweep:
    """One pass of a graph over a tile. Row totals are stored, and column totals added up in place."""

    builder: ir.IRBuilder
    spec: Spec
    graph: Graph
    numbers: Scalars
    inputs: Sequence[Place | None]
    outputs: Sequence[Place]
    combine: Combine = Combine.SUM
    is_short: bool = False
    """Whether a row fits in one register."""
    parts: int | None = None
    """Registers in a whole step, if not the processor's usual number."""
    stream: bool = False
    prefetch: Sequence[tuple[Place, ir.Value]] = ()
    """Places to fetch, each at that distance ahead."""

    def emit(self, rows: ir.Value, columns: ir.Value) -> None:
        builder = self.builder
        self._whole = Cpu(builder, self.spec, self.parts or processor().parts(self.spec), stream=self.stream)
        self._row_totals = [place for place in self.outputs if place.operand.access is Access.ROW_TOTAL]
        # Several totals hide each other's latency, and need the registers.
        slots = 1 if self.is_short else min(self._whole.parts, 4 if len(self._row_totals) == 1 else 2)
        self._running = [[self._variable() for _ in range(slots)] for _ in self._row_totals]
        self._clear_column_totals(columns)
        with cgutils.for_range(builder, rows) as loop:
            self._row = loop.index
            # Loaded here, since the compiler cannot tell that no store changes them.
            self._constant = {
                k: self._load(self._whole, k, I64(0))
                for k in self.graph.inputs
                if not self._place(k).operand.pitch
            }
            for place, total in zip(self._row_totals, self._along_row(columns), strict=True):
                pointer = builder.inttoptr(self._address(place, I64(0)), total.type.as_pointer())
                builder.store(total, pointer, align=1)

    def _along_row(self, columns: ir.Value) -> Scalars:
        builder, whole = self.builder, self._whole
        if not self._row_totals:
            self._cover(I64(0), columns)
            return []
        if self.is_short:
            return [whole.total([total], self.combine) for total in self._chain(I64(0), columns)]
        totals, block = (
            [self._variable() for _ in self._running],
            I64(CHAIN * whole.width * len(self._running[0])),
        )
        with cgutils.for_range_slice(builder, I64(0), columns, block) as (start, _):
            end = builder.add(start, block)
            stop = builder.select(builder.icmp_signed("<", end, columns), end, columns)
            for slot, term in zip(totals, self._chain(start, stop), strict=True):
                builder.store(whole.merge(builder.load(slot), term, self.combine), slot)
        return [whole.total([builder.load(slot)], self.combine) for slot in totals]

    def _chain(self, start: ir.Value, stop: ir.Value) -> Scalars:
        """Cover those columns, and give each row total as one register."""
        self._restart()
        self._cover(start, stop)
        return [
            self._whole.merge_parts(list(map(self.builder.load, slots)), self.combine)
            for slots in self._running
        ]

    def _restart(self) -> None:
        for slot in itertools.chain(*self._running):
            self.builder.store(self._nothing(), slot)

    def _nothing(self) -> ir.Value:
        # Unlike 0, adding −0 changes nothing, so the compiler can drop it.
        return self._whole.constant(self._whole.real, self.combine.value or -0.0)

    def _variable(self) -> ir.Value:
        return cgutils.alloca_once_value(self.builder, self._nothing())

    def _address(self, place: Place, column: ir.Value) -> ir.Value:
        builder = self.builder
        start = builder.add(place.address, builder.mul(self._row, place.row_stride))
        return builder.add(start, builder.mul(column, I64(place.operand.pitch)))

    def _cover(self, start: ir.Value, stop: ir.Value) -> None:
        """Partial steps up to an aligned address, whole steps, then partial steps to the end."""
        builder, whole = self.builder, self._whole
        if self.is_short:
            self._step(Cpu(builder, self.spec, 1, count=stop), start)
            return
        lanes, skipped = I64(whole.width * whole.parts), self._head(start, stop)
        head = start if skipped is None else builder.add(start, skipped)
        tail = builder.sub(stop, builder.urem(builder.sub(stop, head), lanes))
        if self.stream:
            for offset in self._misalignments(head):
                tail = builder.select(builder.icmp_signed("==", offset, I64(0)), tail, head)

        def whole_steps(begin: ir.Value) -> None:
            with cgutils.for_range_slice(builder, begin, tail, lanes) as (column, _):
                self._step(whole, column)

        def partial_steps(begin: ir.Value, end: ir.Value) -> None:
            with cgutils.for_range_slice(builder, begin, end, I64(whole.width)) as (column, _):
                self._step(Cpu(builder, self.spec, 1, count=builder.sub(end, column)), column)

        if skipped is None:
            whole_steps(start)
            partial_steps(tail, stop)
            return
        # Two rounds share one copy of the partial step.
        with cgutils.for_range(builder, I64(2)) as rounds:
            is_tail = builder.icmp_signed("==", rounds.index, I64(1))
            end = builder.select(is_tail, stop, head)
            partial_steps(builder.select(is_tail, tail, start), end)
            whole_steps(end)

    def _head(self, start: ir.Value, stop: ir.Value) -> ir.Value | None:
        """Elements before the first output is aligned. Masks and row totals must not depend on addresses."""
        builder, whole = self.builder, self._whole
        if self.spec.has_mask or self._row_totals or not (offsets := self._misalignments(start)):
            return None
        past = builder.udiv(offsets[0], I64(self._stored()[0].operand.pitch))
        is_long = builder.icmp_signed(">=", builder.sub(stop, start), I64(_WORTH_ALIGNING))
        return builder.select(is_long, whole.bitwise("and_", builder.neg(past), whole.width - 1), I64(0))

    def _stored(self) -> list[Place]:
        return [p for p in self.outputs if p.operand.access is Access.EACH and not p.operand.is_virtual]

    def _misalignments(self, column: ir.Value) -> Scalars:
        whole = self._whole
        return [
            whole.bitwise("urem", self._address(p, column), whole.width * p.operand.pitch)
            for p in self._stored()
        ]

    def _place(self, k: int) -> Place:
        place = self.inputs[k]
        assert place is not None
        return place

    def _load(self, target: Cpu, k: int, column: ir.Value) -> Registers:
        return target.load(self._place(k).operand, self._address(self._place(k), column))

    def _step(self, target: Cpu, column: ir.Value) -> None:
        for place, distance in self.prefetch:
            target.prefetch(place.operand, self.builder.add(self._address(place, column), distance))
        inputs = {k: self._load(target, k, column) for k in sorted(self.graph.inputs - self._constant.keys())}
        inputs |= {k: registers[: target.parts] for k, registers in self._constant.items()}
        running = iter(self._running)
        results = lower(self.graph, target, inputs, self.numbers)
        narrow = [k for k in inputs if self._place(k).operand.dtype == BFLOAT16]
        for place, result, is_exact in zip(
            self.outputs, results, only_picks(self.graph, target.machine, narrow), strict=True
        ):
            if place.operand.fold is None:
                target.store(place.operand, self._address(place, column), result, is_exact)
            else:
                self._add(target, place, column, result, running)

    def _add(
        self, target: Cpu, place: Place, column: ir.Value, terms: Registers, running: Iterator[Scalars]
    ) -> None:
        builder, nothing = self.builder, self._nothing()
        if place.operand.access is Access.ROW_TOTAL:
            for term, slot in zip(terms, itertools.cycle(next(running))):
                term = term if target.count is None else target.select(target.live(), term, nothing)
                builder.store(target.merge(builder.load(slot), term, self.combine), slot)
            return
        address = self._address(place, column)
        pairs = zip(target.load(place.operand, address), terms, strict=True)
        target.store(place.operand, address, [target.merge(*pair, self.combine) for pair in pairs])

    def _clear_column_totals(self, columns: ir.Value) -> None:
        builder, self._row = self.builder, I64(0)
        for place in self.outputs:
            if place.operand.access is Access.COLUMN_TOTAL:
                with cgutils.for_range_slice(builder, I64(0), columns, I64(self._whole.width)) as (column, _):
                    target = Cpu(builder, self.spec, 1, count=builder.sub(columns, column))
                    target.store(place.operand, self._address(place, column), [self._nothing()])


class DownSweep(Sweep):
    """The same a few columns at a time, with their totals in registers. It suits a tile in the cache."""

    def emit(self, rows: ir.Value, columns: ir.Value) -> None:
        builder, self._whole = self.builder, Cpu(self.builder, self.spec, _DOWN_PARTS)
        lanes = I64(self._whole.width * _DOWN_PARTS)
        tail = builder.sub(columns, builder.urem(columns, lanes))
        with cgutils.for_range_slice(builder, I64(0), tail, lanes) as (column, _):
            self._down(self._whole, column, rows)
        with cgutils.for_range_slice(builder, tail, columns, I64(self._whole.width)) as (column, _):
            self._down(Cpu(builder, self.spec, 1, count=builder.sub(columns, column)), column, rows)

    def _down(self, target: Cpu, column: ir.Value, rows: ir.Value) -> None:
        totals, self._row = [place for place in self.outputs if place.operand.fold is not None], I64(0)
        self._running = [[self._variable() for _ in range(target.parts)] for _ in totals]
        self._restart()
        self._constant = {
            k: self._load(target, k, column)
            for k in self.graph.inputs
            if self._place(k).row_stride is NO_STRIDE
        }
        with cgutils.for_range(self.builder, rows) as loop:
            self._row = loop.index
            self._step(target, column)
        self._row = I64(0)
        for place, slots in zip(totals, self._running, strict=True):
            target.store(place.operand, self._address(place, column), list(map(self.builder.load, slots)))

    def _add(
        self, target: Cpu, place: Place, column: ir.Value, terms: Registers, running: Iterator[Scalars]
    ) -> None:
        for term, slot in zip(terms, next(running), strict=True):
            self.builder.store(target.merge(self.builder.load(slot), term, self.combine), slot)


def lanes(spec: Spec) -> int:
    """Elements in a whole step."""
    return processor().width(spec.storage) * processor().parts(spec)
