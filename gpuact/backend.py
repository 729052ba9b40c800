"""What the engine needs from a place where arrays live, and that place for NumPy arrays."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpuact.kernels.cpu.entry import FAR_BYTES
from gpuact.kernels.cpu.launch import CpuLauncher
from gpuact.kernels.cpu.sweep import Reach
from gpuact.kernels.plan import Launcher, Shape, memory_order
from gpuact.kernels.spec import compute_type
from gpuact.runtime import recycling

Array: TypeAlias = Any
"""A NumPy or CuPy array; at the public surface, anything that converts to one."""

_LARGE_BYTES = 16 * 1024 * 1024
"""From this size a host result is streamed past the cache, into recycled memory."""


class Backend(abc.ABC):
    library: Any
    """NumPy or CuPy."""

    most_rows: int
    """For one run of a softmax that takes several passes."""

    @abc.abstractmethod
    def __str__(self) -> str:
        """Completes "x is ..."."""

    @abc.abstractmethod
    def as_current(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` so that what it allocates and launches lands here."""

    @abc.abstractmethod
    def launcher(self, arrays: Sequence[Array]) -> Launcher: ...

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def matmul_type(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which the library multiplies matrices of `dtype`."""

    def allocator(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Callable[[], Array]:
        """Makes packed arrays whose axes lie in the same order as those of `strides`, or else in C order."""
        return _allocator(self, shape, dtype, strides)

    def _in_c_order(self, shape: Shape, dtype: np.dtype) -> Callable[[], Array]:
        return functools.partial(self.library.empty, shape, dtype)


@functools.lru_cache(maxsize=512)
def _allocator(backend: Backend, shape: Shape, dtype: np.dtype, strides: Shape | None) -> Callable[[], Array]:
    order = tuple(range(len(shape))) if strides is None else memory_order(shape, strides)[::-1]
    allocate = backend._in_c_order(tuple(shape[axis] for axis in order), dtype)
    back = np.argsort(order).tolist()
    return allocate if back == sorted(back) else lambda: allocate().transpose(*back)


class Host(Backend):
    library, most_rows = np, 2**15

    def __str__(self) -> str:
        return "in host memory"

    def as_current(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def launcher(self, arrays: Sequence[Array]) -> Launcher:
        size = arrays[0].nbytes
        return _NEAR if size < FAR_BYTES else _FAR if size < _LARGE_BYTES else _MEMORY

    def _in_c_order(self, shape: Shape, dtype: np.dtype) -> Callable[[], Array]:
        is_large = math.prod(shape) * dtype.itemsize >= _LARGE_BYTES
        return functools.partial(recycling.empty if is_large else np.empty, shape, dtype)

    def address(self, array: Array) -> int:
        return array.__array_interface__["data"][0]  # `ctypes` fails at shutdown

    def matmul_type(self, dtype: np.dtype) -> np.dtype:
        return compute_type(dtype)


_NEAR, _FAR, _MEMORY = map(CpuLauncher, Reach)

HOST = Host()
