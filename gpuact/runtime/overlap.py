"""Whether arrays share memory, worked out from addresses and strides so that it holds for any backend."""

from __future__ import annotations

import types
from typing import Any

import numpy as np

from gpuact.kernels.sizes import is_between
from gpuact.kernels.views import Shape, View, memory_order

_PATIENCE: Any = 100_000
"""The exact question is NP-hard. Past this much work, the answer is yes."""


def reach(a: View, b: View) -> tuple[int, int]:
    """The open range of distances from a's start to b's at which their extents meet."""
    if not (a.size and b.size):
        return 0, 0
    (a_low, a_high), (b_low, b_high) = _extent(a), _extent(b)
    return a_low - b_high, a_high - b_low


def overlaps(a: View, b: View, distance: int) -> bool:
    low, high = reach(a, b)
    if not is_between(low, distance, high):
        return False
    first, second = ((view.shape, view.strides, view.dtype.itemsize) for view in (a, b))
    # Two that are alike, such as the halves of one array, make one array with a further axis.
    if first == second and _are_nested((*a.shape, 2), (*a.strides, distance), a.dtype.itemsize):
        return False
    return distance == 0 or _share(distance, first, second)


def coincide(a: View, b: View, distance: int) -> bool:
    """Whether each element of one is the same element of the other."""
    is_alike = distance == 0 and a.shape == b.shape and a.dtype.itemsize == b.dtype.itemsize
    return is_alike and all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def overlaps_itself(view: View) -> bool:
    shape, strides, itemsize = view.shape, view.strides, view.dtype.itemsize
    if _are_nested(shape, strides, itemsize):
        return False
    # Two colliding indices first differ on some axis. Shift them so that one is 0 up to and including it.
    return 0 not in shape and any(
        _share(
            strides[axis],
            (shape[axis + 1 :], strides[axis + 1 :], itemsize),
            ((shape[axis] - 1, *shape[axis + 1 :]), strides[axis:], itemsize),
        )
        for axis in range(len(shape))
    )


def _are_nested(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether each axis steps over all of those inside it. Unlike `_share`, this ties a plan to no size."""
    covered = itemsize
    for axis in memory_order(shape, strides):
        if shape[axis] > 1 and abs(strides[axis]) < covered:
            return False
        covered += (shape[axis] - 1) * abs(strides[axis])
    return True


def _extent(view: View) -> tuple[int, int]:
    spans = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + view.dtype.itemsize


def _share(distance: int, *outlines: tuple[Shape, Shape, int]) -> bool:
    a, b = ((tuple(map(int, shape)), tuple(map(int, strides)), size) for shape, strides, size in outlines)
    try:
        return np.shares_memory(_outline(0, *a), _outline(int(distance), *b), max_work=_PATIENCE)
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
