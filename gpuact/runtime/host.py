"""The backend for NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gpuact.kernels.cpu.launch import LARGE_BYTES
from gpuact.kernels.cpu.planner import CpuPlanner
from gpuact.kernels.plan import Allocate, Launch, Planner
from gpuact.kernels.specs import compute_type
from gpuact.kernels.views import Shape
from gpuact.runtime import recycling
from gpuact.runtime.backend import BACKENDS, Array, Backend

_word_at = ctypes.c_size_t.from_address


class Host(Backend):
    library, is_host = np, True

    def __str__(self) -> str:
        return "in host memory"

    def key(self, arrays: Sequence[Array]) -> tuple[Any, ...] | None:
        key: tuple[Any, ...] = ()
        for x in arrays:
            if type(x) is ndarray:
                key += x.dtype, x.shape, x.strides
            elif x is None:
                key += (None,)
            else:
                return None
        return key

    def address(self, array: Array) -> int:
        return _word_at(id(array) + object.__basicsize__).value  # a tenth of the time of `array.ctypes`

    buffers = staticmethod(tuple)  # type: ignore[assignment]

    def planner(self, allocate: Allocate, launch: Callable[[Launch], None], misalignments: Shape) -> Planner:
        return CpuPlanner(allocate, launch)

    def matmul_type(self, dtype: np.dtype) -> np.dtype:
        return compute_type(dtype)

    def is_read_only(self, array: Array) -> bool:
        return not array.flags.writeable

    def _empty_for(self, dtype: np.dtype, shape: Shape) -> Callable[[Shape, np.dtype], Array]:
        return recycling.empty if math.prod(shape) * dtype.itemsize >= LARGE_BYTES else np.empty


HOST = Host()

BACKENDS[ndarray] = lambda array: HOST
