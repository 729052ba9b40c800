"""The memory spaces of a GPU, with every access checked.

A space has `load(threads, addresses, size)` and `store(threads, addresses, cells)`. A cell is the
`size` opaque bytes that one thread moves in one instruction.
"""

import itertools
import weakref

import numpy as np

from tests.emulator.errors import KernelFault
from tests.emulator.meters import mode

# In every floating-point type this byte repeats to a NaN.
POISON = 0xFF

# Allocations lie 64 GiB apart and addresses are never reused, so no stray access lands in a live one.
SPACING_BITS = 36

_allocations = weakref.WeakValueDictionary()
_serial_numbers = itertools.count(1)


def poisoned(size):
    return np.full(size, POISON, np.uint8)


def cells_of(data, size):
    return data[: len(data) // size * size].view(f"V{size}")


def cell_indices(offsets, size, limit, what):
    """Where `offsets` lie in `limit` bytes that are divided into cells of `size`."""
    if np.bitwise_or.reduce(offsets) % size:
        raise KernelFault(
            f"misaligned {size}-byte access at byte {offsets[offsets % size != 0][0]} of {what}"
        )
    for offset in (offsets.min(), offsets.max()):
        if not 0 <= offset <= limit - size:
            raise KernelFault(f"out of bounds: {size} bytes at byte {offset} of {what}, which has {limit}")
    return offsets >> size.bit_length() - 1


class Allocation:
    """Global memory on one device. It is freed when the last reference to it goes."""

    def __init__(self, size, device_id):
        self.data = poisoned(size) if mode.executes else np.empty(size, np.uint8)
        self.size, self.device_id = size, device_id
        self.ptr = next(_serial_numbers) << SPACING_BITS
        _allocations[self.ptr] = self

    @staticmethod
    def at(address):
        """The allocation that `address` is in, or has strayed from."""
        nearest = int(address) + (1 << SPACING_BITS - 1) >> SPACING_BITS << SPACING_BITS
        if (allocation := _allocations.get(nearest)) is None:
            raise KernelFault(f"out of bounds: no live allocation near address {address:#x}")
        return allocation


class GlobalMemory:
    """All allocations, as one launch on one device sees them."""

    def __init__(self, device_id, counts):
        self.device_id, self.counts = device_id, counts

    def load(self, threads, addresses, size):
        loaded = np.empty(len(addresses), f"V{size}")
        for allocation, users, indices in self._locate(addresses, size):
            loaded[users] = cells_of(allocation.data, size).take(indices)
            if self.counts:
                self.counts.access(
                    self.counts.loaded, allocation.ptr, threads.ids[users], indices * size, size
                )
        return loaded

    def store(self, threads, addresses, cells):
        size = cells.itemsize
        for allocation, users, indices in self._locate(addresses, size):
            cells_of(allocation.data, size).put(indices, cells[users])
            if self.counts:
                self.counts.access(
                    self.counts.stored, allocation.ptr, threads.ids[users], indices * size, size
                )

    def _locate(self, addresses, size):
        regions = addresses >> SPACING_BITS
        lowest = regions.min()
        groups = (
            [slice(None)] if lowest == regions.max() else [regions == each for each in np.unique(regions)]
        )
        for users in groups:
            allocation = Allocation.at(addresses[users][0])
            if allocation.device_id != self.device_id:
                raise KernelFault(f"device {self.device_id} touched memory of device {allocation.device_id}")
            offsets = addresses[users] - allocation.ptr
            yield allocation, users, cell_indices(offsets, size, allocation.size, "an allocation")


class ParameterMemory:
    def __init__(self, data):
        self.data = data

    def load(self, threads, addresses, size):
        return cells_of(self.data, size).take(cell_indices(addresses, size, len(self.data), "the parameters"))


class PrivateMemory:
    """`size` bytes for each of `owners` threads or blocks."""

    def __init__(self, owners, size, what):
        self.size, self.what = size, what
        self.stride = -(-size // 16) * 16
        self.data = poisoned(owners * self.stride)

    def _indices(self, owners, addresses, size):
        return owners * (self.stride // size) + cell_indices(addresses, size, self.size, self.what)


class LocalMemory(PrivateMemory):
    def __init__(self, thread_count, size):
        super().__init__(thread_count, size, "local memory")

    def load(self, threads, addresses, size):
        return cells_of(self.data, size).take(self._indices(threads.ids, addresses, size))

    def store(self, threads, addresses, cells):
        cells_of(self.data, cells.itemsize).put(self._indices(threads.ids, addresses, cells.itemsize), cells)


class SharedMemory(PrivateMemory):
    """Threads run here in lockstep, which would hide a missing barrier, so races are looked for."""

    def __init__(self, block_count, block_size, size):
        super().__init__(block_count, size, "shared memory")
        self.block_size = block_size
        self.barrier()

    def barrier(self):
        self.readers, self.writers = Visitors(len(self.data)), Visitors(len(self.data))

    def load(self, threads, addresses, size):
        blocks, visitors = np.divmod(threads.ids, self.block_size)
        indices = self._indices(blocks, addresses, size)
        if self.writers.include_others(visitors, indices, size):
            raise KernelFault(
                "race: a read of shared memory that another thread wrote since the last barrier"
            )
        self.readers.add(visitors, indices, size)
        return cells_of(self.data, size).take(indices)

    def store(self, threads, addresses, cells):
        blocks, visitors = np.divmod(threads.ids, self.block_size)
        size = cells.itemsize
        indices = self._indices(blocks, addresses, size)
        if self.readers.include_others(visitors, indices, size):
            raise KernelFault(
                "race: a write to shared memory that another thread read since the last barrier"
            )
        stored = cells_of(self.data, size)
        stored.put(indices, cells)
        # Threads that write the same value in the same instruction do no harm.
        if (
            self.writers.include_others(visitors, indices, size)
            or stored[indices].tobytes() != cells.tobytes()
        ):
            raise KernelFault("race: two threads wrote the same shared memory with no barrier between")
        self.writers.add(visitors, indices, size)


class Visitors:
    """For each byte, which thread of its block has been there: nobody, thread n (as n + 1) or several."""

    NOBODY, SEVERAL = 0, -1

    def __init__(self, size):
        self.marks = np.zeros(size, np.int16)

    def include_others(self, visitors, indices, size):
        return self._others(visitors, indices, size).any()

    def add(self, visitors, indices, size):
        marks = self.marks.reshape(-1, size)
        crowded = self._others(visitors, indices, size)
        marks[indices] = visitors[:, None] + 1
        crowded |= self._others(visitors, indices, size)
        rows, columns = np.divmod(np.flatnonzero(crowded), size)
        marks[indices[rows], columns] = self.SEVERAL

    def _others(self, visitors, indices, size):
        marks = self.marks.reshape(-1, size).take(indices, axis=0).ravel()
        return (marks != self.NOBODY) & (marks != np.repeat(visitors.astype(np.int16) + 1, size))
