"""Runs a kernel: many blocks at a time, with each register an array over their threads."""

import math

import numpy as np

from tests.emulator.decoder import Wait, decode, reader, undefined_value
from tests.emulator.errors import KernelFault, LaunchError
from tests.emulator.memory import (
    Allocation,
    GlobalMemory,
    LocalMemory,
    ParameterMemory,
    SharedMemory,
    poisoned,
)
from tests.emulator.meters import WARP_SIZE, mode
from tests.emulator.opcodes import PREDICATE, bits_of, width
from tests.emulator.parser import SPECIAL_REGISTERS, parse

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS_PER_BLOCK = 1024
DEFAULT_SHARED_BYTES = 48 * 1024

# Enough to hide the interpreter's overhead, and few enough to stay in the host's cache.
THREADS_PER_BATCH = 1 << 14
SHARED_BYTES_PER_BATCH = 1 << 21


class Kernel:
    """One entry of a PTX module, loaded on one device."""

    def __init__(self, ptx, name, device_id=0):
        program = parse(ptx, name)
        self.ptx, self.device_id = ptx, device_id
        self.blocks = decode(program.code)
        self.max_threads = program.max_threads or MAX_THREADS_PER_BLOCK
        self.parameters = [variable for variable in program.variables if variable.space == "param"]
        self.addresses, self.tables = {}, []
        self.sizes = {"param": 0, "local": 0, "shared": 0}
        # Shared memory that is sized at the launch comes last.
        for variable in sorted(program.variables, key=lambda variable: variable.size == 0):
            self.addresses[variable.address.number] = np.array([self._place(variable)], np.int64)
        self.max_dynamic_shared = DEFAULT_SHARED_BYTES - self.sizes["shared"]

    def _place(self, variable):
        if variable.space == "global":
            table = Allocation(variable.size, self.device_id)
            table.data[:] = np.frombuffer(variable.contents.ljust(variable.size, b"\0"), np.uint8)
            self.tables.append(table)
            return table.ptr
        address = -(-self.sizes[variable.space] // variable.alignment) * variable.alignment
        self.sizes[variable.space] = address + variable.size
        return address

    def launch(self, grid, block, arguments, dynamic_shared=0, counts=None):
        """Run to the end, with each argument as bytes."""
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        self._check_launch(grid, block, dynamic_shared)
        if not mode.executes:
            return
        memory = {"global": GlobalMemory(self.device_id, counts), "param": self._pack(arguments)}
        block_count, block_size = math.prod(grid), math.prod(block)
        shared_size = self.sizes["shared"] + dynamic_shared
        per_batch = min(THREADS_PER_BATCH // block_size, SHARED_BYTES_PER_BATCH // max(shared_size, 1))
        # A GPU promises no order of blocks. Backwards is the one that a kernel is least likely to rely on.
        for first in reversed(range(0, block_count, per_batch)):
            count = min(per_batch, block_count - first)
            memory["shared"] = SharedMemory(count, block_size, shared_size)
            memory["local"] = LocalMemory(count * block_size, self.sizes["local"])
            registers = special_registers(grid, block, range(first, first + count), dynamic_shared)
            with np.errstate(all="ignore"):
                Batch(self.blocks, memory, count, block_size).run(registers | self.addresses)

    def _check_launch(self, grid, block, dynamic_shared):
        for what, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise LaunchError(f"the {what} is {sizes}; it must lie between (1, 1, 1) and {limits}")
        if math.prod(block) > self.max_threads:
            raise LaunchError(f"a block of {block} threads; the kernel allows {self.max_threads}")
        if not 0 <= dynamic_shared <= self.max_dynamic_shared:
            raise LaunchError(
                f"{dynamic_shared} bytes of shared memory; the limit is {self.max_dynamic_shared}"
            )

    def _pack(self, arguments):
        data = poisoned(self.sizes["param"])
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            (start,) = self.addresses[parameter.address.number]
            data[start : start + parameter.size] = np.frombuffer(argument, np.uint8)
        return ParameterMemory(data)


def special_registers(grid, block, block_ids, dynamic_shared):
    thread_ids = np.arange(math.prod(block))
    values = {
        "%laneid": np.tile(thread_ids % WARP_SIZE, len(block_ids)),
        "%dynamic_smem_size": [dynamic_shared],
    }
    threads, blocks = np.unravel_index(thread_ids, block, "F"), np.unravel_index(block_ids, grid, "F")
    for index, axis in enumerate("xyz"):
        values[f"%ntid.{axis}"], values[f"%nctaid.{axis}"] = [block[index]], [grid[index]]
        values[f"%tid.{axis}"] = np.tile(threads[index], len(block_ids)) if block[index] > 1 else [0]
        values[f"%ctaid.{axis}"] = np.repeat(blocks[index], len(thread_ids)) if grid[index] > 1 else [0]
    return {SPECIAL_REGISTERS[name].number: np.asarray(value, np.uint32) for name, value in values.items()}


class Threads:
    """The threads of a batch that are at the same instruction, and their registers."""

    def __init__(self, batch, ids, registers):
        self.batch, self.ids, self.registers = batch, ids, registers

    def spread(self, values):
        """One element per thread, also where all share one value."""
        return values if len(values) == len(self.ids) else values.repeat(len(self.ids))

    def subset(self, chosen):
        registers = {
            n: values if len(values) == 1 else values[chosen] for n, values in self.registers.items()
        }
        return Threads(self.batch, self.ids[chosen], registers)

    def joined(self, other):
        registers = self.registers | other.registers
        for number, values in registers.items():
            if self.registers.get(number) is not other.registers.get(number) or len(values) > 1:
                undefined = undefined_value(width(values.dtype))
                parts = [
                    part.spread(bits_of(part.registers.get(number, undefined))) for part in (self, other)
                ]
                registers[number] = np.concatenate(parts)
        return Threads(self.batch, np.concatenate([self.ids, other.ids]), registers)


class Batch:
    """Some of a launch's blocks, run together.

    Threads part at a branch and join again on reaching the same basic block, which running the
    lowest one first brings about. Those at a shuffle or a barrier wait until no others can move.
    """

    def __init__(self, blocks, memory, block_count, block_size):
        self.blocks, self.memory, self.block_size = blocks, memory, block_size
        self.alive = np.ones(block_count * block_size, bool)
        self.waiting = {}

    def run(self, registers):
        self._send(Threads(self, np.arange(len(self.alive)), registers), 0)
        while self.waiting:
            start = min(self.waiting, key=lambda start: (self.blocks[start].wait, start))
            if self.blocks[start].wait == Wait.BLOCK:
                self._release_barriers()
            else:
                self._execute(self.blocks[start], self.waiting.pop(start))

    def _release_barriers(self):
        arrived, self.waiting = self.waiting, {}
        if len(arrived) > 1:
            blocks = np.concatenate(
                [np.unique(threads.ids // self.block_size) for threads in arrived.values()]
            )
            if len(np.unique(blocks)) < len(blocks):
                raise KernelFault("the threads of one block wait at different barriers")
        self.memory["shared"].barrier()
        for start, threads in arrived.items():
            self._execute(self.blocks[start], threads)

    def _execute(self, block, threads):
        if counts := self.memory["global"].counts:
            counts.execution(block.opcodes, threads.ids)
        for step in block.steps:
            step(threads)
        branch = block.branch
        if branch is None or branch.guard is None:
            self._send(threads, branch.target if branch else block.end)
            return
        taken = reader(branch.guard, PREDICATE)(threads.registers) == branch.sense
        if taken.all() or not taken.any():
            self._send(threads, branch.target if taken[0] else block.end)
        else:
            self._send(threads.subset(taken), branch.target)
            self._send(threads.subset(~taken), block.end)

    def _send(self, threads, start):
        if start not in self.blocks:
            self.alive[threads.ids] = False
            return
        live = self.blocks[start].live
        threads.registers = {number: values for number, values in threads.registers.items() if number in live}
        self.waiting[start] = self.waiting[start].joined(threads) if start in self.waiting else threads
