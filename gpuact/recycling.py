"""Memory for large results on the host.

The allocator gives a large block straight back to the system, which has to clear it again for the next
result, and that takes longer than most activations. So a few freed blocks wait here, for a second at most.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import threading
import weakref

import numpy as np

from gpuact.kernels.plan import Shape

_SPARE_BLOCKS, _LARGEST_BYTES, _SECONDS = 4, 512 * 1024 * 1024, 1.0
_ALIGNMENT = 64

# The shelf lasts as long as its timer. It is found by process, because a forked child has no timer.
_open: weakref.WeakValueDictionary[int, collections.deque[np.ndarray]] = weakref.WeakValueDictionary()


class _Lease:
    """The base of a result. It ends when the last view of that result does."""

    def __init__(self, block: np.ndarray) -> None:
        start = -block.ctypes.data % _ALIGNMENT
        self.__array_interface__ = block[start : start + block.size - _ALIGNMENT].__array_interface__
        weakref.finalize(self, _shelve, block).atexit = False


def _shelve(block: np.ndarray) -> None:
    if (shelf := _open.get(os.getpid())) is not None and block.size <= _LARGEST_BYTES:
        shelf.append(block)


def _open_shelf() -> collections.deque[np.ndarray]:
    if (shelf := _open.get(os.getpid())) is None:
        shelf = _open[os.getpid()] = collections.deque(maxlen=_SPARE_BLOCKS)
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
