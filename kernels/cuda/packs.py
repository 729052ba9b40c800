"""A thread's accesses to one pack in global memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from llvmlite import ir

from ..llvm.intrinsics import Scalars
from ..llvm.target import I1, I8, I32, I64, Registers
from ..specs import BIT
from .indexing import positions
from .target import Gpu
from .variant import ADDRESSES, COLUMN, REMAINING, WIDEST_ACCESS, Divisor, Route, Walk


class Pack:
    """Its *live* lanes are those inside the run. It may touch memory only if it has some."""

    def __init__(self, target: Gpu, place: Scalars, walk: Walk) -> None:
        self.target, self.builder, self.variant = target, target.builder, target.variant
        builder, kind = self.builder, I64 if self.variant.is_wide else I32
        self.column, remaining, length = (
            builder.trunc(x, kind) for x in (place[COLUMN], place[REMAINING], walk.length)
        )
        self.addresses, self.run = place[ADDRESSES:], walk.run
        self.is_ragged = self.variant.is_ragged and target.parts > 1
        start = self._most(self.column, kind(0)) if self.variant.is_ragged else self.column
        self._end = self._least(length, remaining)
        self.is_live = builder.icmp_signed("<", start, self._end)
        self._first = builder.trunc(builder.sub(start, self.column), I32)
        self._stop = builder.trunc(self._least(builder.sub(self._end, self.column), kind(target.parts)), I32)
        self.is_whole = self._has_margins(0) if self.is_ragged else self.is_live

    def _least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def _most(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed(">", a, b), a, b)

    def _has_margins(self, margin: int) -> ir.Value:
        """Whether the pack, with that many more elements on each side, is inside the run."""
        builder, kind = self.builder, self.column.type
        choices = self._most(builder.sub(self._end, kind(self.target.parts + 2 * margin - 1)), kind(0))
        return builder.icmp_unsigned("<", builder.sub(self.column, kind(margin)), choices)

    def _lane_is_live(self, lane: int) -> ir.Value:
        builder = self.builder
        lanes = builder.sub(builder.shl(I32(1), self._stop), builder.shl(I32(1), self._first))
        return builder.icmp_unsigned("!=", builder.and_(lanes, I32(1 << lane)), I32(0))

    def _nearest_live(self, lane: int) -> ir.Value:
        """A lane outside the run reads this one, which needs no branch."""
        if not self.is_ragged:
            return I32(lane)
        return self._most(self._least(I32(lane), self.builder.sub(self._stop, I32(1))), self._first)

    def masked(self, values: Sequence[Registers], nothing: ir.Value) -> Sequence[Registers]:
        """With `nothing` in the lanes that are not live."""
        if not self.is_ragged:
            return values
        lanes, flat = self.target.parts, [x for registers in values for x in registers]

        def at_edge(_: Scalars) -> Scalars:
            return [self.target.select(self._lane_is_live(k % lanes), x, nothing) for k, x in enumerate(flat)]

        chosen = self.target.when(self.is_whole, lambda: flat, at_edge)
        return [chosen[k : k + lanes] for k in range(0, len(flat), lanes)]

    def address(self, k: int) -> ir.Value:
        """Of the first lane of an operand whose elements lie side by side."""
        itemsize = self.variant.spec.operands[k].dtype.itemsize
        offset = self.target.bitwise("mul", self.builder.sext(self.column, I64), itemsize)
        return self.builder.add(self.addresses[k], offset)

    def lane_address(self, k: int, lane: ir.Value, first: ir.Value | None = None) -> ir.Value:
        builder = self.builder
        if self.variant.routes[k] is Route.LANES:
            return builder.add(self.addresses[k], builder.sext(self._lane_offset(k, lane), I64))
        offset = self.target.bitwise("mul", lane, self.variant.spec.operands[k].dtype.itemsize)
        return builder.add(first or self.address(k), builder.zext(offset, I64))

    def _lane_offset(self, k: int, lane: ir.Value) -> ir.Value:
        builder, kind = self.builder, self.column.type
        column = builder.add(self.column, builder.zext(lane, kind))
        found = positions(builder, column, self.run, self.variant.is_wide)
        strides = (builder.trunc(Divisor(*axis).strides[k], kind) for axis in self.run)
        return functools.reduce(builder.add, map(builder.mul, found, strides))

    def _indices(self, k: int) -> Scalars:
        builder, kind = self.builder, self.target.index
        first, resize = builder.trunc(self.addresses[k], kind), builder.sext if kind == I64 else builder.trunc
        if self.variant.routes[k] is Route.SAME:
            return [first]
        return [
            builder.add(first, resize(self._lane_offset(k, I32(lane)), kind))
            for lane in range(self.target.parts)
        ]

    def load(self, inputs: Iterable[int]) -> dict[int, Registers]:
        return {k: self.decode(k, self.fetch(k)) for k in inputs}

    def fetch(self, k: int) -> Scalars:
        """An input's words, which a thread does not wait for until it uses them."""
        target, operand, route = self.target, self.variant.spec.operands[k], self.variant.routes[k]
        dtype, kind = operand.dtype, target.word(operand.dtype)
        if operand.is_index:
            return self._indices(k)
        if route is Route.SAME:
            return [target.load_element(dtype, self.addresses[k])]

        def by_lanes(_: object = None) -> Scalars:
            addresses = (self.lane_address(k, self._nearest_live(lane)) for lane in range(target.parts))
            return target.join([target.load_element(dtype, address) for address in addresses], dtype)

        if route is Route.LANES:
            return by_lanes()
        if dtype is BIT:
            return target.load_words(target.bitwise("lshr", self.address(k), 3), I8, 1)
        size = target.parts * dtype.itemsize
        if route is Route.SHIFTED:
            is_inside = self._has_margins(WIDEST_ACCESS // dtype.itemsize)
            return target.when(is_inside, lambda: target.load_shifted(self.address(k), size // 4), by_lanes)
        whole = functools.partial(target.load_words, self.address(k), kind, 8 * size // kind.width)
        return target.when(self.is_whole, whole, by_lanes) if self.is_ragged else whole()

    def decode(self, k: int, words: Scalars) -> Registers:
        target, operand = self.target, self.variant.spec.operands[k]
        registers = words if operand.is_index else target.decode_words(words, operand.dtype)
        return [*registers] * (target.parts // len(registers))

    def store(self, k: int, x: Registers) -> None:
        target, operand, route = self.target, self.variant.spec.operands[k], self.variant.routes[k]
        if route is Route.SAME and operand.dtype is not BIT:
            target.store(operand, self.addresses[k], x)
            return
        words = target.encode_words(x, operand.dtype)

        def whole() -> Scalars:
            target.store_words(self.address(k), words)
            return []

        def by_lanes(_: object = None) -> Scalars:
            first = None if route is Route.LANES else target.pinned(self.address(k))
            for lane, bits in enumerate(target.split(words, operand.dtype)):
                with self.builder.if_then(self._lane_is_live(lane) if self.is_ragged else I1(1)):
                    target.store_words(self.lane_address(k, I32(lane), first), [bits])
            return []

        if operand.dtype is BIT:  # the planner gives each pack a byte of its own
            target.store_words(target.bitwise("lshr", self.address(k), 3), words)
        elif route is Route.LANES:
            by_lanes()
        elif self.is_ragged:
            target.when(self.is_whole, whole, by_lanes)
        else:
            whole()

    def store_all(self, results: Mapping[int, Registers]) -> None:
        for k, x in results.items():
            self.store(k, x)
