"""Writes a tiled loop down as a job, and launches it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..plan import Launch
from ..specs import BIT, Operand, Recipe, Spec
from ..views import View
from . import copy, entry, kernels, threads
from .memory import FLUSHING_MODE, IEEE_MODE, offset
from .sweep import Reach
from .target import processor
from .tiles import BUFFER_BYTES, JOB, MAX_OPERANDS, NO_SLOT, job_bytes
from .tiling import Loop, buffer_width, buffered_operands, padded, tile_of

LARGE_BYTES = 16 * 1024 * 1024
"""From this size a result is streamed past the cache."""


def prepare(loop: Loop) -> Launch:
    return CpuLaunch(_job(loop, _reach(math.prod(loop.shape) * loop.spec.storage.itemsize), tile_of(loop)))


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

    def on(self, openmp: np.ndarray | None) -> CpuLaunch:
        """Have it use the threads of that runtime, which must outlive it."""
        address = 0 if openmp is None else openmp.__array_interface__["data"][0]
        np.ndarray((), np.int64, self.job, offset(JOB, "openmp")).fill(address)
        return self

    def job_for(self, slots: Sequence[int]) -> np.ndarray:
        """The job, for a call that has only the buffers of these slots."""
        job = self.job.copy()
        used = job[offset(JOB, "slots") :].view(np.int64)[:MAX_OPERANDS]
        used[:] = [slots.index(slot) if slot in slots else NO_SLOT for slot in used]
        return job


@functools.lru_cache(maxsize=512)
def flat_job(recipe: Recipe, dtype: np.dtype, inputs: int, reach: Reach = Reach.NEAR) -> np.ndarray:
    """A job for contiguous arrays of one dtype and any one size: the inputs, then the results."""
    outputs, endless = len(recipe.map.results), (2**40, 1)
    spec = Spec(recipe, (Operand(dtype),) * inputs, (Operand(dtype),) * outputs)
    views = tuple(View(dtype, endless, (dtype.itemsize, 0), slot) for slot in range(inputs + outputs))
    job = _job(Loop(spec, endless, views), reach, (entry.GRAIN, 1))
    job["columns"] = entry.ANY_LENGTH
    return job


def flat(recipe: Recipe, dtype: np.dtype, inputs: int, openmp: np.ndarray | None = None) -> Launch:
    """Runs such a job. The buffers are followed by their size."""
    launcher = functools.cache(lambda reach: CpuLaunch(flat_job(recipe, dtype, inputs, reach)).on(openmp))
    job, enter, far = launcher(Reach.NEAR).job, entry.by_address(), entry.FAR_BYTES // dtype.itemsize

    def launch(numbers: np.ndarray, buffers: Sequence[Any]) -> None:
        # Small calls are spared three calls in Python, unless there are threads to start.
        if buffers[-1] >= far or enter(job, numbers, buffers):
            launcher(_reach(buffers[-1] * dtype.itemsize))(numbers, buffers)

    return launch


def _kernel(loop: Loop, tile: tuple[int, int], reach: Reach) -> int:
    spec = loop.spec
    if not spec.recipe.rows:
        # Streaming needs aligned stores, and such a kernel cannot step up to an aligned address.
        starts_with_row = spec.has_mask or any(output.fold == 0 for output in spec.outputs)
        stored = [view for k, view in enumerate(loop.views) if k >= len(spec.inputs) and k not in spec.totals]
        is_ragged = any(
            stride % 64 for view in stored if view.dtype is not BIT for stride in view.strides[1:]
        )
        return kernels.address(spec, min(reach, Reach.FAR) if starts_with_row and is_ragged else reach)
    is_short = spec.axis == 0 and tile[0] <= processor().width(spec.storage)
    has_memo = padded(tile[0] * spec.compute.itemsize) * tile[1] <= kernels.MEMO_BYTES
    is_streamed = reach is Reach.MEMORY and not (is_short or spec.axis) and bool(spec.recipe.map.results)
    return kernels.address(spec, Reach.MEMORY if is_streamed else Reach.NEAR, is_short, has_memo)


def _job(loop: Loop, reach: Reach, tile: tuple[int, int]) -> np.ndarray:
    spec, (columns, rows, *planes) = loop.spec, loop.shape
    buffered, count = buffered_operands(loop), len(spec.operands)
    job = np.zeros((), JOB)
    job["kernel"] = _kernel(loop, tile, Reach.NEAR if buffered else reach)
    job["pool"], job["inputs"], job["operands"] = threads.POOL, len(spec.inputs), count
    job["columns"], job["rows"], job["planes"] = columns, rows, math.prod(planes)
    job["axes"] = len(loop.shape)
    job["float_mode"] = FLUSHING_MODE if spec.recipe.may_flush else IEEE_MODE
    job["tile_columns"], job["tile_rows"] = tile
    job["itemsize"], job["weight"] = spec.storage.itemsize, kernels.weight(spec)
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
        row_bytes = tile[0] * buffer_width(operand)
        job["copiers"][k], job["buffer_offsets"][k] = copy.address(operand.dtype), used
        outside = loop.views[k].strides[0], int(job["kernel_strides"][k])
        # An operand that is the same for every row has one row in the buffer too.
        job["kernel_strides"][k] = row_bytes * operand.address_scale if outside[1] else 0
        inside = operand.pitch, job["kernel_strides"][k]
        job["copy_strides"][k] = outside + inside if k < len(spec.inputs) else inside + outside
        used += row_bytes * tile[1]
    assert used <= BUFFER_BYTES
    return job
