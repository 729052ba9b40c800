"""A thread's accesses to one pack in global memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from llvmlite import ir

from ..llvm.intrinsics import Scalars
from ..llvm.target import I8, I32, I64, Registers
from ..specs import BIT
from .lanes import Lanes
from .target import Gpu
from .variant import WIDEST_ACCESS, Route, Walk

_WORDS = WIDEST_ACCESS // 4
"""In one access."""


class Pack(Lanes):
    """It may touch memory only if it has live lanes."""

    def __init__(self, target: Gpu, place: Scalars, walk: Walk) -> None:
        super().__init__(target, place, walk)
        self._in_flight: dict[int, Scalars] = {}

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
            return self.indices(k)
        if route is Route.SAME:
            return [target.load_element(dtype, self.addresses[k])]

        def by_lanes(_: object = None) -> Scalars:
            addresses = (self.lane_address(k, self.nearest_live(lane)) for lane in range(target.parts))
            return target.join([target.load_element(dtype, address) for address in addresses], dtype)

        if route is Route.LANES:
            return by_lanes()
        if route is Route.COLUMNS:
            return self._fetch_columns(k)
        if dtype is BIT:
            return target.load_words(target.bitwise("lshr", self.address(k), 3), I8, 1)
        size = target.parts * dtype.itemsize
        if route is Route.SHIFTED:
            address, is_inside = self.address(k), self.has_margins(WIDEST_ACCESS // dtype.itemsize)

            def around() -> Scalars:
                words = target.load_words(
                    target.bitwise("and_", address, -WIDEST_ACCESS), I32, size // 4 + _WORDS
                )
                return [*words, self.builder.trunc(address, I32)]

            return target.when(is_inside, around, lambda _: [*by_lanes(), *[I32(0)] * (_WORDS + 1)])
        whole = functools.partial(target.load_words, self.address(k), kind, 8 * size // kind.width)
        return target.when(self.is_whole, whole, by_lanes) if self.is_ragged else whole()

    def _fetch_columns(self, k: int) -> Scalars:
        """The columns that this pack would cover at any phase, with the run's ends repeated beyond it."""
        target, builder, lanes = self.target, self.builder, self.target.parts
        dtype, kind = self.variant.spec.operands[k].dtype, self.column.type
        skipped = target.bitwise("and_", builder.sub(builder.trunc(self.column, I32), I32(1)), lanes - 1)
        first = builder.neg(builder.trunc(self.least(self.column, kind(lanes)), I32))
        stop = builder.trunc(self.least(builder.sub(self.end, self.column), kind(2 * lanes)), I32)
        elements = []
        for n in range(2 * lanes - 1):
            lane = self.most(self.least(builder.sub(I32(n), skipped), builder.sub(stop, I32(1))), first)
            elements.append(target.load_element(dtype, self.lane_address(k, lane)))
        return [
            *target.join([*elements, elements[-1]], dtype),
            target.bitwise("mul", skipped, dtype.itemsize),
        ]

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
            self._store_lanes(k, words, self.live_lanes())
        elif self.is_ragged:
            target.when(self.is_whole, whole, lambda _: self._store_lanes(k, words, self.live_lanes()))
        else:
            whole()

    def _store_lanes(self, k: int, words: Scalars, chosen: ir.Value) -> Scalars:
        target = self.target
        first = None if self.variant.routes[k] is Route.LANES else target.pinned(self.address(k))
        for lane, bits in enumerate(target.split(words, self.variant.spec.operands[k].dtype)):
            with self.builder.if_then(self.is_among(lane, chosen)):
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
        target, operands = self.target, self.variant.spec.operands
        shifted: list[int] = []

        def if_live() -> Scalars:
            outputs, rest = work(self)
            shifted.extend(k for k in outputs if self.variant.routes[k] is Route.SHIFTED)
            self.store_all({k: x for k, x in outputs.items() if k not in shifted})
            return [word for k in shifted for word in target.encode_words(outputs[k], operands[k].dtype)] + [
                *rest
            ]

        def otherwise(like: Scalars) -> Scalars:
            words = [I32(0)] * _WORDS * len(shifted)
            return words + [nothing] * (len(like) - len(words))

        # Shifted outputs pass between threads, so they are stored where the warp is together again.
        found = target.when(self.is_live, if_live, otherwise)
        for k in shifted:
            self._store_joined(k, found[:_WORDS])
            found = found[_WORDS:]
        return found

    def _neighbours(self) -> tuple[ir.Value, ir.Value]:
        """Whether the warp's previous thread has the previous pack, and its next the next, all whole."""
        target, builder = self.target, self.builder
        own = builder.select(self.is_whole, self.column, self.column.type(-2 * target.parts))
        before, after = (target.shuffle(own, way, I32(1)) for way in ("up", "down"))
        previous, following = (target.bitwise(name, own, target.parts) for name in ("sub", "add"))
        return builder.icmp_signed("==", before, previous), builder.icmp_signed("==", after, following)

    def _store_joined(self, k: int, words: Scalars) -> None:
        """One aligned store takes this pack's tail and the next one's head. What is left goes by lanes."""
        target, builder, address = self.target, self.builder, self.address(k)
        has_previous, has_next = self._neighbours()
        head = target.bitwise("and_", builder.neg(builder.trunc(address, I32)), WIDEST_ACCESS - 1)
        joined = target.shifted([*words, *(target.shuffle(word, "down", I32(1)) for word in words)], head)
        stores_tail = builder.select(builder.icmp_unsigned("==", head, I32(0)), self.is_whole, has_next)
        with builder.if_then(stores_tail):
            target.store_words(builder.add(address, builder.zext(head, I64)), joined)
        tail = builder.shl(I32(-1), target.bitwise("udiv", head, WIDEST_ACCESS // target.parts))
        head_left = builder.select(has_previous, I32(0), builder.not_(tail))
        left = builder.or_(head_left, builder.select(stores_tail, I32(0), tail))
        left = builder.select(self.is_live, builder.and_(left, self.live_lanes()), I32(0))
        with builder.if_then(builder.icmp_unsigned("!=", left, I32(0))):
            self._store_lanes(k, words, left)
