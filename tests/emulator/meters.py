"""What a launch did, counted. None of it is a time."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

WARP_SIZE = 32
SECTOR_BYTES = 32

mode = SimpleNamespace(counts=False, executes=True)
"""Counting is slow. Without execution, launches are only checked and listed, so arrays may be huge."""


class Counts:
    """An array is known by the address at which its allocation starts."""

    def __init__(self):
        self.loaded, self.stored = Counter(), Counter()
        """Bytes, by array and by the size of the access."""
        self.used, self.touched = Counter(), Counter()
        """By array, summed over each warp's requests: the bytes asked for, and the bytes in their sectors."""
        self.opcodes = Counter()
        """Executions by a thread."""
        self.issued = Counter()
        """Executions by a warp, for however few of its threads."""

    def access(self, moved, array, thread_ids, offsets, size):
        moved[array, size] += size * len(offsets)
        requests = np.unique(thread_ids // WARP_SIZE << 40 | offsets)
        self.used[array] += size * len(requests)
        self.touched[array] += SECTOR_BYTES * len(np.unique(requests // SECTOR_BYTES))

    def execution(self, opcodes, thread_ids):
        warps = np.count_nonzero(np.bincount(thread_ids // WARP_SIZE))
        for opcode, count in opcodes.items():
            self.opcodes[opcode] += count * len(thread_ids)
            self.issued[opcode] += count * warps
