"""Copies a tile between two strided places: how operands enter and leave the buffer."""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import ir

from ..llvm.intrinsics import instruction
from ..llvm.target import I32
from ..specs import BIT, Dtype
from . import compiler
from .kernels import SIGNATURE, Kernel
from .memory import accessors, atomic, record, viewer

_strides_at = viewer(
    record(source_column=np.int64, source_row=np.int64, target_column=np.int64, target_row=np.int64)
)


def elements(itemsize: int) -> Kernel:
    (load, store), lanes = accessors(8 * itemsize), 64 // itemsize

    @instruction()
    def every_other(builder: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
        element = ir.IntType(8 * itemsize)
        both = builder.load(builder.inttoptr(source, ir.VectorType(element, 2 * lanes).as_pointer()), align=1)
        picked = builder.shuffle_vector(both, both, ir.VectorType(I32, lanes)(list(range(0, 2 * lanes, 2))))
        builder.store(picked, builder.inttoptr(target, picked.type.as_pointer()), align=1)

    def copy(source: int, target: int, strides_at: int, rows: int, columns: int) -> None:
        strides = _strides_at(strides_at)
        source_step, target_step = strides.source_column, strides.target_column
        # The last element goes by itself, since what follows it may not be ours to read.
        is_alternate = source_step == 2 * itemsize and target_step == itemsize
        quick = (columns - 1) // lanes * lanes if is_alternate else 0
        for _ in range(rows):
            for column in range(0, quick, lanes):
                every_other(source + column * source_step, target + column * itemsize)
            for column in range(quick, columns):
                store(target + column * target_step, load(source + column * source_step))
            source += strides.source_row
            target += strides.target_row

    return copy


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
