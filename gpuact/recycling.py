"""Memory for large results on the host.

The allocator gives a large block straight back to the system, which has to clear it again for the next
result, and that takes longer than most activations. So a few freed blocks wait here, for a second at most.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Callable

import numpy as np

from gpuact.kernels.plan import Shape

_SPARE_BLOCKS, _LARGEST_BYTES, _SECONDS = 4, 512 * 1024 * 1024, 1.0
_ALIGNMENT = 64

Shelf = collections.deque[np.ndarray]

_current_shelf: Callable[[], Shelf | None] = lambda: None  # noqa: E731


class _Lease:
    """The base of a result. It ends when the last view of that result does."""

    def __init__(self, block: np.ndarray) -> None:
        start = -block.ctypes.data % _ALIGNMENT
        self.__array_interface__ = block[start : start + block.size - _ALIGNMENT].__array_interface__
        weakref.finalize(self, _shelve, block).atexit = False


def _shelve(block: np.ndarray) -> None:
    if (shelf := _current_shelf()) is not None and block.size <= _LARGEST_BYTES:
        shelf.append(block)


def _open_shelf() -> Shelf:
    global _current_shelf
    if (shelf := _current_shelf()) is None:
        shelf = collections.deque(maxlen=_SPARE_BLOCKS)
        _current_shelf = weakref.ref(shelf)
        # The timer holds the only lasting reference, so the shelf and its blocks go when it ends.
        timer = threading.Timer(_SECONDS, shelf.clear)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # no new threads at shutdown
            timer.start()
    return shelf


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return (
        np.asarray(_Lease(_block(math.prod(shape) * dtype.itemsize + _ALIGNMENT))).view(dtype).reshape(shape)
    )


def _block(size: int) -> np.ndarray:
    shelf = _open_shelf()
    # Blocks of other sizes are let go, so that new memory is never taken while spare memory is held.
    with contextlib.suppress(IndexError):
        while True:
            if (block := shelf.pop()).size == size:
                return block
            del block
    return np.empty(size, np.uint8)
