"""Where the elements of one pack lie, and which of them exist."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from llvmlite import ir

from ..llvm.intrinsics import Scalars
from ..llvm.target import I32, I64, Registers
from .indexing import positions
from .target import Gpu
from .variant import ADDRESSES, COLUMN, REMAINING, Divisor, Route, Walk


class Lanes:
    """The *live* ones are those inside the run."""

    def __init__(self, target: Gpu, place: Scalars, walk: Walk) -> None:
        self.target, self.builder, self.variant = target, target.builder, target.variant
        builder, kind = self.builder, I64 if self.variant.is_wide else I32
        self.column, remaining, length = (
            builder.trunc(x, kind) for x in (place[COLUMN], place[REMAINING], walk.length)
        )
        self.addresses, self.run = place[ADDRESSES:], walk.run
        self.is_ragged = self.variant.is_ragged and target.parts > 1
        start = self.most(self.column, kind(0)) if self.variant.is_ragged else self.column
        self.end = self.least(length, remaining)
        self.is_live = builder.icmp_signed("<", start, self.end)
        self._first = builder.trunc(builder.sub(start, self.column), I32)
        self._stop = builder.trunc(self.least(builder.sub(self.end, self.column), kind(target.parts)), I32)
        self.is_whole = self.has_margins(0) if self.is_ragged else self.is_live

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def most(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed(">", a, b), a, b)

    def has_margins(self, margin: int) -> ir.Value:
        """Whether the pack, with that many more elements on each side, is inside the run."""
        builder, kind = self.builder, self.column.type
        choices = self.most(builder.sub(self.end, kind(self.target.parts + 2 * margin - 1)), kind(0))
        return builder.icmp_unsigned("<", builder.sub(self.column, kind(margin)), choices)

    def live_lanes(self) -> ir.Value:
        """A bit for each."""
        if not self.is_ragged:
            return I32(-1)
        return self.builder.sub(self.builder.shl(I32(1), self._stop), self.builder.shl(I32(1), self._first))

    def is_among(self, lane: int, bits: ir.Value) -> ir.Value:
        return self.builder.icmp_unsigned("!=", self.builder.and_(bits, I32(1 << lane)), I32(0))

    def nearest_live(self, lane: int) -> ir.Value:
        """A lane outside the run reads this one, which needs no branch."""
        if not self.is_ragged:
            return I32(lane)
        return self.most(self.least(I32(lane), self.builder.sub(self._stop, I32(1))), self._first)

    def masked(self, values: Sequence[Registers], nothing: ir.Value) -> Sequence[Registers]:
        """With `nothing` in the lanes that are not live."""
        if not self.is_ragged:
            return values
        lanes, flat = self.target.parts, [x for registers in values for x in registers]

        def at_edge(_: Scalars) -> Scalars:
            return [
                self.target.select(self.is_among(k % lanes, self.live_lanes()), x, nothing)
                for k, x in enumerate(flat)
            ]

        chosen = self.target.when(self.is_whole, lambda: flat, at_edge)
        return [chosen[k : k + lanes] for k in range(0, len(flat), lanes)]

    def address(self, k: int) -> ir.Value:
        """Of the first lane of an operand whose elements lie side by side."""
        itemsize = self.variant.spec.operands[k].dtype.itemsize
        offset = self.target.bitwise("mul", self.builder.sext(self.column, I64), itemsize)
        return self.builder.add(self.addresses[k], offset)

    def lane_address(self, k: int, lane: ir.Value, first: ir.Value | None = None) -> ir.Value:
        builder = self.builder
        if self.variant.routes[k] in (Route.LANES, Route.COLUMNS):
            return builder.add(self.addresses[k], builder.sext(self._lane_offset(k, lane), I64))
        offset = self.target.bitwise("mul", lane, self.variant.spec.operands[k].dtype.itemsize)
        return builder.add(first or self.address(k), builder.zext(offset, I64))

    def _lane_offset(self, k: int, lane: ir.Value) -> ir.Value:
        builder, kind = self.builder, self.column.type
        column = builder.add(self.column, builder.sext(lane, kind))
        found = positions(builder, column, self.run, self.variant.is_wide)
        strides = (builder.trunc(Divisor(*axis).strides[k], kind) for axis in self.run)
        return functools.reduce(builder.add, map(builder.mul, found, strides))

    def indices(self, k: int) -> Scalars:
        builder, kind = self.builder, self.target.index
        first, resize = builder.trunc(self.addresses[k], kind), builder.sext if kind == I64 else builder.trunc
        if self.variant.routes[k] is Route.SAME:
            return [first]
        return [
            builder.add(first, resize(self._lane_offset(k, I32(lane)), kind))
            for lane in range(self.target.parts)
        ]
