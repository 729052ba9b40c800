"""Loads and launches kernels through the CUDA driver, on any library's stream.

Numba's launcher takes ten times as long, and CuPy's needs a stream of its own kind.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as api

_MOST_PARAMETERS = 4096
_RESERVED_SHARED_BYTES = 1024

_DEVICE, _FUNCTION = api.CUdevice_attribute, api.CUfunction_attribute


Start = Callable[..., None]
"""Takes a stream, a grid and a kernel's parameters. Stream 0 is the legacy default stream."""


def _failure(function: str, status: Any) -> RuntimeError:
    return RuntimeError(f"the CUDA driver's {function} failed with {status.name}")


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise _failure(function.__name__, status)
    return results[0] if results else None


class _Parameters(threading.local):
    """Eight bytes for each parameter of a kernel, and the table of their addresses that the driver wants."""

    def __init__(self) -> None:
        cells = (ctypes.c_uint64 * _MOST_PARAMETERS)()
        first = ctypes.addressof(cells)
        self._table = (ctypes.c_void_p * _MOST_PARAMETERS)(*range(first, first + ctypes.sizeof(cells), 8))
        self.cells_and_table = memoryview(cells).cast("B"), ctypes.addressof(self._table)


_parameters = _Parameters()


class Device:
    """A GPU, in the context that CuPy and PyTorch use too. It need not be the current one."""

    def __init__(self, index: int) -> None:
        _call(api.cuInit, 0)
        handle = _call(api.cuDeviceGet, index)
        major, minor, self.multiprocessors, shared_bytes = (
            _call(api.cuDeviceGetAttribute, attribute, handle)
            for attribute in (
                _DEVICE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _DEVICE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                _DEVICE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                _DEVICE.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.capability, self.shared_bytes = (major, minor), shared_bytes - _RESERVED_SHARED_BYTES
        self._context = _call(api.cuDevicePrimaryCtxRetain, handle)

    def load(self, cubin: bytes, name: str, parameters: struct.Struct) -> Start:
        """Each of the kernel's parameters starts on a multiple of eight bytes."""
        with self._as_current():
            kernel = _call(api.cuModuleGetFunction, _call(api.cuModuleLoadData, cubin), name.encode())
            attribute = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(api.cuFuncSetAttribute, kernel, attribute, self.shared_bytes)
        pack, context = parameters.pack_into, int(self._context)

        def start(stream: int, blocks: int, threads: int, shared_bytes: int, *values: Any) -> None:
            if int(api.cuCtxGetCurrent()[1]) != context:
                with self._as_current():
                    return start(stream, blocks, threads, shared_bytes, *values)
            cells, table = _parameters.cells_and_table
            pack(cells, 0, *values)
            (status,) = api.cuLaunchKernel(
                kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, table, 0
            )
            if status:
                raise _failure("cuLaunchKernel", status)

        return start

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        _call(api.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            api.cuCtxPopCurrent()


device = functools.cache(Device)
