"""What the `@cuda.jit` kernels call for row programs.

Totals and summaries are flat tuples, with a number for each of the thread's rows: one, or a pack's lanes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ..graph.graph import Graph
from ..graph.rows import RowProgram, Stage
from ..llvm.intrinsics import Scalars, instruction, reals
from ..llvm.lowering import lower
from ..llvm.target import I32, Registers
from ..specs import Operand
from . import teams
from .held import HeldPack, is_copied
from .packs import Pack
from .shared import memo_graphs
from .target import Gpu
from .variant import Variant, Walk

Steps = tuple[ir.Value, ir.Value, Callable[[ir.Value], ir.Value]]
"""The first, the stop, and what gives the next."""


def _program(variant: Variant) -> RowProgram:
    assert variant.spec.recipe.rows is not None
    return variant.spec.recipe.rows


def _values(variant: Variant, flat: Scalars, first: int, lanes: int) -> dict[int, Registers]:
    """Such a tuple as a graph's inputs from `first` on, for a target with that many lanes."""
    rows = variant.total_lanes
    return {first + k: [*flat[k * rows : (k + 1) * rows]] * (lanes // rows) for k in range(len(flat) // rows)}


def _flat(values: Sequence[Registers]) -> Scalars:
    return [x for registers in values for x in registers]


def _read(pack: Pack, graph: Graph, known: Scalars) -> dict[int, Registers]:
    count = _program(pack.variant).inputs
    return pack.load(k for k in graph.inputs if k < count) | _values(
        pack.variant, known, count, pack.target.parts
    )


def _steps(builder: ir.IRBuilder, walk: Walk, stride: int = 1) -> Steps:
    return _by(builder, I32(0), builder.trunc(walk.steps, I32), I32(stride))


def _by(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, stride: ir.Value) -> Steps:
    return start, stop, lambda step: builder.add(step, stride)


def _run_stages(
    target: Gpu, walk: Walk, steps: Steps, terms: Callable[[Stage, Scalars, ir.Value], Scalars]
) -> Scalars:
    """For each stage, merge `terms(stage, earlier totals, step)` over those steps, then over the team."""
    builder, variant = target.builder, target.variant

    def run(stage: Stage, earlier: Scalars) -> Scalars:
        def fold(step: ir.Value, totals: Scalars) -> Scalars:
            return teams.merged(target, totals, terms(stage, earlier, step), stage.combine)

        count = len(stage.terms.results) * variant.total_lanes
        nothing = [target.constant(target.real, stage.combine.value)] * count
        totals = teams.repeat(builder, *steps, nothing, fold)
        return teams.across_team(target, totals, stage.combine, walk.width, walk.team, walk.exchange)

    totals: list[ir.Value] = []
    for stage in _program(variant).stages:
        totals += run(stage, [*totals])
    return totals


def _for_packs(
    target: Gpu, place: Scalars, walk: Walk, count: int, *visits: Callable[[HeldPack], Any]
) -> None:
    """Take the thread's packs `count` at a time, and pay each visit to all of those."""
    builder = target.builder

    def take_steps(step: ir.Value, _: Scalars) -> Scalars:
        packs = [HeldPack(target, place, walk, builder.add(step, I32(n)), n > 0) for n in range(count)]
        for visit, pack in itertools.product(visits, packs):
            visit(pack)
        return []

    teams.repeat(builder, *_steps(builder, walk, count), [], take_steps)


def stash_packs(variant: Variant) -> Any:
    """(place, walk): start to copy the thread's packs into shared memory."""

    @instruction()
    def emit(builder: ir.IRBuilder, place: Scalars, walk: Any) -> None:
        target = Gpu(builder, variant, variant.lanes)
        # Nothing else needs registers yet, so twice as many packs can pass through them.
        count = 1 if all(is_copied(target, k) for k in variant.held) else 2 * variant.packs
        _for_packs(target, place, Walk(*walk), count, HeldPack.start_stash, HeldPack.finish_stash)

    return emit


def totals_of_held(variant: Variant) -> Any:
    """(place, numbers, walk): wait for the copies, then run every stage over the team's packs."""
    program, memo = _program(variant), variant.has_memo and memo_graphs(variant.spec.recipe)

    @instruction(returns=reals(variant.spec, program.totals * variant.total_lanes))
    def emit(builder: ir.IRBuilder, place: Scalars, numbers: Scalars, walk: Any) -> Scalars:
        target, walk = Gpu(builder, variant, variant.lanes), Walk(*walk)

        def terms(stage: Stage, earlier: Scalars, step: ir.Value) -> Scalars:
            pack = HeldPack(target, place, walk, step)
            graph = memo[0] if memo and stage is program.stages[-1] else stage.terms
            nothing = target.constant(target.real, stage.combine.value)

            def of_pack() -> Scalars:
                results = lower(graph, target, _read(pack, graph, earlier), numbers)
                if graph is not stage.terms:
                    pack.remember(results.pop())
                if variant.spec.axis:
                    return _flat(results)
                return [target.merge_parts(x, stage.combine) for x in pack.masked(results, nothing)]

            return target.when(pack.is_live, of_pack, lambda like: [nothing] * len(like))

        target.await_copies()
        return _run_stages(target, walk, _steps(builder, walk), terms)

    return emit


def _part_addresses(target: Gpu, scratch: ir.Value, part: ir.Value) -> Scalars:
    count, size = _program(target.variant).totals * target.variant.total_lanes, target.spec.compute.itemsize
    first = target.builder.add(scratch, target.bitwise("mul", part, count * size))
    return [target.bitwise("add", first, k * size) for k in range(count)]


def store_part(variant: Variant) -> Any:
    """(scratch, part, totals)"""

    @instruction()
    def emit(builder: ir.IRBuilder, scratch: ir.Value, part: ir.Value, totals: Scalars) -> None:
        target = Gpu(builder, variant, 1)
        for address, total in zip(_part_addresses(target, scratch, part), totals, strict=True):
            target.store(Operand(variant.spec.compute), address, [total])

    return emit


def totals_of_parts(variant: Variant) -> Any:
    """(scratch, (start, stop, stride), numbers, walk): merge what the team finds in those parts."""
    program, operand = _program(variant), Operand(variant.spec.compute)

    @instruction(returns=reals(variant.spec, program.totals * variant.total_lanes))
    def emit(
        builder: ir.IRBuilder, scratch: ir.Value, parts: Scalars, numbers: Scalars, walk: Any
    ) -> Scalars:
        target = Gpu(builder, variant, variant.total_lanes)

        def terms(stage: Stage, earlier: Scalars, part: ir.Value) -> Scalars:
            own = [target.load(operand, address)[0] for address in _part_addresses(target, scratch, part)]
            return _flat(
                lower(stage.merging, target, _values(variant, [*own, *earlier], 0, target.parts), numbers)
            )

        return _run_stages(target, Walk(*walk), _by(builder, *parts), terms)

    return emit


def summarise(variant: Variant) -> Any:
    """(totals, place, numbers, walk, is_leader): the summary. A row's leader stores the row's results."""
    program = _program(variant)
    results = range(len(variant.routes) - program.results, len(variant.routes))

    @instruction(returns=reals(variant.spec, len(program.summary.results) * variant.total_lanes))
    def emit(
        builder: ir.IRBuilder, totals: Scalars, place: Scalars, numbers: Scalars, walk: Any, is_leader: Any
    ) -> Any:
        target = Gpu(builder, variant, variant.total_lanes)
        pack = Pack(target, place, Walk(*walk))

        def summary() -> Scalars:
            values = lower(program.summary, target, _read(pack, program.summary, totals), numbers)
            with builder.if_then(is_leader):
                pack.store_all(dict(zip(results, values, strict=False)))
            return _flat(values)

        return target.when(pack.is_live, summary)

    return emit


def map_packs(variant: Variant) -> Any:
    """(summary, place, numbers, walk)"""
    program, memo = _program(variant), variant.has_memo and memo_graphs(variant.spec.recipe)
    graph = memo[1] if memo else variant.spec.recipe.map

    @instruction()
    def emit(builder: ir.IRBuilder, summary: Scalars, place: Scalars, numbers: Scalars, walk: Any) -> None:
        def outputs(pack: HeldPack) -> tuple[dict[int, Registers], Scalars]:
            inputs = _read(pack, graph, summary)
            if memo:
                inputs[program.inputs + len(program.summary.results)] = pack.recall()
            return dict(enumerate(lower(graph, pack.target, inputs, numbers), program.inputs)), []

        def start(pack: HeldPack) -> None:
            pack.prefetch(k for k in graph.inputs if k < program.inputs and k not in variant.held)

        count = 1 if variant.held else variant.packs
        _for_packs(
            Gpu(builder, variant, variant.lanes),
            place,
            Walk(*walk),
            count,
            start,
            lambda pack: pack.map(outputs),
        )

    return emit
