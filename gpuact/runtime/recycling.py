"""Memory for large results on the host.

The allocator gives a large block straight back to the system, which has to clear it again for the next
result, and that takes longer than most activations. So while large results are being made, a few freed
blocks wait here, for a second at most.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
import time
import weakref

import numpy as np

from gpuact.kernels.isolation import start_thread

_SPARE_BLOCKS, _LARGEST_BYTES, _SECONDS = 4, 512 * 1024 * 1024, 1.0
_ALIGNMENT = 64


class _Pool:
    """Closing replaces the deque, so a block that another thread adds just then goes with the old one."""

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        self.blocks: collections.deque[np.ndarray] = collections.deque(maxlen=0)

    def open(self) -> None:
        if not self.blocks.maxlen:
            self.blocks = collections.deque(maxlen=_SPARE_BLOCKS)
            if not start_thread(self._close_later):
                self.close()

    def _close_later(self) -> None:
        time.sleep(_SECONDS)
        self.close()

    def put(self, block: np.ndarray) -> None:
        if block.size <= _LARGEST_BYTES:
            self.blocks.append(block)

    def take(self, size: int) -> np.ndarray:
        """Blocks of other sizes are let go, so that new memory is never taken while spare memory is held."""
        self.open()
        with contextlib.suppress(IndexError):
            while True:
                if (block := self.blocks.pop()).size == size:
                    return block
                del block
        return np.empty(size, np.uint8)


_pool = _Pool()

release = _pool.close
"""Let go of the spare blocks now."""

if sys.platform != "win32":
    os.register_at_fork(after_in_child=release)  # the child has no thread to close it


class _Allocation:
    """The base of a result. Its block goes back to the pool when the last view of that result is freed."""

    def __init__(self, size: int) -> None:
        block = _pool.take(size + _ALIGNMENT)
        start = -block.__array_interface__["data"][0] % _ALIGNMENT  # `ctypes` fails at shutdown
        self.__array_interface__ = block[start : start + size].__array_interface__
        weakref.finalize(self, _pool.put, block).atexit = False


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.asarray(_Allocation(math.prod(shape) * dtype.itemsize)).view(dtype).reshape(shape)
