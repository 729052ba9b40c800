"""The SIMD loop along one row. It is emitted by hand: LLVM's vectoriser gives up on in-place use."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..graph.values import Value, where
from ..llvm.intrinsics import Scalars, along_row, instruction, moved, read, reals, write
from ..llvm.target import I64
from ..spec import Access, Spec
from .target import Cpu, processor

_WORTH_ALIGNING = 512
"""Elements in a row, from which aligned stores repay one more partial step."""

_PREFETCH_BYTES = 2048


class Reach(enum.IntEnum):
    """How far from the core the arrays lie."""

    NEAR = enum.auto()
    FAR = enum.auto()
    """The hardware's own prefetching falls behind."""
    MEMORY = enum.auto()
    """The result cannot stay in the cache either, so stores bypass it."""


def sweep(spec: Spec, reach: Reach = Reach.NEAR, *, memo: bool = False, next_row: bool = False) -> Any:
    """sweep(addresses, known, start, stop, context) covers those columns and returns the row totals.

    The context is the row's number in its tile, the address of its memo, and the distance to the next row.
    """
    row_totals = sum(total.access is Access.ROW_TOTAL for total in spec.totals.values())

    @instruction(returns=reals(spec, row_totals))
    def emit(
        builder: ir.IRBuilder, addresses: Scalars, known: Scalars, start: Any, stop: Any, context: Any
    ) -> Any:
        row, memo_start, strides = context
        is_far = reach > Reach.NEAR and not spec.recipe.stages
        ahead = strides if next_row else [I64(_PREFETCH_BYTES)] * len(strides) if is_far else None
        whole = Cpu(builder, spec, processor().parts(spec.storage), stream=reach is Reach.MEMORY)
        nothing = whole.lift(spec.recipe.combine.value).parts
        running = [[cgutils.alloca_once_value(builder, part) for part in nothing] for _ in range(row_totals)]

        def step(target: Cpu, index: ir.Value) -> None:
            here = along_row(builder, spec, addresses, index)
            if memo:
                target.memo = builder.add(memo_start, builder.mul(index, I64(spec.compute.itemsize)))
            if ahead and target is whole:
                for operand, address in zip(spec.inputs, moved(builder, here, ahead, I64(1)), strict=False):
                    whole.prefetch(operand, address)
            terms = write(target, spec, here, read(target, spec, here), known)
            if row_totals:
                _add_to_row_totals(target, spec, terms, running)
            else:
                _add_to_column_totals(target, spec, terms, here, builder.icmp_signed("==", row, I64(0)))

        _cover(whole, spec, addresses, start, stop, step)
        return [whole.total(_loaded(whole, slots), spec.recipe.combine) for slots in running]

    return emit


def _cover(
    whole: Cpu, spec: Spec, addresses: Scalars, start: ir.Value, stop: ir.Value, step: Callable[..., None]
) -> None:
    """Partial steps up to an aligned address, whole steps, then partial steps to the end."""
    builder, lanes = whole.builder, whole.width * whole.parts
    head = builder.add(start, _head(whole, spec, addresses, start, stop))
    tail = builder.sub(stop, builder.urem(builder.sub(stop, head), I64(lanes)))
    if whole.stream:
        for offset in _misalignments(whole, spec, along_row(builder, spec, addresses, head)):
            tail = builder.select(builder.icmp_signed("==", offset, I64(0)), tail, head)
    # Two rounds share one copy of the partial step.
    with cgutils.for_range(builder, I64(2)) as rounds:
        is_tail = builder.icmp_signed("==", rounds.index, I64(1))
        begin, end = builder.select(is_tail, tail, start), builder.select(is_tail, stop, head)
        with cgutils.for_range_slice(builder, begin, end, I64(whole.width)) as (index, _):
            step(Cpu(builder, spec, 1, count=builder.sub(end, index)), index)
        with cgutils.for_range_slice(builder, end, tail, I64(lanes)) as (index, _):
            step(whole, index)
    if whole.stream:
        builder.fence("seq_cst")


def _head(whole: Cpu, spec: Spec, addresses: Scalars, start: ir.Value, stop: ir.Value) -> ir.Value:
    """Elements before the first output is aligned. Masks and row totals must not depend on addresses."""
    builder = whole.builder
    if spec.has_mask or any(output.access is Access.ROW_TOTAL for output in spec.outputs):
        return I64(0)
    offsets = _misalignments(whole, spec, along_row(builder, spec, addresses, start))
    if not offsets:
        return I64(0)
    past = builder.udiv(offsets[0], I64(spec.outputs[0].dtype.itemsize))
    is_long = builder.icmp_signed(">=", builder.sub(stop, start), I64(_WORTH_ALIGNING))
    return builder.select(is_long, whole.bitwise("and_", builder.neg(past), whole.width - 1), I64(0))


def _misalignments(whole: Cpu, spec: Spec, addresses: Scalars) -> list[ir.Value]:
    return [
        whole.bitwise("urem", address, whole.width * output.pitch)
        for output, address in zip(spec.outputs, addresses[len(spec.inputs) :], strict=True)
        if output.access is Access.EACH and output.address_scale == 1
    ]


def _loaded(target: Cpu, slots: list[ir.Value]) -> Value:
    return Value(target, [target.builder.load(slot) for slot in slots[: target.parts]])


def _add_to_row_totals(target: Cpu, spec: Spec, terms: list[Value], running: list[list[ir.Value]]) -> None:
    combine = spec.recipe.combine
    for term, slots in zip(terms, running, strict=True):
        term = term if target.count is None else where(target.live(), term, combine.value)
        for part, slot in zip(combine(_loaded(target, slots), term).parts, slots, strict=False):
            target.builder.store(part, slot)


def _add_to_column_totals(
    target: Cpu, spec: Spec, terms: list[Value], addresses: Scalars, is_first_row: ir.Value
) -> None:
    combine, is_first = spec.recipe.combine, Value(target, [is_first_row] * target.parts)
    for term, (position, total) in zip(terms, spec.totals.items(), strict=True):
        so_far = where(is_first, combine.value, target.load(total, addresses[position]))
        target.store(total, addresses[position], combine(so_far, term))


def lanes(spec: Spec) -> int:
    """Elements in a whole step."""
    return processor().width(spec.storage) * processor().parts(spec.storage)
