"""The one door from Python into the CPU kernels.

It takes arrays as they are and reads NumPy's C struct, which costs a fraction of Numba's own dispatch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from . import compiler as cpu_compiler
from . import threads as cpu_threads
from .compiler import native
from .memory import acquire_gil, identity, load64, record, release_gil, stack_space, viewer
from .tiles import CALL, call_at, job_at

DONE, DECLINED = 0, -1
"""Any other answer is a number of threads to start before asking again."""

ANY_LENGTH = -1
"""As a job's columns: it is for plain arrays of any shape, which have not been checked."""

FAR_BYTES = 6 * 1024 * 1024
"""From this size an array is better served by another kernel, so the shortcut declines."""

_HOLD_GIL_BELOW = 16 * 1024

_array_at = viewer(
    record(
        head=(object.__basicsize__ // 8 - 1,),
        type=np.int64,
        data=np.int64,
        ndim=np.int32,
        shape=np.int64,
        strides=np.int64,
        base=np.int64,
        dtype=np.int64,
        flags=np.int32,
    )
)
_CONTIGUOUS, _WRITEABLE = 0x3, 0x400
_TUPLE_ITEMS = tuple.__basicsize__
_reserve_call = stack_space(CALL.itemsize)


@native(no_cpython_wrapper=True)
def _plain_size(items: int, inputs: int, operands: int, itemsize: int, ndarray: int) -> int:
    """The size of arrays that are alike, contiguous and safe to write; otherwise 0."""
    first, size, order = _array_at(load64(items)), 1, _CONTIGUOUS
    for axis in range(first.ndim):
        size *= load64(first.shape + 8 * axis)
    for k in range(operands):
        array = _array_at(load64(items + 8 * k))
        if array.type != ndarray or array.dtype != first.dtype or array.ndim != first.ndim:
            return 0
        order &= array.flags
        for axis in range(first.ndim):
            if load64(array.shape + 8 * axis) != load64(first.shape + 8 * axis):
                return 0
        for earlier in range(k if k >= inputs else 0):
            distance = abs(array.data - _array_at(load64(items + 8 * earlier)).data)
            overlaps = distance < size * itemsize and (distance > 0 or earlier >= inputs)
            if overlaps or not array.flags & _WRITEABLE:
                return 0
    return size if order and size * itemsize < FAR_BYTES else 0


def _entry() -> Callable[..., int]:
    def enter(job_array: Any, numbers: Any, arrays: Any) -> int:
        call_address, items = _reserve_call(), identity(arrays) + _TUPLE_ITEMS
        call, owner = call_at(call_address), _array_at(identity(job_array))
        job = job_at(owner.data)
        call.job, call.numbers, call.columns = owner.data, _array_at(identity(numbers)).data, job.columns
        if job.columns == ANY_LENGTH:
            call.columns = _plain_size(items, job.inputs, job.operands, job.itemsize, owner.type)
            if not call.columns:
                return DECLINED
        for k in range(job.operands):
            call.addresses[k] = _array_at(load64(items + 8 * k)).data * job.address_scales[k]
        call.tiles = (call.columns + job.tile_columns - 1) // job.tile_columns * job.lengths[1] * job.planes
        work = call.columns * job.rows * job.planes * job.weight
        state = release_gil() if work >= _HOLD_GIL_BELOW else 0
        answer = cpu_threads.run(job.pool, call_address, work)
        if state:
            acquire_gil(state)
        return answer

    return enter


def entry() -> Callable[[np.ndarray, np.ndarray, tuple[Any, ...]], int]:
    """enter(job, numbers, arrays)"""
    return cpu_compiler.build(_entry, signature=(types.Object(object),) * 3).call
