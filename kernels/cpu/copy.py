"""Copies a tile between two strided places: how operands enter and leave the buffer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from ..llvm.intrinsics import instruction
from ..llvm.target import I64
from ..specs import BIT, Dtype
from . import compiler
from .kernels import SIGNATURE, Kernel
from .memory import accessors, atomic, record, viewer
from .target import lanes_below, masked_load, masked_store, prefetch, processor, shuffle

_AHEAD = 8192
"""About a tile."""

_FEW = 3
"""Up to this many rows or columns, a transposition goes faster element by element."""

_strides_at = viewer(
    record(source_column=np.int64, source_row=np.int64, target_column=np.int64, target_row=np.int64)
)


def elements(itemsize: int) -> Kernel:
    (load, store), lanes = accessors(8 * itemsize), min(16, processor().register_bytes // itemsize)
    kind, has_masks = ir.VectorType(ir.IntType(8 * itemsize), lanes), processor().masks(itemsize)
    every_other, transpose = _every_other(kind), _transpose(kind)

    def copy(source: int, target: int, strides_at: int, rows: int, columns: int) -> None:
        strides = _strides_at(strides_at)
        source_step, target_step = strides.source_column, strides.target_column
        source_row, target_row = strides.source_row, strides.target_row
        if target_step == itemsize and source_row == itemsize:  # walk the source's way
            rows, columns, source_step, source_row = columns, rows, source_row, source_step
            target_step, target_row = target_row, target_step
        if has_masks and source_step == itemsize and target_row == itemsize and min(rows, columns) > _FEW:
            for row in range(0, rows, lanes):
                for column in range(0, columns, lanes):
                    start, end = source + row * source_row, target + column * target_step
                    block = rows - row, columns - column
                    transpose(start + column * itemsize, source_row, end + row * itemsize, target_step, block)
            return
        if rows > columns:
            rows, columns, source_step, source_row = columns, rows, source_row, source_step
            target_step, target_row = target_row, target_step
        # The last element goes by itself, since what follows it may not be ours to read.
        is_alternate = source_step == 2 * itemsize and target_step == itemsize
        quick = (columns - 1) // lanes * lanes if is_alternate else 0
        for _ in range(rows):
            for column in range(0, quick, lanes):
                every_other(source + column * source_step, target + column * itemsize)
            for column in range(quick, columns):
                store(target + column * target_step, load(source + column * source_step))
            source += source_row
            target += target_row

    return copy


def _every_other(kind: ir.VectorType) -> Any:
    @instruction()
    def emit(builder: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
        both = builder.load(
            builder.inttoptr(source, ir.VectorType(kind.element, 2 * kind.count).as_pointer()), align=1
        )
        picked = shuffle(builder, both, both, range(0, 2 * kind.count, 2))
        builder.store(picked, builder.inttoptr(target, kind.as_pointer()), align=1)

    return emit


def _transpose(kind: ir.VectorType) -> Any:
    """Turns a square of registers, of which only `block` rows and columns touch memory."""
    lanes, half = kind.count, kind.count // 2
    zips = [[lane // 2 + start + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]

    @instruction()
    def emit(
        builder: ir.IRBuilder, source: Any, source_row: Any, target: Any, target_row: Any, block: Any
    ) -> None:
        def places(start: ir.Value, stride: ir.Value, count: ir.Value, length: ir.Value) -> Iterator[Any]:
            """Each register's pointer and mask. Those past the end repeat the last."""
            last, mask = builder.sub(count, I64(1)), lanes_below(builder, length, lanes)
            for k in range(lanes):
                is_there = builder.icmp_signed("<", I64(k), count)
                address = builder.add(start, builder.mul(builder.select(is_there, I64(k), last), stride))
                yield is_there, builder.inttoptr(address, kind.as_pointer()), mask

        registers = []
        for _, pointer, mask in places(source, source_row, *block):
            prefetch(builder, builder.add(builder.ptrtoint(pointer, I64), I64(_AHEAD)))
            registers.append(masked_load(builder, pointer, mask))
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(registers[:half], registers[half:], strict=True)
            registers = [shuffle(builder, a, b, order) for a, b in pairs for order in zips]
        for register, (is_there, pointer, mask) in zip(
            registers, places(target, target_row, *block[::-1]), strict=True
        ):
            with builder.if_then(is_there):
                masked_store(builder, register, pointer, mask)

    return emit


def bits() -> Kernel:
    (load, store), clear, set_ = accessors(32), atomic("and", 32), atomic("or", 32)

    def copy(source: int, target: int, strides_at: int, rows: int, columns: int) -> None:
        strides = _strides_at(strides_at)
        longest = 32 if strides.source_column == 1 and strides.target_column == 1 else 1
        for row in range(rows):
            start, end = source + row * strides.source_row, target + row * strides.target_row
            left = columns
            while left:
                count = min(left, longest, 32 - end % 32)
                window = load(start // 32 * 4) | load((start + count - 1) // 32 * 4) << 32
                field = ((1 << count) - 1) << end % 32
                value = (window >> start % 32 << end % 32) & field
                if count == 32:
                    store(end // 32 * 4, value)
                else:  # the rest of this word may be another thread's
                    clear(end // 32 * 4, ~field)
                    set_(end // 32 * 4, value)
                start += count * strides.source_column
                end += count * strides.target_column
                left -= count

    return copy


@functools.cache
def address(dtype: Dtype) -> int:
    maker = (bits,) if dtype is BIT else (elements, dtype.itemsize)
    return compiler.build(*maker, signature=SIGNATURE).address
