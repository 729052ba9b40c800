"""Runs a kernel on one tile of a loop, passing strided operands through a small buffer.

This is compiled once. A formula's kernel sees only contiguous rows, whatever the arrays.
"""

from __future__ import annotations

import numpy as np

from .compiler import native
from .memory import (
    call_kernel,
    load64,
    offset,
    record,
    stack_space,
    store64,
    swap_float_mode,
    viewer,
)

MAX_OPERANDS = 32
NO_SLOT = -1
BUFFER_BYTES = 32 * 1024

_MAX_AXES = 48  # each is at least 2 long
_EACH = (MAX_OPERANDS,)

JOB = record(
    kernel=np.int64,
    float_mode=np.int64,
    pool=np.int64,
    openmp=np.int64,  # the runtime whose threads stand in for the pool's, or 0
    inputs=np.int64,
    operands=np.int64,
    axes=np.int64,
    columns=np.int64,
    rows=np.int64,
    planes=np.int64,
    tile_columns=np.int64,
    tile_rows=np.int64,
    itemsize=np.int64,
    weight=np.int64,  # how much work one element is
    slots=_EACH,  # among the buffers of a call
    offsets=_EACH,
    address_scales=_EACH,
    kernel_strides=_EACH,  # from row to row, as the kernel sees them
    copiers=_EACH,  # for an operand that is buffered, the address of a function in `copy`
    buffer_offsets=_EACH,
    copy_strides=(MAX_OPERANDS, 4),  # as a copier takes them
    lengths=(_MAX_AXES,),
    tile_strides=(_MAX_AXES, MAX_OPERANDS),
)
"""A planned loop: the same for every call with those shapes and strides."""

CALL = record(
    job=np.int64, numbers=np.int64, columns=np.int64, stretch=np.int64, tiles=np.int64, addresses=_EACH
)
"""A job on particular arrays. Its tiles are `stretch` times as wide as the job's."""

job_at, call_at = viewer(JOB), viewer(CALL)

_KERNEL_STRIDES, _COPY_STRIDES = offset(JOB, "kernel_strides"), offset(JOB, "copy_strides")
_reserve_addresses, _reserve_buffer = stack_space(8 * MAX_OPERANDS), stack_space(BUFFER_BYTES)


def job_bytes(axes: int) -> int:
    """How much of a job is in use."""
    return offset(JOB, "tile_strides") + 8 * MAX_OPERANDS * axes


@native(no_cpython_wrapper=True)
def run_tile(call_address: int, tile: int) -> None:
    call = call_at(call_address)
    job = job_at(call.job)
    width, rest, across, down = job.tile_columns * call.stretch, 0, tile, 0
    if job.rows * job.planes > 1:
        rest, across = divmod(tile, (call.columns + width - 1) // width)
        rest, down = divmod(rest, job.lengths[1])
    columns = min(width, call.columns - across * width)
    rows = min(job.tile_rows, job.rows - down * job.tile_rows)

    corners, addresses, buffer = _reserve_addresses(), _reserve_addresses(), _reserve_buffer()
    for k in range(job.operands):
        corner, plane = (
            call.addresses[k]
            + across * call.stretch * job.tile_strides[0, k]
            + down * job.tile_strides[1, k],
            rest,
        )
        for axis in range(2, job.axes):
            plane, position = divmod(plane, job.lengths[axis])
            corner += position * job.tile_strides[axis, k]
        address = (buffer + job.buffer_offsets[k]) * job.address_scales[k] if job.copiers[k] else corner
        if job.copiers[k] and k < job.inputs:
            call_kernel(job.copiers[k], corner, address, call.job + _COPY_STRIDES + 32 * k, rows, columns)
        store64(corners + 8 * k, corner)
        store64(addresses + 8 * k, address)

    callers_mode = swap_float_mode(job.float_mode)
    call_kernel(job.kernel, addresses, call.job + _KERNEL_STRIDES, call.numbers, rows, columns)
    swap_float_mode(callers_mode)

    for k in range(job.inputs, job.operands):
        if job.copiers[k]:
            address, corner = load64(addresses + 8 * k), load64(corners + 8 * k)
            call_kernel(job.copiers[k], address, corner, call.job + _COPY_STRIDES + 32 * k, rows, columns)
