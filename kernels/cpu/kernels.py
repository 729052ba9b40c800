"""The `@njit` kernels. Each covers one tile: some rows whose elements lie side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..graph.graph import Graph
from ..graph.rows import keeping
from ..llvm.intrinsics import Scalars, instruction
from ..llvm.lowering import instructions
from ..llvm.target import I64
from ..specs import TOTALS, Access, Dtype, Operand, Spec
from . import compiler
from .memory import reserve
from .sweep import NO_STRIDE, PREFETCH_BYTES, DownSweep, Place, Reach, Sweep
from .target import Cpu

Kernel = Callable[[int, int, int, int, int], None]
"""Takes the locations of the addresses, row strides and numbers, then the rows and columns."""

SIGNATURE = (types.int64,) * 5

MEMO_BYTES = 32 * 1024
"""For a tile's remembered values. With all else on the stack, this fits a thread that has 128 KiB."""

_INSTRUCTIONS_PER_COPY = 10
"""About as many run in the time that a register takes to pass through the cache."""

PER_ROW_BYTES = 1024
"""For each total of a tile's rows."""


def kernel(spec: Spec, reach: Reach, is_short: bool, has_memo: bool) -> Kernel:
    @instruction()
    def cover(
        builder: ir.IRBuilder, addresses_at: Any, strides_at: Any, numbers_at: Any, rows: Any, columns: Any
    ) -> None:
        addresses, strides = (
            _array(builder, at, I64, len(spec.operands)) for at in (addresses_at, strides_at)
        )
        for count in rows, columns:
            builder.assume(builder.icmp_signed(">", count, I64(0)))
        places = list(map(Place, spec.operands, addresses, strides))
        given = _array(builder, numbers_at, ir.DoubleType(), spec.recipe.numbers)
        numbers = [builder.fptrunc(number, Cpu(builder, spec, 1).scalar) for number in given]
        inputs, outputs = places[: len(spec.inputs)], places[len(spec.inputs) :]
        sweep = functools.partial(
            DownSweep if spec.axis else Sweep, builder, spec, numbers=numbers, is_short=is_short
        )
        if spec.recipe.rows:
            _RowTile(builder, spec, sweep, rows, columns).emit(inputs, outputs, reach, has_memo)
        else:
            ahead = [(place, I64(PREFETCH_BYTES)) for place in inputs if reach > Reach.NEAR]
            options: dict[str, Any] = {
                "stream": reach is Reach.MEMORY,
                "prefetch": ahead,
                "combine": spec.recipe.combine,
            }
            sweep(spec.recipe.map, inputs=inputs, outputs=outputs, **options).emit(rows, columns)
        if reach is Reach.MEMORY:
            builder.fence("seq_cst")

    def tile(addresses_at: int, strides_at: int, numbers_at: int, rows: int, columns: int) -> None:
        cover(addresses_at, strides_at, numbers_at, rows, columns)

    return tile


def _array(builder: ir.IRBuilder, location: ir.Value, kind: ir.Type, count: int) -> Scalars:
    pointer = builder.inttoptr(location, kind.as_pointer())
    return [builder.load(builder.gep(pointer, [I64(k)])) for k in range(count)]


class _RowTile:
    """A row program on a tile that stays in the cache: a sweep for each stage, the summary, then the map.

    Each sweep takes all of the rows, so that short rows overlap and the summary has a row in each lane.
    """

    def __init__(
        self,
        builder: ir.IRBuilder,
        spec: Spec,
        sweep: Callable[..., Sweep],
        rows: ir.Value,
        columns: ir.Value,
    ) -> None:
        self.builder, self.spec, self.sweep, self.rows, self.columns = builder, spec, sweep, rows, columns

    def emit(self, inputs: list[Place], outputs: list[Place], reach: Reach, has_memo: bool) -> None:
        program, map_graph, compute = self.spec.recipe.rows, self.spec.recipe.map, self.spec.compute
        assert program is not None
        totals: list[Place] = []
        memo: list[Place] = []
        for stage in program.stages:
            terms, is_last = stage.terms, stage is program.stages[-1]
            new = [self._vector(compute) for _ in terms.results]
            spare = len(inputs) + len(program.summary.results)
            graphs = keeping(terms, map_graph, spare) if is_last else None
            if graphs and (has_memo or (reach < Reach.MEMORY and self._result_can_remember(graphs[1]))):
                (terms, map_graph), memo = graphs, [self._memo() if has_memo else outputs[0]]
            # The next tile is fetched during the last stage, which has the most arithmetic.
            self.sweep(
                terms,
                inputs=inputs + self._in_tile(totals),
                outputs=self._in_tile(new, written=True) + memo,
                combine=stage.combine,
                prefetch=self._next_tile(inputs) if is_last else (),
            ).emit(self.rows, self.columns)
            totals += new
        mapped = len(map_graph.results)
        summary = self._summarise(inputs, totals, outputs[mapped:])
        if mapped:
            given = inputs + self._in_tile(summary) + memo
            ahead = [] if program.stages else self._next_tile(inputs)
            last = self.sweep(
                map_graph,
                inputs=given,
                outputs=outputs[:mapped],
                stream=reach is Reach.MEMORY,
                prefetch=ahead,
            )
            last.emit(self.rows, self.columns)

    def _summarise(self, inputs: list[Place], totals: list[Place], results: list[Place]) -> list[Place]:
        program = self.spec.recipe.rows
        assert program is not None
        gathered = [
            self._as_vector(p, read=True) if k in program.summary.inputs else None
            for k, p in enumerate(inputs)
        ]
        vectors = [self._as_vector(place, read=False) for place in results]
        vectors += [self._vector(self.spec.compute) for _ in program.summary.results[len(results) :]]
        sweep = self.sweep(
            program.summary, inputs=gathered + totals, outputs=vectors, is_short=False, parts=1
        )
        sweep.emit(I64(1), self.columns if self.spec.axis else self.rows)
        for vector, place in zip(vectors, results if self.spec.axis == 0 else (), strict=False):
            self._copy(self._in_tile([vector])[0], place)
        return vectors

    def _vector(self, dtype: Dtype) -> Place:
        """Room for one element for each of the program's rows, side by side."""
        size = PER_ROW_BYTES * dtype.itemsize // self.spec.compute.itemsize
        return Place(Operand(dtype), reserve(self.builder, size), NO_STRIDE)

    def _in_tile(self, vectors: Sequence[Place], written: bool = False) -> list[Place]:
        """Such vectors, as a sweep over the tile sees them."""
        axis = self.spec.axis
        access = TOTALS[axis] if written else Access.EACH if axis else Access.SAME
        return [
            Place(Operand(v.operand.dtype, access), v.address, NO_STRIDE if axis else I64(v.operand.pitch))
            for v in vectors
        ]

    def _as_vector(self, place: Place, read: bool) -> Place:
        """An operand that has one element for each of the program's rows, as a vector."""
        if self.spec.axis:
            return place if read else place._replace(operand=Operand(place.operand.dtype))
        vector = self._vector(place.operand.dtype)
        if read:
            self._copy(place, self._in_tile([vector])[0])
        return vector

    def _copy(self, source: Place, target: Place) -> None:
        """The first element of each row."""
        builder, kind = self.builder, ir.IntType(8 * source.operand.dtype.itemsize).as_pointer()
        with cgutils.for_range(builder, self.rows) as loop:
            start, end = (
                builder.add(p.address, builder.mul(loop.index, p.row_stride)) for p in (source, target)
            )
            builder.store(
                builder.load(builder.inttoptr(start, kind), align=1), builder.inttoptr(end, kind), align=1
            )

    def _memo(self) -> Place:
        builder, compute = self.builder, self.spec.compute
        row_bytes = builder.and_(
            builder.add(builder.mul(self.columns, I64(compute.itemsize)), I64(63)), I64(-64)
        )
        return Place(Operand(compute), reserve(builder, MEMO_BYTES), row_bytes)

    def _result_can_remember(self, map_graph: Graph) -> bool:
        """Whether the first result can stand in for the memo. It may be an input's own memory."""
        memo = Operand(self.spec.compute)
        is_read_later = any(k in map_graph.inputs for k, x in enumerate(self.spec.inputs) if x == memo)
        return self.spec.outputs[0] == memo and not is_read_later

    def _next_tile(self, inputs: list[Place]) -> list[tuple[Place, ir.Value]]:
        """The inputs that vary along a row, each with the distance to its next tile."""
        places, multiply = [place for place in inputs if place.operand.pitch], self.builder.mul
        if self.spec.axis:
            return [(place, multiply(self.columns, I64(place.operand.pitch))) for place in places]
        return [(place, multiply(self.rows, place.row_stride)) for place in places]


@functools.lru_cache(maxsize=4096)
def weight(spec: Spec) -> int:
    """The work in one element, counted in bytes that could be copied in that time."""
    graphs = [
        spec.recipe.map,
        *(stage.terms for stage in (spec.recipe.rows.stages if spec.recipe.rows else ())),
    ]
    count = sum(instructions(graph, Cpu(None, spec, 1).machine) for graph in graphs)
    return spec.compute.itemsize * max(_INSTRUCTIONS_PER_COPY, count) // _INSTRUCTIONS_PER_COPY


@functools.lru_cache(maxsize=4096)
def address(spec: Spec, reach: Reach, is_short: bool = False, has_memo: bool = False) -> int:
    return compiler.build(kernel, spec, reach, is_short, has_memo, signature=SIGNATURE).address
