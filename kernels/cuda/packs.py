"""A thread's accesses to one pack in global memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from llvmlite import ir

from ..llvm.intrinsics import Scalars
from ..llvm.target import I8, I32, I64, Registers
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
        self._in_flight: dict[int, Scalars] = {}

    def _least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def _most(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed(">", a, b), a, b)

    def _has_margins(self, margin: int) -> ir.Value:
        """Whether the pack, with that many more elements on each side, is inside the run."""
        builder, kind = self.builder, self.column.type
        choices = self._most(builder.sub(self._end, kind(self.target.parts + 2 * margin - 1)), kind(0))
        return builder.icmp_unsigned("<", builder.sub(self.column, kind(margin)), choices)

    def _live_lanes(self) -> ir.Value:
        """A bit for each."""
        if not self.is_ragged:
            return I32(-1)
        return self.builder.sub(self.builder.shl(I32(1), self._stop), self.builder.shl(I32(1), self._first))

    def _has_bit(self, bits: ir.Value, position: ir.Value) -> ir.Value:
        return self.builder.icmp_unsigned(
            "!=", self.builder.and_(bits, self.builder.shl(I32(1), position)), I32(0)
        )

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
            return [
                self.target.select(self._has_bit(self._live_lanes(), I32(k % lanes)), x, nothing)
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

    def _indices(self, k: int) -> Scalars:
        builder, kind = self.builder, self.target.index
        first, resize = builder.trunc(self.addresses[k], kind), builder.sext if kind == I64 else builder.trunc
        if self.variant.routes[k] is Route.SAME:
            return [first]
        return [
            builder.add(first, resize(self._lane_offset(k, I32(lane)), kind))
            for lane in range(self.target.parts)
        ]

    def prefetch(self, inputs: Iterable[int]) -> None:
        """If it is live, start to load these. The thread does not wait until it needs their words."""
        for k in inputs:
            self._in_flight[k] = self.target.when(self.is_live, functools.partial(self._fetch, k))

    def load(self, inputs: Iterable[int]) -> dict[int, Registers]:
        return {k: self.decode(k, self.words(k)) for k in inputs}

    def words(self, k: int) -> Scalars:
        fetched = self._in_flight.get(k) or self._fetch(k)
        is_shifted = self.variant.routes[k] in (Route.SHIFTED, Route.COLUMNS)
        return self.target.shifted(fetched[:-1], fetched[-1]) if is_shifted else fetched

    def _fetch(self, k: int) -> Scalars:
        """An input's words. Those that must be shifted come with four more, and then the offset."""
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
        if route is Route.COLUMNS:
            return self._fetch_columns(k)
        if dtype is BIT:
            return target.load_words(target.bitwise("lshr", self.address(k), 3), I8, 1)
        size = target.parts * dtype.itemsize
        if route is Route.SHIFTED:
            address, is_inside = self.address(k), self._has_margins(WIDEST_ACCESS // dtype.itemsize)

            def around() -> Scalars:
                words = target.load_words(target.bitwise("and_", address, -WIDEST_ACCESS), I32, size // 4 + 4)
                return [*words, self.builder.trunc(address, I32)]

            return target.when(is_inside, around, lambda _: [*by_lanes(), *[I32(0)] * 5])
        whole = functools.partial(target.load_words, self.address(k), kind, 8 * size // kind.width)
        return target.when(self.is_whole, whole, by_lanes) if self.is_ragged else whole()

    def _fetch_columns(self, k: int) -> Scalars:
        target, builder, dtype = self.target, self.builder, self.variant.spec.operands[k].dtype
        start = builder.trunc(self.column, I32)
        skipped = target.bitwise("and_", target.bitwise("sub", start, 1), target.parts - 1)
        first = builder.neg(builder.trunc(self._least(self.column, self.column.type(target.parts)), I32))
        last = builder.trunc(
            self._least(builder.sub(self._end, self.column), self.column.type(2 * target.parts)), I32
        )
        elements = []
        for n in range(2 * target.parts - 1):
            lane = self._most(self._least(builder.sub(I32(n), skipped), builder.sub(last, I32(1))), first)
            elements.append(target.load_element(dtype, self.lane_address(k, lane)))
        words = target.join([*elements, elements[-1]], dtype)
        return [*words, target.bitwise("mul", skipped, dtype.itemsize)]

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

        if operand.dtype is BIT:  # the planner gives each pack a byte of its own
            target.store_words(target.bitwise("lshr", self.address(k), 3), words)
        elif route is not Route.WHOLE:
            self._store_lanes(k, words, self._live_lanes())
        elif self.is_ragged:
            target.when(self.is_whole, whole, lambda _: self._store_lanes(k, words, self._live_lanes()))
        else:
            whole()

    def _store_lanes(self, k: int, words: Scalars, chosen: ir.Value) -> Scalars:
        target = self.target
        first = None if self.variant.routes[k] is Route.LANES else target.pinned(self.address(k))
        for lane, bits in enumerate(target.split(words, self.variant.spec.operands[k].dtype)):
            with self.builder.if_then(self._has_bit(chosen, I32(lane))):
                target.store_words(self.lane_address(k, I32(lane), first), [bits])
        return []

    def store_all(self, results: Mapping[int, Registers]) -> None:
        for k, x in results.items():
            self.store(k, x)

    def map(
        self, work: Callable[[Self], tuple[Mapping[int, Registers], Scalars]], nothing: ir.Value | None = None
    ) -> Scalars:
        """If it is live, store the outputs that `work` gives and return the rest, or else `nothing` for each.

        The whole warp must come here.
        """
        shifted: list[int] = []

        def if_live() -> Scalars:
            outputs, rest = work(self)
            shifted.extend(k for k in outputs if self.variant.routes[k] is Route.SHIFTED)
            self.store_all({k: x for k, x in outputs.items() if k not in shifted})
            dtypes = [operand.dtype for operand in self.variant.spec.operands]
            return [
                *(word for k in shifted for word in self.target.encode_words(outputs[k], dtypes[k])),
                *rest,
            ]

        def otherwise(like: Scalars) -> Scalars:
            return [I32(0)] * 4 * len(shifted) + [nothing] * (len(like) - 4 * len(shifted))

        found = self.target.when(self.is_live, if_live, otherwise)
        for k in shifted:
            self._store_joined(k, found[:4])
            found = found[4:]
        return found

    def _store_joined(self, k: int, words: Scalars) -> None:
        """From the first aligned byte on into the pack of the warp's next thread, where both are whole."""
        target, builder, address = self.target, self.builder, self.address(k)
        own = builder.select(self.is_whole, self.column, self.column.type(-1))
        is_followed = builder.icmp_signed(
            "==", target.shuffle(own, "down", I32(1)), target.bitwise("add", own, target.parts)
        )
        is_followed = builder.and_(is_followed, self.is_whole)
        follows = builder.icmp_signed(
            "==", target.shuffle(own, "up", I32(1)), target.bitwise("sub", own, target.parts)
        )
        follows = builder.and_(follows, builder.icmp_signed(">=", own, own.type(target.parts)))
        head = target.bitwise("and_", builder.neg(builder.trunc(address, I32)), WIDEST_ACCESS - 1)
        joined = target.shifted([*words, *(target.shuffle(word, "down", I32(1)) for word in words)], head)
        is_stored = builder.select(builder.icmp_unsigned("==", head, I32(0)), self.is_whole, is_followed)
        with builder.if_then(is_stored):
            target.store_words(builder.add(address, builder.zext(head, I64)), joined)
        tail = builder.shl(I32(-1), target.bitwise("udiv", head, WIDEST_ACCESS // target.parts))
        left = builder.or_(
            builder.select(follows, I32(0), builder.not_(tail)), builder.select(is_stored, I32(0), tail)
        )
        left = builder.select(self.is_live, builder.and_(left, self._live_lanes()), I32(0))
        with builder.if_then(builder.icmp_unsigned("!=", left, I32(0))):
            self._store_lanes(k, words, left)
