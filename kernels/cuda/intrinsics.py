"""What a `@cuda.jit` kernel calls to touch elements. Each factory returns an instruction for one `Spec`."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from ..graph.values import Value
from ..llvm.intrinsics import Scalars, along_row, instruction, moved, read, write
from ..llvm.target import I8, I64, call
from ..specs import Access, Spec
from .target import SHARED, Gpu


class Variant(NamedTuple):
    """A spec as one kernel runs it. A pack is `lanes` neighbouring elements."""

    spec: Spec
    capability: tuple[int, int]
    lanes: int
    alignment: int

    def target(self, builder: ir.IRBuilder) -> Gpu:
        return Gpu(builder, self.spec, self.lanes, self.capability, self.alignment)

    @property
    def no_totals(self) -> tuple[Any, ...]:
        """A thread keeps a row total as one number, and a column total as one for each lane."""
        totals = self.spec.totals.values()
        count = sum(self.lanes if total.access is Access.COLUMN_TOTAL else 1 for total in totals)
        return (self.spec.compute.type(self.spec.recipe.combine.value),) * count


def map_packs(variant: Variant, count: int = 1, spacing: int = 0) -> Any:
    """(addresses, numbers, index): `count` packs, `spacing` elements apart, all loaded before any store."""
    spec = variant.spec

    @instruction()
    def emit(builder: ir.IRBuilder, addresses: Scalars, numbers: Scalars, index: ir.Value) -> None:
        target = variant.target(builder)
        places = [
            along_row(builder, spec, addresses, builder.add(index, I64(k * spacing))) for k in range(count)
        ]
        for place, inputs in [(place, read(target, spec, place)) for place in places]:
            write(target, spec, place, inputs, numbers)

    return emit


def fold_pack(variant: Variant) -> Any:
    """(totals, addresses, numbers): map one pack, and return the totals with its terms."""

    @instruction(returns=0)
    def emit(builder: ir.IRBuilder, totals: Scalars, addresses: Scalars, numbers: Scalars) -> Scalars:
        target = variant.target(builder)
        terms = write(target, variant.spec, addresses, read(target, variant.spec, addresses), numbers)
        return _accumulate(target, variant.spec, totals, terms)

    return emit


def _accumulate(target: Gpu, spec: Spec, totals: Scalars, terms: list[Value]) -> Scalars:
    combine = spec.recipe.combine
    scalars: list[ir.Value] = []
    for term, total in zip(terms, spec.totals.values(), strict=True):
        scalars += term.parts if total.access is Access.COLUMN_TOTAL else [target.merge_parts(term, combine)]
    return [target.merge(total, scalar, combine) for total, scalar in zip(totals, scalars, strict=True)]


def store_totals(variant: Variant) -> Any:
    @instruction()
    def emit(builder: ir.IRBuilder, addresses: Scalars, totals: Scalars) -> None:
        target, share = variant.target(builder), len(totals) // len(variant.spec.totals)
        for k, (position, total) in enumerate(variant.spec.totals.items()):
            target.store(total, addresses[position], Value(target, totals[k * share : (k + 1) * share]))

    return emit


def merge(variant: Variant) -> Any:
    @instruction(returns=0)
    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return variant.target(builder).merge(a, b, variant.spec.recipe.combine)

    return emit


# A row in shared memory: the first input's elements, then the next input's. A thread's share of it is
# its first column, the step to its next pack, where the row starts in shared memory, and the row's length.


def _places(
    builder: ir.IRBuilder, spec: Spec, addresses: Scalars, share: Scalars, pack: ir.Value
) -> tuple[Scalars, Scalars]:
    """Where a pack lies in global memory, and in shared memory."""
    (first, step, origin, columns), module = share, builder.module
    if "gpuact_rows" not in module.globals:
        rows = ir.GlobalVariable(module, ir.ArrayType(I8, 0), "gpuact_rows", addrspace=SHARED)
        rows.linkage, rows.align = "external", 16
    base, itemsize = builder.ptrtoint(module.globals["gpuact_rows"], I64), I64(spec.storage.itemsize)
    column = builder.add(first, builder.mul(pack, step))
    starts = [builder.add(origin, builder.mul(columns, I64(k))) for k in range(len(spec.inputs))]
    shared = [builder.add(base, builder.mul(builder.add(start, column), itemsize)) for start in starts]
    return along_row(builder, spec, addresses, column), shared


def stash_pack(variant: Variant) -> Any:
    """(addresses, share, pack): copy one pack of each input into shared memory."""
    spec, size = variant.spec, variant.lanes * variant.spec.storage.itemsize

    @instruction()
    def emit(builder: ir.IRBuilder, addresses: Scalars, share: Scalars, pack: ir.Value) -> None:
        target = variant.target(builder)
        for source, place in zip(*_places(builder, spec, addresses, share, pack), strict=False):
            target.stash(source, place, size)

    return emit


def await_stash(variant: Variant) -> Any:
    """(): wait for this thread's copies. It reads no others."""

    @instruction()
    def emit(builder: ir.IRBuilder) -> None:
        variant.target(builder).await_stash()

    return emit


def use_stashed_pack(variant: Variant) -> Any:
    """(totals, addresses, known, share, pack): `fold_pack`, from shared memory."""
    spec = variant.spec

    @instruction(returns=0)
    def emit(
        builder: ir.IRBuilder, totals: Any, addresses: Any, known: Any, share: Any, pack: Any
    ) -> Scalars:
        target = variant.target(builder)
        addresses, places = _places(builder, spec, addresses, share, pack)
        inputs = [target.load(operand, at, SHARED) for operand, at in zip(spec.inputs, places, strict=True)]
        return _accumulate(target, spec, totals, write(target, spec, addresses, inputs, known))

    return emit


# Index arithmetic. A 64-bit division costs more than most activations, so the host prepares a multiplier.


def divisor(length: int) -> tuple[int, int, int]:
    """`length`, with a multiplier and a shift that divide any index below 2⁶² by it."""
    shift = (length - 1).bit_length()
    return length, 2 ** (62 + shift) // length + 1, shift


def _divide(builder: ir.IRBuilder, index: ir.Value, divisor: Scalars) -> Scalars:
    length, multiplier, shift = divisor
    quotient = builder.lshr(
        call(builder, "__nv_umul64hi", I64, builder.shl(index, I64(2)), multiplier), shift
    )
    return [quotient, builder.sub(index, builder.mul(quotient, length))]


divide = instruction(returns=types.UniTuple(types.int64, 2))(_divide)
"""divmod(index, divisor)"""


@instruction(returns=0)
def locate(
    builder: ir.IRBuilder, addresses: Scalars, index: ir.Value, divisors: Any, strides: Any
) -> Scalars:
    """The addresses of item `index` of a grid. The last axis needs no divisor."""
    for axis_divisor, axis_strides in zip(divisors, strides[:-1], strict=False):
        index, position = _divide(builder, index, axis_divisor)
        addresses = moved(builder, addresses, axis_strides, position)
    return moved(builder, addresses, strides[-1], index)
