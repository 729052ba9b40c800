"""Cuts a planned loop into tiles and runs them on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..plan import Axis, Launch, Loop, LoopPlanner
from ..specs import BIT, Operand, Recipe, Spec
from ..views import View
from . import copy, entry, kernels, threads
from .memory import FLUSHING_MODE, IEEE_MODE, offset
from .sweep import CHAIN, Reach, lanes
from .target import processor
from .tiles import BUFFER_BYTES, JOB, MAX_OPERANDS, NO_SLOT, job_bytes

LARGE_BYTES = 16 * 1024 * 1024
"""From this size a result is streamed past the cache."""

_TILE_BYTES = 32 * 1024
_MANY_TILES = 64
"""From this many, larger tiles still share out evenly."""

_ROW_TILE_BYTES = 16 * 1024
"""A row program's tile is read several times, beside its memo and its result."""

_LONGEST_ROW = 2**18
"""That is held, in the second-level cache."""

_TINY_ROW = 16
"""Up to this length, rows go faster side by side even if that means transposing them."""

_SIDE_BY_SIDE = 32
"""The fewest rows for that."""

_FEW_ROWS = 4
_WORTH_SHARING = 2**16
"""Fewer rows than that, each longer than this, are cut into parts for the threads."""


class CpuPlanner(LoopPlanner):
    shortest_row = 8

    def prepare(self, loop: Loop) -> Launch:
        return CpuLaunch(_job(loop, _reach(math.prod(loop.shape) * loop.spec.storage.itemsize), _tile(loop)))

    def groups(self, loop: Loop, axis: int) -> int:
        return -(-loop.shape[axis] // _tile(loop)[axis])

    def runs_across(self, row: Axis, beside: Axis, views: Sequence[View]) -> bool:
        if beside.length < _SIDE_BY_SIDE:
            return False
        pairs = zip(views, row.strides, beside.strides, strict=True)
        along, across = next(((a, b) for v, a, b in pairs if a and b and v.slot is not None), (0, 0))
        return row.length <= (_TINY_ROW if processor().masks(views[0].dtype.itemsize) else 4) or abs(
            across
        ) < abs(along)


def _reach(nbytes: int) -> Reach:
    return Reach.NEAR if nbytes < entry.FAR_BYTES else Reach.FAR if nbytes < LARGE_BYTES else Reach.MEMORY


class CpuLaunch:
    __slots__ = ("_enter", "job")

    def __init__(self, job: np.ndarray) -> None:
        # Most of a job is room for axes that it does not have.
        self.job = np.ndarray(job_bytes(int(job["axes"])), np.uint8, job).copy()
        self._enter = entry.by_address()

    def __call__(self, numbers: np.ndarray, buffers: Sequence[Any]) -> None:
        while team := self._enter(self.job, numbers, buffers):
            threads.start(team)

    def job_for(self, slots: Sequence[int]) -> np.ndarray:
        """The job, for a call that has only the buffers of these slots."""
        job = self.job.copy()
        used = job[offset(JOB, "slots") :].view(np.int64)[:MAX_OPERANDS]
        used[:] = [slots.index(slot) if slot in slots else NO_SLOT for slot in used]
        return job


@functools.lru_cache(maxsize=512)
def flat_job(recipe: Recipe, dtype: np.dtype, inputs: int, reach: Reach = Reach.NEAR) -> np.ndarray:
    """A job for contiguous arrays of one dtype and any one size: the inputs, then an array for each result."""
    outputs, endless = len(recipe.map.results), (2**40, 1)
    spec = Spec(recipe, (Operand(dtype),) * inputs, (Operand(dtype),) * outputs)
    views = tuple(View(dtype, endless, (dtype.itemsize, 0), slot) for slot in range(inputs + outputs))
    job = _job(Loop(spec, endless, views), reach, (entry.GRAIN, 1))
    job["columns"] = entry.ANY_LENGTH
    return job


def flat(recipe: Recipe, dtype: np.dtype, inputs: int) -> Launch:
    """Runs such a job. The buffers are followed by their size."""
    launcher = functools.cache(lambda reach: CpuLaunch(flat_job(recipe, dtype, inputs, reach)))
    return lambda numbers, buffers: launcher(_reach(buffers[-1] * dtype.itemsize))(numbers, buffers)


def _buffered(loop: Loop) -> list[int]:
    """The operands whose rows the kernel cannot use where they lie. The planner keeps a map's totals packed."""

    def is_buffered(operand: Operand, view: View) -> bool:
        if not operand.pitch or (operand.fold is not None and not loop.spec.recipe.rows):
            return False
        is_strided = loop.shape[0] > 1 and view.strides[0] != operand.pitch
        return is_strided or any(stride % operand.address_scale for stride in view.strides[1:])

    return [k for k, buffered in enumerate(map(is_buffered, loop.spec.operands, loop.views)) if buffered]


def _tile(loop: Loop) -> tuple[int, int]:
    """A tile's columns and rows."""
    (columns, rows, *_), spec, buffered = loop.shape, loop.spec, _buffered(loop)
    room = BUFFER_BYTES // sum(_buffer_width(spec.operands[k]) for k in buffered) if buffered else 2**62
    if spec.recipe.rows:
        return _row_tile(loop, room)
    size, folds = min(room, _TILE_BYTES // spec.compute.itemsize), {output.fold for output in spec.outputs}
    if not buffered and math.prod(loop.shape) > _MANY_TILES * size:
        size *= 3
    longest = CHAIN * lanes(spec) if 0 in folds else size
    if 1 in folds:
        height = min(rows, CHAIN, room // 8)
        # Narrower tiles give the threads enough to share.
        widest = max(256, min(size // 2, columns * -(-rows // height) * math.prod(loop.shape[2:]) // 8))
        return _even_share(columns, min(widest, longest, room // height)), height
    width = _even_share(columns, min(longest, max(8, size // _rows_together(loop))))
    return width, size // width


def _rows_together(loop: Loop) -> int:
    """Where neighbouring rows share cache lines, a tile takes several."""
    strides = (loop.views[k].strides for k in _buffered(loop))
    return min(loop.shape[1], 16) if any(0 < abs(across) < abs(along) for along, across, *_ in strides) else 1


def _row_tile(loop: Loop, room: int) -> tuple[int, int]:
    (columns, rows, *_), itemsize = loop.shape, loop.spec.compute.itemsize
    most = kernels.PER_ROW_BYTES // itemsize
    if loop.spec.axis:
        height = min(rows, CHAIN, room // 8)
        # A width that is no power of two keeps the buffer's rows from crowding into a few sets of the cache.
        return _even_share(columns, min(most * 3 // 4, room // height)), height
    is_shared = columns > _WORTH_SHARING and math.prod(loop.shape[1:]) < _FEW_ROWS
    if is_shared or columns > min(room, _LONGEST_ROW):
        widest = min(room, _TILE_BYTES // itemsize)
        columns = _even_share(columns, max(8, widest // _rows_together(loop)))
        return columns, max(1, min(most, widest // columns))
    return columns, max(1, min(most, room // columns, _ROW_TILE_BYTES // _padded(columns * itemsize)))


def _padded(row_bytes: int) -> int:
    return -(-row_bytes // 64) * 64


def _even_share(columns: int, widest: int) -> int:
    """Split a row into near-equal shares that start on whole registers."""
    if columns <= widest:
        return columns
    grain = 64 if widest >= 256 else 8
    grains = -(-columns // grain)
    return -(-grains // -(-grains // (widest // grain))) * grain


def _buffer_width(operand: Operand) -> int:
    """Bytes for each element. A mask's rows start on whole words, however short they are."""
    return 4 if operand.dtype is BIT else operand.pitch


def _kernel(loop: Loop, tile: tuple[int, int], reach: Reach) -> int:
    spec = loop.spec
    if not spec.recipe.rows:
        return kernels.address(spec, reach)
    is_short = spec.axis == 0 and tile[0] <= processor().width(spec.storage)
    has_memo = _padded(tile[0] * spec.compute.itemsize) * tile[1] <= kernels.MEMO_BYTES
    is_streamed = reach is Reach.MEMORY and not (is_short or spec.axis) and bool(spec.recipe.map.results)
    return kernels.address(spec, Reach.MEMORY if is_streamed else Reach.NEAR, is_short, has_memo)


def _job(loop: Loop, reach: Reach, tile: tuple[int, int]) -> np.ndarray:
    spec, (columns, rows, *planes) = loop.spec, loop.shape
    buffered, count = _buffered(loop), len(spec.operands)
    job = np.zeros((), JOB)
    job["kernel"] = _kernel(loop, tile, Reach.NEAR if buffered else reach)
    job["pool"], job["inputs"], job["operands"] = threads.POOL, len(spec.inputs), count
    job["columns"], job["rows"], job["planes"] = columns, rows, math.prod(planes)
    job["axes"] = len(loop.shape)
    job["float_mode"] = FLUSHING_MODE if spec.recipe.may_flush else IEEE_MODE
    job["tile_columns"], job["tile_rows"] = tile
    job["itemsize"], job["weight"] = spec.storage.itemsize, spec.compute.itemsize
    job["slots"][:count] = [NO_SLOT if view.slot is None else view.slot for view in loop.views]
    job["offsets"][:count] = [view.offset for view in loop.views]
    job["address_scales"][:count] = [operand.address_scale for operand in spec.operands]
    job["kernel_strides"][:count] = loop.along(1, totals=0)
    job["lengths"][1 : len(loop.shape)] = -(-rows // tile[1]), *planes
    for axis in range(len(loop.shape)):
        job["tile_strides"][axis, :count] = loop.along(axis, tile[axis] if axis < 2 else 1)
    used = 0
    for k in buffered:
        operand = spec.operands[k]
        row_bytes = tile[0] * _buffer_width(operand)
        job["copiers"][k], job["buffer_offsets"][k] = copy.address(operand.dtype), used
        outside = loop.views[k].strides[0], int(job["kernel_strides"][k])
        # An operand that is the same for every row has one row in the buffer too.
        job["kernel_strides"][k] = row_bytes * operand.address_scale if outside[1] else 0
        inside = operand.pitch, job["kernel_strides"][k]
        job["copy_strides"][k] = outside + inside if k < len(spec.inputs) else inside + outside
        used += row_bytes * tile[1]
    assert used <= BUFFER_BYTES
    return job
