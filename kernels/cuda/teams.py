"""Totals across threads, merged in a fixed order so that every run gives the same bits."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from ..graph.rows import Combine
from ..llvm.intrinsics import Scalars
from ..llvm.target import I32, call
from .shared import cell_size
from .target import SHARED, Gpu
from .variant import WARP


def repeat(
    builder: ir.IRBuilder,
    start: ir.Value,
    stop: ir.Value,
    following: Callable[[ir.Value], ir.Value],
    state: Scalars,
    body: Callable[[ir.Value, Scalars], Scalars],
) -> Scalars:
    """A loop that carries `state`. It is not unrolled: one pass is long, or there are few of them."""
    before, test, inside, after = builder.block, *(builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index, *carried = phis = [builder.phi(x.type) for x in (start, *state)]
    builder.cbranch(builder.icmp_signed("<", index, stop), inside, after)
    builder.position_at_end(inside)
    results = body(index, carried)
    for phi, first, later in zip(phis, (start, *state), (following(index), *results), strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, builder.block)
    module = builder.module
    loop = ir.MDValue(module, [module.add_metadata(["llvm.loop.unroll.disable"])], str(len(module.metadata)))
    loop.operands = (loop, *loop.operands)
    builder.branch(test).set_metadata("llvm.loop", loop)
    builder.position_at_end(after)
    return carried


def merged(target: Gpu, totals: Scalars, terms: Scalars, combine: Combine) -> Scalars:
    return [target.merge(total, term, combine) for total, term in zip(totals, terms, strict=True)]


def across_lanes(
    target: Gpu, totals: Scalars, combine: Combine, nearest: ir.Value, stop: ir.Value
) -> Scalars:
    """Merge the lanes of a warp that differ only in the bits from `nearest` up to `stop`."""
    builder = target.builder

    def with_partner(distance: ir.Value, totals: Scalars) -> Scalars:
        return merged(
            target, totals, [target.shuffle(total, "butterfly", distance) for total in totals], combine
        )

    nearest, stop = builder.trunc(nearest, I32), builder.trunc(stop, I32)
    return repeat(builder, nearest, stop, lambda n: builder.add(n, n), totals, with_partner)


def across_team(
    target: Gpu, totals: Scalars, combine: Combine, width: ir.Value, team: ir.Value, exchange: ir.Value
) -> Scalars:
    """Every member gets its team's totals. All threads of the block must come here."""
    builder, bitwise = target.builder, target.bitwise
    width, team, exchange = (builder.trunc(x, I32) for x in (width, team, exchange))
    span, thread = builder.mul(width, team), target.special("tid.x")
    spans_warps = builder.icmp_signed(">", span, I32(WARP))
    totals = across_lanes(target, totals, combine, width, builder.select(spans_warps, I32(WARP), span))

    def place(member: ir.Value) -> ir.Value:
        """Where the warp of that thread leaves this team's totals."""
        side = builder.and_(thread, bitwise("sub", width, 1))
        cell = builder.add(builder.mul(bitwise("udiv", member, WARP), width), side)
        return builder.add(
            builder.add(target.shared_memory(), exchange), bitwise("mul", cell, cell_size(target.variant))
        )

    def left_by(member: ir.Value) -> Scalars:
        words = target.load_words(place(member), target.integer, len(totals), SHARED)
        return [builder.bitcast(word, target.real) for word in words]

    def across_warps() -> Scalars:
        with builder.if_then(builder.icmp_signed("<", bitwise("urem", thread, WARP), width)):
            target.store_words(place(thread), [builder.bitcast(x, target.integer) for x in totals], SHARED)
        call(builder, "llvm.nvvm.barrier0", ir.VoidType())
        first = builder.and_(thread, builder.neg(span))
        results = repeat(
            builder,
            bitwise("add", first, WARP),
            builder.add(first, span),
            lambda member: bitwise("add", member, WARP),
            left_by(first),
            lambda member, so_far: merged(target, so_far, left_by(member), combine),
        )
        call(builder, "llvm.nvvm.barrier0", ir.VoidType())
        return results

    return target.when(spans_warps, across_warps, lambda _: totals) if totals else totals
