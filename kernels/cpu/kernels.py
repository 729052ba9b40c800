"""The `@njit` kernels. Each covers one tile: some rows whose elements lie side by side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from ..llvm.intrinsics import Scalars, advance, instruction, integers, reals
from ..llvm.target import I64
from ..spec import Access, Spec
from . import compiler as cpu_compiler
from .memory import stack_space
from .sweep import Reach, lanes, sweep
from .target import Cpu

Kernel = Callable[[int, int, int, int, int], None]
"""Takes the locations of the addresses, row strides and parameters, then the rows and columns."""

SIGNATURE = (types.int64,) * 5

CHAIN = 64
"""The most terms that are added one after another within a row."""


_MEMO_BYTES = 256 * 1024
_reserve_memo = stack_space(_MEMO_BYTES + 64)


def elementwise(spec: Spec, reach: Reach) -> Kernel:
    (words, parameters), store_totals = _loaders(spec), _store_row_totals(spec)
    apply = sweep(spec, reach)

    def kernel(addresses_at: int, strides_at: int, numbers_at: int, rows: int, columns: int) -> None:
        addresses, strides, numbers = words(addresses_at), words(strides_at), parameters(numbers_at)
        for row in range(rows):
            store_totals(addresses, apply(addresses, numbers, 0, columns, (row, 0, strides)))
            addresses = advance(addresses, strides, 1)

    return kernel


def rowwise(spec: Spec, reach: Reach, memo: bool) -> Kernel:
    """All the stages of a row while it is in the cache, then the map."""
    (words, parameters), has_two_stages = _loaders(spec), len(spec.stages) == 2
    # The next row is fetched during the last stage, which has the most arithmetic.
    first, last = _reduce_row(spec.stages[0]), _reduce_row(spec.stages[-1], memo=memo, next_row=True)
    apply = sweep(spec, reach, memo=memo)

    def kernel(addresses_at: int, strides_at: int, numbers_at: int, rows: int, columns: int) -> None:
        addresses, strides, numbers = words(addresses_at), words(strides_at), parameters(numbers_at)
        for row in range(rows):
            known, context = numbers, (row, _reserve_memo(), strides)
            if has_two_stages:
                known = known + first(addresses, known, columns, context)
            apply(addresses, known + last(addresses, known, columns, context), 0, columns, context)
            addresses = advance(addresses, strides, 1)

    return kernel


def _reduce_row(stage: Spec, **options: Any) -> Any:
    apply, block, combine = sweep(stage, **options), CHAIN * lanes(stage), stage.recipe.combine
    nothing = (stage.compute.type(combine.value),) * len(stage.outputs)

    @instruction(returns=0)
    def merge(builder: ir.IRBuilder, ours: Scalars, theirs: Scalars) -> Scalars:
        target = Cpu(builder, stage, 1)
        return [target.merge(a, b, combine) for a, b in zip(ours, theirs, strict=True)]

    @cpu_compiler.native(inline="always")
    def reduce_row(addresses: Any, known: Any, columns: int, context: Any) -> Any:
        totals = nothing
        for start in range(0, columns, block):
            totals = merge(totals, apply(addresses, known, start, min(start + block, columns), context))
        return totals

    return reduce_row


def _loaders(spec: Spec) -> tuple[Any, Any]:
    """Instructions that read a word for each operand, and the parameters in the type of the computation."""
    operands, numbers = len(spec.operands), len(spec.recipe.numbers)

    def array(builder: ir.IRBuilder, location: ir.Value, kind: ir.Type, count: int) -> Scalars:
        pointer = builder.inttoptr(location, kind.as_pointer())
        return [builder.load(builder.gep(pointer, [I64(k)])) for k in range(count)]

    @instruction(returns=integers(operands))
    def words(builder: ir.IRBuilder, location: ir.Value) -> Scalars:
        return array(builder, location, I64, operands)

    @instruction(returns=reals(spec, numbers))
    def parameters(builder: ir.IRBuilder, location: ir.Value) -> Scalars:
        scalar = Cpu(builder, spec, 1).scalar
        return [
            builder.fptrunc(number, scalar) for number in array(builder, location, ir.DoubleType(), numbers)
        ]

    return words, parameters


def _store_row_totals(spec: Spec) -> Any:
    positions = [position for position, total in spec.totals.items() if total.access is Access.ROW_TOTAL]

    @instruction()
    def store(builder: ir.IRBuilder, addresses: Scalars, totals: Scalars) -> None:
        for position, total in zip(positions, totals, strict=True):
            builder.store(total, builder.inttoptr(addresses[position], total.type.as_pointer()), align=1)

    return store


def address(spec: Spec, columns: int, reach: Reach) -> int:
    if not spec.recipe.stages:
        return cpu_compiler.build(elementwise, spec, reach, signature=SIGNATURE).address
    memo = columns * spec.compute.itemsize <= _MEMO_BYTES
    return cpu_compiler.build(rowwise, spec, reach, memo, signature=SIGNATURE).address
