"""The two doors from Python into the CPU kernels.

They take arrays as they are and read NumPy's C structs, which costs a fraction of Numba's own dispatch.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..views import Shape
from . import compiler, openmp, threads
from .compiler import native
from .memory import (
    acquire_gil,
    as_object,
    call_c,
    identity,
    load64,
    offset,
    record,
    release_gil,
    stack_space,
    store64,
    viewer,
)
from .tiles import CALL, MAX_OPERANDS, NO_SLOT, call_at, job_at

ANY_LENGTH = -1
"""As a job's columns: it is for contiguous arrays of any one size."""

FAR_BYTES = 6 * 1024 * 1024
"""From this size an array is better served by another kernel, so the shortcut declines."""

_HOLD_GIL_BELOW = 16 * 1024

GRAIN = 768
"""As the width of such a job's tiles, which a call stretches: a multiple of any kernel's step."""

_MOST_STRETCH, _TILES_PER_THREAD = 32, 3

_HEAD = {"head": (object.__basicsize__ // 8 - 1,), "type": np.int64}
_array_at = viewer(
    record(
        **_HEAD,
        data=np.int64,
        ndim=np.int32,
        shape=np.int64,
        strides=np.int64,
        base=np.int64,
        dtype=np.int64,
        flags=np.int32,
    )
)
_dtype_at = viewer(record(**_HEAD, scalar_type=np.int64, kind=np.uint8, code=np.uint8, byte_order=np.uint8))
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_C_ORDER, _EITHER_ORDER, _WRITEABLE, _KEEP_ORDER = 0x1, 0x3, 0x400, 2
_TUPLE_SIZE, _TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
_NEW_LIKE_ARRAY = 277  # in the table of NumPy's C API

_as_address = types.ExternalFunction("PyLong_AsLongLong", types.int64(types.int64))
_new_tuple = types.ExternalFunction("PyTuple_New", types.int64(types.int64))
_hold, _drop = (types.ExternalFunction(name, types.void(types.int64)) for name in ("Py_IncRef", "Py_DecRef"))
_reserve_call, _reserve_arrays = stack_space(CALL.itemsize), stack_space(8 * MAX_OPERANDS)


@native(no_cpython_wrapper=True)
def _run(job_address: int, numbers: int, buffers: int, ndarray: int, columns: int) -> int:
    """Run a job and return 0, or return a number of threads to start before asking again."""
    call_address, job = _reserve_call(), job_at(job_address)
    call = call_at(call_address)
    call.job, call.numbers, call.columns = job_address, _array_at(numbers).data, columns
    for k in range(job.operands):
        address = 0
        if job.slots[k] != NO_SLOT:
            buffer = load64(buffers + 8 * job.slots[k])
            address = _array_at(buffer).data if _array_at(buffer).type == ndarray else _as_address(buffer)
        call.addresses[k] = address * job.address_scales[k] + job.offsets[k]
    work = columns * job.rows * job.planes * job.weight
    call.stretch, call.tiles = 1, job.lengths[1] * job.planes
    if job.columns == ANY_LENGTH and work < threads.WORTH_SHARING:
        call.stretch = columns  # one tile
    elif columns > job.tile_columns:
        narrowest = (columns + job.tile_columns - 1) // job.tile_columns
        if job.columns == ANY_LENGTH:
            # The widest tiles that still give each thread a few.
            shares = _TILES_PER_THREAD * threads.limit(job.pool)
            call.stretch = min(_MOST_STRETCH, (narrowest + shares - 1) // shares)
        call.tiles *= (narrowest + call.stretch - 1) // call.stretch
    state = release_gil() if work >= _HOLD_GIL_BELOW else 0
    answer = openmp.run(job.openmp, job.pool, call_address, work)
    if state:
        acquire_gil(state)
    return answer


def _by_address() -> Callable[..., int]:
    def enter(job_array: Any, numbers: Any, buffers: Any) -> int:
        owner, items = _array_at(identity(job_array)), identity(buffers) + _TUPLE_ITEMS
        columns = job_at(owner.data).columns
        if columns == ANY_LENGTH:
            columns = _as_address(load64(items + 8 * (load64(identity(buffers) + _TUPLE_SIZE) - 1)))
        return _run(owner.data, identity(numbers), items, owner.type, columns)

    return enter


@functools.cache
def by_address() -> Callable[[np.ndarray, np.ndarray, Any], int]:
    """enter(job, numbers, buffers), for a tuple of checked arrays or addresses. It answers as `_run` does."""
    return compiler.build(_by_address, signature=(types.Object(object),) * 3).call


# The shortcut: a whole call on plain NumPy arrays, from the checks to the new results.

_MOST_JOBS, _MOST_AXES, _ANY_SHAPE = 64, 8, -1
_ENTRY = record(
    scalar_type=np.int64, job=np.int64, inputs=np.int64, outputs=np.int64, ndim=np.int64, shape=(_MOST_AXES,)
)
_TABLE = record(
    new_like=np.int64, none=np.int64, count=np.int64, entries=(_MOST_JOBS * _ENTRY.itemsize // 8,)
)
_ENTRIES, _ENTRY_BYTES = offset(_TABLE, "entries"), _ENTRY.itemsize
_table_at, _entry_at = viewer(_TABLE), viewer(_ENTRY)

_get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
_NUMPY_API = _get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]


class Shortcut:
    """A method's first few jobs that are the whole of a call on arrays that are alike and contiguous."""

    def __init__(self) -> None:
        self.table = np.zeros((), _TABLE)
        self.table["new_like"], self.table["none"] = _NUMPY_API[_NEW_LIKE_ARRAY], id(None)
        self._places = itertools.count()
        self._jobs: dict[Any, np.ndarray] = {}

    def add(self, job: np.ndarray, dtype: np.dtype, shape: Shape | None, inputs: int, outputs: int) -> None:
        """A job whose slots count the inputs and then the results. With a shape, it is for C order."""
        if (
            (dtype, shape) in self._jobs
            or len(shape or ()) > _MOST_AXES
            or (place := next(self._places)) >= _MOST_JOBS
        ):
            return
        lengths = [*(shape or ()), *[0] * _MOST_AXES][:_MOST_AXES]
        job, ndim = self._jobs.setdefault((dtype, shape), job), _ANY_SHAPE if shape is None else len(shape)
        address = job.__array_interface__["data"][0]  # `ctypes` imports a module, which fails at shutdown
        # Entries are never changed, since another thread may be running their jobs.
        np.frombuffer(self.table["entries"], _ENTRY)[place] = (
            id(dtype.type),
            address,
            inputs,
            outputs,
            ndim,
            lengths,
        )
        self.table["count"] = max(int(self.table["count"]), place + 1)


@native(no_cpython_wrapper=True)
def _find(table: int, first: int) -> int:
    """The entry for arrays like this one, or 0."""
    array = _array_at(first)
    for k in range(_table_at(table).count):
        entry = _entry_at(table + _ENTRIES + k * _ENTRY_BYTES)
        fits = entry.scalar_type == _dtype_at(array.dtype).scalar_type
        if fits and entry.ndim != _ANY_SHAPE:
            fits = entry.ndim == array.ndim
            for axis in range(array.ndim if fits else 0):
                fits &= entry.shape[axis] == load64(array.shape + 8 * axis)
        if fits:
            return table + _ENTRIES + k * _ENTRY_BYTES
    return 0


@native(no_cpython_wrapper=True)
def _plain_size(arrays: int, inputs: int, count: int, itemsize: int, order: int, ndarray: int) -> int:
    """The size of arrays that are alike, contiguous and safe to write; otherwise 0."""
    first, size = _array_at(load64(arrays)), 1
    for axis in range(first.ndim):
        size *= load64(first.shape + 8 * axis)
    for k in range(count):
        array = _array_at(load64(arrays + 8 * k))
        if array.type != ndarray or array.ndim != first.ndim:
            return 0
        dtype = _dtype_at(array.dtype)
        if dtype.scalar_type != _dtype_at(first.dtype).scalar_type or dtype.byte_order == _SWAPPED:
            return 0
        order &= array.flags
        for axis in range(first.ndim):
            if load64(array.shape + 8 * axis) != load64(first.shape + 8 * axis):
                return 0
        for earlier in range(k if k >= inputs else 0):
            distance = abs(array.data - _array_at(load64(arrays + 8 * earlier)).data)
            if 0 < distance < size * itemsize or not array.flags & _WRITEABLE:
                return 0
    return size if order and size * itemsize < FAR_BYTES else 0


@native(no_cpython_wrapper=True)
def _attempt(table_array: int, numbers: int, inputs: int, out: int) -> int:
    """The results; None if the arrays are not plain; or 0, with an exception set."""
    table, ndarray = _table_at(_array_at(table_array).data), _array_at(table_array).type
    count, arrays, first = load64(inputs + _TUPLE_SIZE), _reserve_arrays(), load64(inputs + _TUPLE_ITEMS)
    found = _find(_array_at(table_array).data, first)
    if not found or count != _entry_at(found).inputs:
        return table.none
    for k in range(count):
        store64(arrays + 8 * k, load64(inputs + _TUPLE_ITEMS + 8 * k))
    store64(arrays + 8 * count, out)
    entry, is_given = _entry_at(found), out != table.none
    job, outputs = job_at(entry.job), entry.outputs
    order = _EITHER_ORDER if entry.ndim == _ANY_SHAPE else _C_ORDER
    size = _plain_size(arrays, count, count + is_given, job.itemsize, order, ndarray)
    if not size or (is_given and outputs > 1):
        return table.none
    if is_given:
        _hold(answer := out)
    else:
        answer = _new_tuple(outputs) if outputs > 1 else 0
        for k in range(outputs):
            result = call_c(table.new_like, first, _KEEP_ORDER, 0, 0) if answer or outputs == 1 else 0
            if not result:
                _drop(answer)
                return 0
            store64(arrays + 8 * (count + k), result)
            if outputs > 1:
                store64(answer + _TUPLE_ITEMS + 8 * k, result)
            else:
                answer = result
    if _run(entry.job, numbers, arrays, ndarray, size if job.columns == ANY_LENGTH else job.columns):
        _drop(answer)
        return table.none
    return answer


def _shortcut() -> Callable[..., Any]:
    def enter(table: Any, numbers: Any, inputs: Any, out: Any) -> Any:
        answer = _attempt(identity(table), identity(numbers), identity(inputs), identity(out))
        if answer == _table_at(_array_at(identity(table)).data).none:
            _hold(answer)
        return as_object(answer)

    return enter


@functools.cache
def shortcut() -> Callable[[np.ndarray, np.ndarray, tuple[Any, ...], Any], Any]:
    """enter(table, numbers, inputs, out), where the first input is an ndarray: the results, or None."""
    return compiler.build(_shortcut, signature=(types.Object(object),) * 4).call
