"""A parsed kernel to basic blocks of closures, built once and run at every launch."""

import enum
import functools
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from tests.emulator import floats, integers, transfers  # noqa: F401  (they fill the opcode table)
from tests.emulator.errors import KernelFault, UnsupportedPTX
from tests.emulator.memory import poisoned
from tests.emulator.opcodes import PREDICATE, bits_of, look_up, width
from tests.emulator.parser import DISCARD, Branch, Register


class Wait(enum.IntEnum):
    """Whom a thread must wait for before it enters a basic block."""

    NOBODY = 0
    WARP = 1
    BLOCK = 2


WAITS = {"shfl": Wait.WARP, "vote": Wait.WARP, "bar": Wait.BLOCK, "barrier": Wait.BLOCK}


class BasicBlock(NamedTuple):
    wait: Wait
    live: frozenset  # the numbers of the registers whose values it or a later block may read
    steps: list
    branch: Branch | None
    end: int
    opcodes: Counter


def decode(code):
    """The basic blocks by the index of their first instruction."""
    starts = {0, len(code)}
    for index, instruction in enumerate(code):
        if isinstance(instruction, Branch):
            starts |= {instruction.target, index + 1}
        elif wait_before(instruction):
            starts.add(index)
    live = liveness(code)
    blocks = {}
    for start, end in itertools.pairwise(sorted(starts)):
        branch = code[end - 1] if isinstance(code[end - 1], Branch) else None
        steps = [step(code[index], live[index + 1]) for index in range(start, end - bool(branch))]
        numbers = frozenset(n for n, bit in enumerate(reversed(f"{live[start]:b}")) if bit == "1")
        opcodes = Counter(getattr(instruction, "opcode", "bra") for instruction in code[start:end])
        blocks[start] = BasicBlock(wait_before(code[start]), numbers, steps, branch, end, opcodes)
    return blocks


def wait_before(instruction):
    name = None if isinstance(instruction, Branch) else instruction.opcode.partition(".")[0]
    return WAITS.get(name, Wait.NOBODY)


def numbers_of(operands):
    return {operand.number for operand in operands if isinstance(operand, Register)}


def liveness(code):
    """Before each instruction, the registers that may yet be read, one bit each.

    Dropping the others keeps the arrays in the host's cache, and makes divergence cheap.
    """

    def mask(operands):
        return sum(1 << number for number in numbers_of(operands))

    def effect(index, instruction):
        if not isinstance(instruction, Branch):
            return mask(instruction.operands), mask(instruction.results), index + 1, index + 1
        otherwise = index + 1 if instruction.guard else instruction.target
        return mask([instruction.guard]), 0, instruction.target, otherwise

    effects = [(index, *effect(index, instruction)) for index, instruction in enumerate(code)]
    live, previous = [0] * (len(code) + 1), None
    while live != previous:
        previous = live.copy()
        for index, reads, writes, successor, other_successor in reversed(effects):
            live[index] = reads | (live[successor] | live[other_successor]) & ~writes
    return live


def step(instruction, live_after):
    """A function that executes `instruction` for a group of threads."""
    function, operand_types, needs_threads = look_up(instruction.opcode)
    if len(instruction.operands) != len(operand_types):
        raise UnsupportedPTX(f"unknown form of instruction: {instruction.text}")
    readers = list(map(reader, instruction.operands, operand_types))
    dead = [n for n in numbers_of(instruction.operands + instruction.results) if not live_after >> n & 1]

    def execute(threads):
        registers = threads.registers
        operands = [read(registers) for read in readers]
        try:
            values = function(threads, *operands) if needs_threads else function(*operands)
        except KernelFault as fault:
            fault.add_note(f"in: {instruction.text}")
            raise
        # A second result, such as a carry, is dropped unless the instruction names it.
        values = values if isinstance(values, tuple) else (values,)
        for position, register in enumerate(instruction.results):
            registers[register.number] = fit(values[position], register)
        for number in dead:
            registers.pop(number, None)

    return execute


def fit(values, register):
    """Loads and conversions extend a narrow integer to the width of its register."""
    if register is DISCARD or width(values.dtype) == register.bits:
        return values
    return values.astype(f"{values.dtype.kind}{register.bits // 8}")


@functools.cache
def reader(operand, dtype):
    """A function from the registers to the operand's values as `dtype`."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    if not isinstance(operand, Register):
        bits = bool(operand) if dtype == PREDICATE else operand % (1 << width(dtype))
        values = np.array([bits], unsigned).view(dtype)
        return lambda registers: values
    number, undefined = operand.number, undefined_value(operand.bits)
    if operand.bits == width(dtype):
        return lambda registers: registers.get(number, undefined).view(dtype)
    return lambda registers: bits_of(registers.get(number, undefined)).astype(unsigned).view(dtype)


@functools.cache
def undefined_value(bits):
    """What a register holds before its first write. Compilers do read such registers, harmlessly."""
    return poisoned(bits // 8).view(f"u{bits // 8}")
