"""The backend for tensors: kernels get addresses and strides, and results come from torch's allocator."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuact.interop.torch import layouts
from gpuact.kernels.cpu import launch as cpu_launch
from gpuact.kernels.cpu import openmp
from gpuact.kernels.plan import Allocate, Launch, Planner
from gpuact.kernels.specs import Recipe
from gpuact.kernels.views import Shape, View, dense_strides, memory_order
from gpuact.runtime.backend import Backend
from gpuact.runtime.host import HOST

HUGE_BYTES = 4 * 1024 * 1024
"""From this size a result on the CPU asks for huge pages."""

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_openmp = functools.cache(lambda: openmp.runtime_of(torch._C.__file__))


class Tensors(Backend):
    """On the CPU. It must be given only tensors that have memory of their own, to be read as it is."""

    library, is_host, strides_count_bytes = torch, True, False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __str__(self) -> str:
        return f"on {self.device}"

    def key(self, arrays: Sequence[Tensor | None]) -> tuple[Any, ...]:
        key: tuple[Any, ...] = (self,)
        for x in arrays:
            key += (None,) if x is None else (x.dtype, x.shape, x.stride())
        return key

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def buffers(self, arrays: Sequence[Tensor | None]) -> tuple[int, ...]:
        addresses: tuple[int, ...] = ()
        for x in arrays:  # a comprehension would be one more call
            addresses += (0 if x is None else x.data_ptr(),)
        return addresses

    def planner(self, allocate: Allocate, launch: Callable[[Launch], None], misalignments: Shape) -> Planner:
        def on_openmp(step: Any) -> None:
            launch(step.on(_openmp()))

        return HOST.planner(allocate, on_openmp, misalignments)

    def flat(self, recipe: Recipe, dtype: np.dtype, inputs: int) -> Launch:
        return cpu_launch.flat(recipe, dtype, inputs, _openmp())

    def matmul_type(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def view(self, array: Tensor, slot: int) -> View:
        return layouts.view_of(array, slot)

    def upload(self, array: np.ndarray) -> Tensor:
        if not array.ndim:  # a copy to a GPU would wait for it
            return torch.full((), array.item(), dtype=layouts.torch_dtype(array.dtype), device=self.device)
        copy = np.array(array, array.dtype.newbyteorder("="))
        if copy.dtype.kind != "V":
            return torch.tensor(copy, device=self.device)
        return torch.tensor(copy.view(f"i{copy.itemsize}"), device=self.device).view(
            layouts.torch_dtype(copy.dtype)
        )

    def allocator(self, dtype: np.dtype, shape: Shape, order: Sequence[int]) -> Callable[[], Tensor]:
        like = torch.empty(0, dtype=layouts.torch_dtype(dtype), device=self.device)
        allocate = functools.partial(like.new_empty_strided, shape, dense_strides(shape, order, 1))
        is_large = self.is_host and math.prod(shape) * dtype.itemsize >= HUGE_BYTES
        return (lambda: _on_huge_pages(allocate())) if is_large else allocate

    def flat_size(self, arrays: Sequence[Any]) -> int:
        first = arrays[0]
        if first is None or not (first.is_contiguous() or _is_packed(first.shape, first.stride())):
            return 0
        for x in arrays:
            if x is not first and (x is None or _form(x) != _form(first)):
                return 0
        return first.numel()

    def empty_like(self, array: Tensor) -> Tensor:
        result = torch.empty_like(array)
        return _on_huge_pages(result) if array.nbytes >= HUGE_BYTES else result


def _form(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride()


@functools.lru_cache(maxsize=512)
def _is_packed(shape: Shape, strides: Shape) -> bool:
    """Whether it has no gaps or repeats, with its axes in any order."""
    packed = dense_strides(shape, memory_order(shape, strides), 1)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, packed, strict=True))


def _on_huge_pages(x: Tensor) -> Tensor:
    """Ask for them, as NumPy does. Faulting in small pages takes several times as long as any activation."""
    if sys.platform == "linux":
        start = x.data_ptr() + -x.data_ptr() % mmap.PAGESIZE
        _madvise(start, x.data_ptr() + x.nbytes - start, mmap.MADV_HUGEPAGE)
    return x
