"""What the `@cuda.jit` kernels call for maps and sums. Each factory makes an instruction for one variant."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llvmlite import ir

from ..llvm.intrinsics import Scalars, instruction, integers
from ..llvm.lowering import lower
from ..llvm.target import I32, I64, Registers
from . import indexing, teams
from .packs import Pack
from .target import Gpu
from .variant import ADDRESSES, COLUMN, PHASE, REMAINING, Route, Variant, Walk

Outputs = dict[int, Registers]
"""By their positions among the operands."""


def locate(variant: Variant) -> Any:
    """(place, index, axes)"""

    @instruction(returns=0)
    def emit(builder: ir.IRBuilder, place: Scalars, index: ir.Value, axes: Any) -> Scalars:
        return indexing.locate(builder, place, index, axes, variant.is_wide)

    return emit


def _first_place(target: Gpu, addresses: Scalars, walk: Walk, thread: ir.Value) -> list[ir.Value]:
    builder, variant, origin = target.builder, target.variant, [I64(0), walk.size, walk.phase, *addresses]
    place = [*indexing.locate(builder, origin, thread, walk.grid, variant.is_wide)]
    if variant.is_ragged:
        place[COLUMN] = builder.sub(place[COLUMN], builder.and_(place[PHASE], I64(variant.lanes - 1)))
    place[REMAINING] = builder.select(
        builder.icmp_signed("<", thread, walk.threads), place[REMAINING], I64(0)
    )
    return place


def first_place(variant: Variant) -> Any:
    """(addresses, walk, thread). A thread beyond the walk gets a place with no live lanes."""

    @instruction(returns=integers(ADDRESSES + len(variant.routes)))
    def emit(builder: ir.IRBuilder, addresses: Scalars, walk: Any, thread: ir.Value) -> Scalars:
        target = Gpu(builder, variant, 1)
        place = _first_place(target, addresses, Walk(*walk), thread)
        for k, operand in enumerate(variant.spec.operands, ADDRESSES):
            place[k] = place[k] if operand.is_index else target.pinned(place[k])
        return place

    return emit


def _in_flight(target: Gpu, place: Scalars, walk: Walk) -> Pack:
    pack = Pack(target, place, walk)
    pack.prefetch(target.spec.recipe.map.inputs)
    return pack


def _outputs(pack: Pack, numbers: Scalars) -> Outputs:
    spec = pack.variant.spec
    results = lower(spec.recipe.map, pack.target, pack.load(spec.recipe.map.inputs), numbers)
    return dict(enumerate(results, len(spec.inputs)))


def map_packs(variant: Variant) -> Any:
    """(addresses, numbers, walk, thread): the packs of that thread and of those a block's width after it."""

    @instruction()
    def emit(
        builder: ir.IRBuilder, addresses: Scalars, numbers: Scalars, walk: Any, thread: ir.Value
    ) -> None:
        target, walk = Gpu(builder, variant, variant.lanes), Walk(*walk)
        threads = (builder.add(thread, I64(n * variant.threads)) for n in range(variant.packs))
        for pack in [_in_flight(target, _first_place(target, addresses, walk, n), walk) for n in threads]:
            pack.map(lambda pack: (_outputs(pack, numbers), []))

    return emit


def no_sums(variant: Variant) -> tuple[Any, ...]:
    return (variant.spec.compute.type(variant.spec.recipe.combine.value),) * variant.totals_at_once


def _store_run_totals(pack: Pack, walk: Walk, totals: Mapping[int, ir.Value], is_wanted: ir.Value) -> None:
    """Merge totals along the run over the teams that lie side by side, and let the first of them store."""
    target, builder, combine = pack.target, pack.builder, pack.variant.spec.recipe.combine
    if totals:
        merged = teams.across_lanes(target, [*totals.values()], combine, I32(1), walk.width)
        side = builder.and_(target.special("tid.x"), builder.sub(builder.trunc(walk.width, I32), I32(1)))
        with builder.if_then(builder.and_(is_wanted, builder.icmp_signed("==", side, I32(0)))):
            pack.store_all({k: [total] for k, total in zip(totals, merged, strict=True)})


def fold_packs(variant: Variant) -> Any:
    """(sums, place, step, numbers, walk): map a few packs from that step, and add up their terms."""
    spec, combine = variant.spec, variant.spec.recipe.combine
    outputs = range(len(spec.inputs), len(spec.operands))
    per_step = [k for k in outputs if variant.routes[k] is Route.SAME and k not in variant.summed]
    folded = [*per_step, *variant.summed]

    @instruction(returns=0)
    def emit(
        builder: ir.IRBuilder, sums: Scalars, first: Scalars, step: ir.Value, numbers: Scalars, walk: Any
    ) -> Scalars:
        target, walk = Gpu(builder, variant, variant.lanes), Walk(*walk)
        nothing = target.constant(target.real, combine.value)

        def with_terms(pack: Pack) -> tuple[Outputs, Scalars]:
            results, terms = _outputs(pack, numbers), []
            for k, lanes in zip(folded, pack.masked([results.pop(k) for k in folded], nothing), strict=True):
                terms += [*lanes] if variant.sum_lanes(k) > 1 else [target.merge_parts(lanes, combine)]
            return results, terms

        places = [
            indexing.stepped(builder, first, walk, builder.add(step, I64(n)), n > 0)
            for n in range(variant.packs)
        ]
        for place, pack in [(place, _in_flight(target, place, walk)) for place in places]:
            found = pack.map(with_terms, nothing)
            has_run = builder.icmp_signed(">", place[REMAINING], I64(0))
            _store_run_totals(pack, walk, dict(zip(per_step, found, strict=False)), has_run)
            sums = teams.merged(target, sums, found[len(per_step) :], combine)
        return sums

    return emit


def across_team(variant: Variant) -> Any:
    """(sums, width, team)"""

    @instruction(returns=0)
    def emit(builder: ir.IRBuilder, sums: Scalars, width: ir.Value, team: ir.Value) -> Scalars:
        return teams.across_team(
            Gpu(builder, variant, 1), sums, variant.spec.recipe.combine, width, team, I32(0)
        )

    return emit


def store_sums(variant: Variant) -> Any:
    """(sums, place, walk, is_leader). All threads must come here."""

    @instruction()
    def emit(builder: ir.IRBuilder, sums: Scalars, place: Scalars, walk: Any, is_leader: ir.Value) -> None:
        # The first run may be cut short, but every partial total must be written.
        walk, rest = Walk(*walk), iter(sums)
        pack = Pack(Gpu(builder, variant, variant.lanes), [place[COLUMN], walk.length, *place[PHASE:]], walk)
        totals = {k: [next(rest) for _ in range(variant.sum_lanes(k))] for k in variant.summed}
        along_run = {k: totals.pop(k)[0] for k in variant.summed if variant.routes[k] is Route.SAME}
        _store_run_totals(pack, walk, along_run, is_leader)
        with builder.if_then(builder.and_(is_leader, pack.is_live)):
            pack.store_all(totals)

    return emit


def add_partial(variant: Variant) -> Any:
    """(total, address): a tuple of one total, with the term at that address."""

    @instruction(returns=0)
    def emit(builder: ir.IRBuilder, total: Scalars, address: ir.Value) -> Scalars:
        target = Gpu(builder, variant, 1)
        return teams.merged(
            target, total, target.load(variant.spec.inputs[0], address), variant.spec.recipe.combine
        )

    return emit


def merge(variant: Variant) -> Any:
    @instruction(returns=0)
    def emit(builder: ir.IRBuilder, a: Scalars, b: Scalars) -> Scalars:
        return teams.merged(Gpu(builder, variant, 1), a, b, variant.spec.recipe.combine)

    return emit


def store_output(variant: Variant) -> Any:
    """(which, address, total), in the dtype of that output."""

    @instruction()
    def emit(builder: ir.IRBuilder, which: ir.Value, address: ir.Value, total: Scalars) -> None:
        for k, output in enumerate(variant.spec.outputs):
            with builder.if_then(builder.icmp_signed("==", which, I64(k))):
                Gpu(builder, variant, 1).store(output, address, total)

    return emit
