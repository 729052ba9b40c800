"""Picks a kernel and a grid for a planned loop, and launches it through CuPy on the current stream.

Numba's own launcher takes ten times as long, and uses a stream that CuPy does not wait for.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..plan import Launch, Loop, Shape
from . import compiler as cuda_compiler
from .intrinsics import Variant, divisor
from .target import WIDEST_ACCESS

_LARGEST_TEAM = 512  # so that a second block can load while the first one computes
_PACKS_PER_ROW_THREAD = 8
_MAX_DYNAMIC_SHARED_SIZE = 8  # a CUfunction_attribute
_STATIC_SHARED_BYTES = 2048  # room for the totals of the warps, and for the driver's own use

_tuning = {"threads": 256, "vectors": 2}


def tune(*, threads: int, vectors: int) -> None:
    """Set the block size, and the 16-byte accesses per thread on contiguous arrays. For benchmarks."""
    _tuning.update(threads=threads, vectors=vectors)
    launcher.cache_clear()


@functools.cache
def launcher(device: int, alignment: int) -> CudaLauncher:
    return CudaLauncher(device, alignment, **_tuning)


class _Grid(NamedTuple):
    """A kernel's name and options, its launch shape, and its arguments after addresses and numbers."""

    kernel: str
    options: tuple[int, ...]
    blocks: int
    threads: int
    arguments: tuple[Any, ...]
    shared_bytes: int = 0


class CudaLauncher(NamedTuple):
    device: int
    alignment: int
    """16 if every array starts on such a boundary, else 8 if its elements are aligned, else 1."""

    threads: int
    vectors: int
    shortest_row: int = 0

    def groups(self, loop: Loop) -> int:
        assert loop.fold is not None
        lanes = self._variant(loop).lanes
        # Long hops leave fewer partial totals, but only a large array still fills the chip with them.
        hops = 32 if math.prod(loop.shape) // lanes >= 2**22 else 16
        return -(-_in_packs(loop, lanes)[loop.fold] // hops)

    def holds_row(self, loop: Loop) -> bool:
        return _row_bytes(loop) <= _shared_limit(self.device)

    def prepare(self, loop: Loop) -> Launch:
        variant, spec = self._variant(loop), loop.spec
        if spec.recipe.stages:
            grid = _rowwise(loop, variant.lanes)
        elif loop.fold is not None:
            grid = _folding(loop, variant.lanes, self.threads, loop.fold, self.groups(loop))
        elif _is_one_run(loop):
            grid = _contiguous(loop, variant.lanes, self.threads, self.vectors)
        else:
            grid = _strided(loop, variant.lanes, self.threads, _in_packs(loop, variant.lanes))
        compute, scales = spec.compute, [operand.address_scale for operand in spec.operands]
        example = (0,) * len(scales), (compute.type(0),) * len(spec.recipe.numbers), *grid.arguments
        most_threads = _LARGEST_TEAM if spec.recipe.stages else grid.threads
        function = _load(self.device, grid.kernel, variant, grid.options, _zeroed(example), most_threads)
        blocks, threads, rest = (grid.blocks,), (grid.threads,), tuple(_flattened(grid.arguments))

        def launch(numbers: np.ndarray, arrays: tuple[Any, ...]) -> None:
            addresses = [array.data.ptr * scale for array, scale in zip(arrays, scales, strict=True)]
            rounded = _rounded(numbers.tobytes(), compute) if spec.recipe.numbers else ()
            function(blocks, threads, (*addresses, *rounded, *rest), shared_mem=grid.shared_bytes)

        return launch

    def _variant(self, loop: Loop) -> Variant:
        spec, capability = loop.spec, capability_of(self.device)
        lanes = 8 if spec.has_mask else WIDEST_ACCESS // spec.storage.itemsize
        if self.alignment == WIDEST_ACCESS and _splits_into_packs(loop, lanes):
            return Variant(spec, capability, lanes, WIDEST_ACCESS)
        steps = loop.elementwise.values()
        is_skewed = any(stride % operand.dtype.itemsize for operand, strides in steps for stride in strides)
        return Variant(spec, capability, 1, 1 if is_skewed else min(self.alignment, 8))


def _is_one_run(loop: Loop) -> bool:
    pitches = tuple(operand.pitch for operand in loop.spec.operands)
    is_map = loop.fold is None and not loop.spec.recipe.stages
    return is_map and math.prod(loop.shape[1:]) == 1 and loop.along(0) == pitches


def _splits_into_packs(loop: Loop, lanes: int) -> bool:
    for operand, (along, *across) in loop.elementwise.values():
        grain = min(WIDEST_ACCESS, lanes * operand.pitch) or operand.dtype.itemsize
        if (operand.pitch and along != operand.pitch) or any(stride % grain for stride in across):
            return False
    return loop.shape[0] % lanes == 0 or _is_one_run(loop)


def _in_packs(loop: Loop, lanes: int) -> Shape:
    return loop.shape[0] // lanes, *loop.shape[1:]


def _contiguous(loop: Loop, lanes: int, threads: int, vectors: int) -> _Grid:
    size = loop.shape[0]
    if lanes == 1:
        vectors *= 4  # narrow accesses need more of them in flight
    tiles, left = divmod(size, threads * vectors * lanes)
    return _Grid("contiguous", (threads, vectors), tiles - (-left // threads), threads, (tiles, size))


def _strided(loop: Loop, lanes: int, threads: int, shape: Shape) -> _Grid:
    """A thread for each item of `shape`, whose first axis counts packs."""
    strides = tuple(loop.along(axis, 1 if axis else lanes) for axis in range(len(shape)))
    size = math.prod(shape)
    return _Grid("strided", (), -(-size // threads), threads, (size, tuple(map(divisor, shape)), strides))


def _folding(loop: Loop, lanes: int, threads: int, axis: int, groups: int) -> _Grid:
    shape = _in_packs(loop, lanes)
    grid = _strided(loop, lanes, threads, (*shape[:axis], groups, *shape[axis + 1 :]))
    hop = loop.along(axis, groups * (1 if axis else lanes), totals=0)
    return grid._replace(kernel="folding", options=(axis,), arguments=(*grid.arguments, hop, shape[axis]))


def _rowwise(loop: Loop, lanes: int) -> _Grid:
    columns, *shape = loop.shape
    team = min(_LARGEST_TEAM, 1 << ((columns - 1) // (lanes * _PACKS_PER_ROW_THREAD)).bit_length())
    threads, rows = team if team > 32 else 128, math.prod(shape)
    strides = tuple(loop.along(axis) for axis in range(1, len(loop.shape)))
    arguments = rows, tuple(map(divisor, shape)), strides, columns, team.bit_length() - 1
    return _Grid(
        "rowwise", (), -(-rows * team // threads), threads, arguments, threads // team * _row_bytes(loop)
    )


def _row_bytes(loop: Loop) -> int:
    return loop.shape[0] * loop.spec.storage.itemsize * len(loop.spec.inputs)


@functools.lru_cache(maxsize=512)
def _rounded(numbers: bytes, compute: np.dtype) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):
        return tuple(np.frombuffer(numbers).astype(compute))


def _flattened(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _flattened(argument) if isinstance(argument, tuple) else (argument,)


def _zeroed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same types, so that one kernel serves every size."""
    return tuple(_zeroed(item) if isinstance(item, tuple) else type(item)(0) for item in arguments)


@functools.cache
def capability_of(device: int) -> tuple[int, int]:
    return divmod(int(cupy.cuda.Device(device).compute_capability), 10)


@functools.cache
def _shared_limit(device: int) -> int:
    return cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"] - _STATIC_SHARED_BYTES


@functools.cache
def _load(
    device: int,
    kernel: str,
    variant: Variant,
    options: tuple[int, ...],
    example: tuple[Any, ...],
    threads: int,
) -> Any:
    """The kernel as a CuPy function on the current device, which is `device`."""
    ptx = cuda_compiler.ptx(kernel, variant, options, example, threads)
    name, parameters = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)[0]
    # CuPy packs arguments by their Python types, and checks nothing.
    widths = [int(width) // 8 for width in re.findall(r"\.param\s+\.[a-z](\d+)", parameters)]
    assert widths == [np.asarray(argument).itemsize for argument in _flattened(example)]
    module = cupy.cuda.Module()
    module.load(cuda_compiler.link(ptx, variant.capability))
    function = module.get_function(name)
    if variant.spec.recipe.stages:
        cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE, _shared_limit(device))
    return function
