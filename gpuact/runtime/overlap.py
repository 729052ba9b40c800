"""Whether arrays share memory, worked out from addresses and strides so that it holds for any backend."""

from __future__ import annotations

import functools
import types

import numpy as np

from gpuact.backend import Array, Backend
from gpuact.kernels.plan import Shape

_PATIENCE = 100_000
"""The exact question is NP-hard. Past this much work, the answer is yes."""


def overlaps(backend: Backend, a: Array, b: Array) -> bool:
    if not (a.size and b.size):
        return False
    if a is b:
        return True
    distance = backend.address(b) - backend.address(a)
    (a_low, a_high), (b_low, b_high) = (
        _extent(a.shape, a.strides, a.itemsize),
        _extent(b.shape, b.strides, b.itemsize),
    )
    if distance + b_low >= a_high or a_low >= distance + b_high:
        return False
    return _share(distance, (a.shape, a.strides, a.itemsize), (b.shape, b.strides, b.itemsize))


def coincide(backend: Backend, a: Array, b: Array) -> bool:
    """Whether each element of one is the same element of the other."""
    if a is b:
        return True
    is_alike = a.shape == b.shape and a.itemsize == b.itemsize and backend.address(a) == backend.address(b)
    return is_alike and all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))


@functools.lru_cache(maxsize=512)
def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    # Two colliding indices first differ on some axis. Shift them so that one is 0 up to and including it.
    return 0 not in shape and any(
        _share(
            strides[axis],
            (shape[axis + 1 :], strides[axis + 1 :], itemsize),
            ((shape[axis] - 1, *shape[axis + 1 :]), strides[axis:], itemsize),
        )
        for axis in range(len(shape))
    )


@functools.lru_cache(maxsize=512)
def _extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


@functools.lru_cache(maxsize=512)
def _share(distance: int, a: tuple[Shape, Shape, int], b: tuple[Shape, Shape, int]) -> bool:
    try:
        return np.shares_memory(_outline(0, *a), _outline(distance, *b), max_work=_PATIENCE)
    except np.exceptions.TooHardError:
        return True


def _outline(offset: int, shape: Shape, strides: Shape, itemsize: int) -> np.ndarray:
    """An array at a made-up address, which must never be read."""
    interface = {
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{itemsize}",
        "data": (2**60 + offset, True),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface | {"version": 3}))
