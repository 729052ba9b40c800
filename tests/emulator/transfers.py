"""Instructions that move data between threads and memory, or among the lanes of a warp."""

import numpy as np

from tests.emulator.errors import KernelFault
from tests.emulator.integers import BINARY
from tests.emulator.meters import WARP_SIZE
from tests.emulator.opcodes import INTEGER, NUMBER, PREDICATE, S64, U32, Operation, opcode

ADDRESS = [S64, S64]
# These choose a cache policy, and change no result.
CACHE_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|wb|wt|L1::\w+|L2::\w+))*"


@opcode(rf"ld(?:\.(global|shared|local|param))?{CACHE_HINTS}(?:\.v([24]))?{NUMBER}")
def load(space, count, dtype):
    count = int(count or 1)

    def function(threads, base, offset):
        addresses = base + offset if space == "param" else threads.spread(base + offset)
        cells = threads.batch.memory[space or "global"].load(threads, addresses, count * dtype.itemsize)
        return tuple(np.ascontiguousarray(cells.view(dtype).reshape(-1, count).T))

    return Operation(function, ADDRESS, needs_threads=True)


@opcode(rf"st(?:\.(global|shared|local))?{CACHE_HINTS}(?:\.v([24]))?{NUMBER}")
def store(space, count, dtype):
    count = int(count or 1)

    def function(threads, base, offset, *values):
        rows = np.stack([threads.spread(value) for value in values], axis=1)
        cells = rows.view(f"V{count * dtype.itemsize}").ravel()
        threads.batch.memory[space or "global"].store(threads, threads.spread(base + offset), cells)
        return ()

    return Operation(function, ADDRESS + [dtype] * count, needs_threads=True)


@opcode(r"cp\.async\.c[ag]\.shared\.global")
def copy_to_shared():
    """The copy is done at once, so a missing wait goes unnoticed here: see test_machine_code."""

    def function(threads, place, place_offset, source, source_offset, size):
        memory = threads.batch.memory
        cells = memory["global"].load(threads, threads.spread(source + source_offset), int(size[0]))
        memory["shared"].store(threads, threads.spread(place + place_offset), cells)
        return ()

    return Operation(function, [*ADDRESS, *ADDRESS, U32], needs_threads=True)


@opcode(r"cp\.async\.wait_all")
def wait_for_copies():
    return Operation(lambda: (), [])


@opcode(rf"(?:atom|red)(?:\.relaxed)?(?:\.gpu|\.sys)?(?:\.global)?\.(and|or|xor|add|min|max){INTEGER}")
def atomic(name, dtype):
    def function(threads, base, offset, values):
        memory = threads.batch.memory["global"]
        addresses, values = threads.spread(base + offset), threads.spread(values)
        previous = np.empty(len(addresses), dtype)
        for turn in turns(addresses):
            previous[turn] = memory.load(threads, addresses[turn], dtype.itemsize).view(dtype)
            memory.store(threads, addresses[turn], BINARY[name](previous[turn], values[turn]))
        return previous

    return Operation(function, [*ADDRESS, dtype], needs_threads=True)


def turns(addresses):
    """Split the threads into groups in which no address occurs twice."""
    order = np.argsort(addresses, kind="stable")
    place_in_queue = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return (order[place_in_queue == place] for place in range(place_in_queue.max() + 1))


@opcode(r"bar\.sync")
@opcode(r"barrier\.sync(?:\.aligned)?")
def barrier():
    """The scheduler does the waiting."""
    return Operation(lambda number: (), [U32])


@opcode(r"trap")
def trap():
    def function():
        raise KernelFault("the kernel trapped")

    return Operation(function, [])


class Warps:
    """The running threads, laid out by warp and lane. All that `members` names must be among them."""

    def __init__(self, threads, members):
        self.threads, self.members = threads, members
        self.warp, self.lane = self._place(threads.ids)
        alive = self.mask_of(np.flatnonzero(threads.batch.alive))
        self.present = self.mask_of(threads.ids)
        if (members & alive & ~self.present).any() or not (members >> self.lane & 1).all():
            raise KernelFault("the lanes at a warp-wide instruction are not those in its member mask")

    def _place(self, ids):
        block_size = self.threads.batch.block_size
        padding = ids // block_size * (-block_size % WARP_SIZE)
        return (ids + padding) // WARP_SIZE, (ids + padding) % WARP_SIZE

    def mask_of(self, ids):
        """For each running thread, one bit for each lane of its warp that is in `ids`."""
        warp, lane = self._place(ids)
        return np.bincount(warp, 1 << lane, self.warp.max() + 1).astype(U32)[self.warp]

    def read(self, values, lanes):
        if not ((self.present & self.members) >> lanes & 1).all():
            raise KernelFault("a shuffle reads a lane that takes no part in it")
        by_lane = np.empty((self.warp.max() + 1) * WARP_SIZE, values.dtype)
        by_lane[self.warp * WARP_SIZE + self.lane] = values
        return by_lane[self.warp * WARP_SIZE + lanes]


@opcode(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def shuffle(mode):
    def function(threads, values, operand, control, members):
        warps = Warps(threads, members)
        lane, operand, segment = warps.lane, operand & 31, control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        match mode:
            case "up":
                source = lane - operand
            case "down":
                source = lane + operand
            case "bfly":
                source = lane ^ operand
            case "idx":
                source = lane & segment | operand & ~segment
        in_range = source >= limit if mode == "up" else source <= limit
        return warps.read(values, np.where(in_range, source, lane)), in_range

    return Operation(function, [U32] * 4, needs_threads=True)


@opcode(r"vote\.sync\.(ballot\.b32|any\.pred|all\.pred)")
def vote(mode):
    def function(threads, condition, members):
        warps = Warps(threads, members)
        ballot = warps.mask_of(threads.ids[threads.spread(condition)]) & members
        return {"ballot.b32": ballot, "any.pred": ballot != 0, "all.pred": ballot == warps.present & members}[
            mode
        ]

    return Operation(function, [PREDICATE, U32], needs_threads=True)
