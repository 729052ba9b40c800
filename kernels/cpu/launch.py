"""Cuts a planned loop into tiles and runs them on the CPU."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..plan import Launch, Loop
from ..spec import BIT, Operand, Recipe, Spec
from . import copy as cpu_copy
from . import kernels as cpu_kernels
from . import threads as cpu_threads
from .entry import ANY_LENGTH, entry
from .memory import FLUSHING_MODE, IEEE_MODE
from .sweep import Reach, lanes
from .tiles import BUFFER_BYTES, JOB

_TILE_BYTES = 32 * 1024

_FOLD = 32
"""Terms that one pass of a reduction adds in a chain."""


class CpuLauncher(NamedTuple):
    reach: Reach
    shortest_row: int = 8

    def groups(self, loop: Loop) -> int:
        assert loop.fold is not None
        return -(-loop.shape[loop.fold] // _tile(loop)[loop.fold])

    def holds_row(self, loop: Loop) -> bool:
        columns, *rows = loop.shape
        # Many tiny rows go faster side by side, in several passes, than one at a time.
        is_swarm = columns <= 16 and math.prod(rows) >= 512
        return not is_swarm and columns <= cpu_kernels.CHAIN**2 * lanes(loop.spec)

    def prepare(self, loop: Loop) -> Launch:
        enter, job = entry(), _job(loop, self.reach)

        def launch(numbers: np.ndarray, arrays: tuple[Any, ...]) -> None:
            while team := enter(job, numbers, arrays):
                cpu_threads.start(team)

        return launch


@functools.lru_cache(maxsize=512)
def plain_job(recipe: Recipe, dtype: np.dtype, inputs: int) -> np.ndarray:
    """A job for `entry` that takes contiguous arrays of any shape, and declines all others."""
    spec = Spec(recipe, (Operand(dtype),) * inputs, (Operand(dtype),))
    job = _job(Loop(spec, (2**40, 1), ((dtype.itemsize, 0),) * (inputs + 1)), Reach.NEAR)
    job["columns"] = ANY_LENGTH
    return job


def _buffered(loop: Loop) -> list[int]:
    """The operands whose rows the kernel cannot use where they lie."""
    return [
        k
        for k, (operand, (along, *across)) in loop.elementwise.items()
        if along != operand.pitch or any(stride % operand.address_scale for stride in across)
    ]


def _tile(loop: Loop) -> tuple[int, int]:
    """A tile's columns and rows."""
    (columns, rows, *_), spec, buffered = loop.shape, loop.spec, _buffered(loop)
    size = _TILE_BYTES // spec.compute.itemsize
    if buffered:
        size = BUFFER_BYTES // sum(_buffer_width(spec.operands[k]) for k in buffered)
    if spec.recipe.stages:
        return columns, max(1, size // columns)
    if loop.fold == 1:
        return _even_share(columns, size // _FOLD if buffered else size // 2), _FOLD
    # Where neighbouring rows share cache lines, a tile takes several.
    is_transposed = any(0 < abs(loop.strides[k][1]) < abs(loop.strides[k][0]) for k in buffered)
    widest = size // min(rows, 16) if is_transposed else size
    width = _even_share(columns, widest if loop.fold is None else min(widest, _FOLD * lanes(spec)))
    return width, size // width


def _even_share(columns: int, widest: int) -> int:
    """Split a row into near-equal shares that start on whole registers."""
    if columns <= widest:
        return columns
    grain = 64 if widest >= 256 else 8
    grains = -(-columns // grain)
    return -(-grains // -(-grains // (widest // grain))) * grain


def _buffer_width(operand: Operand) -> int:
    """Bytes for each element. A mask's rows start on whole words, however short they are."""
    return 4 if operand.dtype == BIT else operand.pitch


def _job(loop: Loop, reach: Reach) -> np.ndarray:
    spec, (columns, rows, *planes), tile = loop.spec, loop.shape, _tile(loop)
    buffered, count = _buffered(loop), len(spec.operands)
    job = np.zeros((), JOB)
    job["kernel"] = cpu_kernels.address(spec, columns, Reach.NEAR if buffered else reach)
    job["pool"], job["inputs"], job["operands"] = cpu_threads.POOL, len(spec.inputs), count
    job["columns"], job["rows"], job["planes"] = columns, rows, math.prod(planes)
    job["axes"] = len(loop.shape)
    job["float_mode"] = FLUSHING_MODE if spec.recipe.may_flush else IEEE_MODE
    job["tile_columns"], job["tile_rows"] = tile
    job["itemsize"], job["weight"] = spec.storage.itemsize, spec.compute.itemsize
    job["address_scales"][:count] = [operand.address_scale for operand in spec.operands]
    job["kernel_strides"][:count] = loop.along(1, totals=0)
    job["lengths"][1 : len(loop.shape)] = -(-rows // tile[1]), *planes
    for axis in range(len(loop.shape)):
        job["tile_strides"][axis, :count] = loop.along(axis, tile[axis] if axis < 2 else 1)
    used = 0
    for k in buffered:
        operand = spec.operands[k]
        row_bytes = tile[0] * _buffer_width(operand)
        job["copiers"][k], job["buffer_offsets"][k] = cpu_copy.address(operand.dtype), used
        job["kernel_strides"][k] = row_bytes * operand.address_scale
        outside, inside = loop.strides[k][:2], (operand.pitch, job["kernel_strides"][k])
        job["copy_strides"][k] = outside + inside if k < len(spec.inputs) else inside + outside
        used += row_bytes * tile[1]
    assert used <= BUFFER_BYTES
    return job
