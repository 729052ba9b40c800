"""The table that maps an opcode, with all its modifiers, to what it computes."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.emulator.errors import UnsupportedPTX

TYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "ub" for bits in (8, 16, 32, 64)},
}
PREDICATE, U32, S64 = TYPES["pred"], TYPES["u32"], TYPES["s64"]

# Patterns for the type at the end of an opcode.
INTEGER = r"\.([bus](?:16|32|64))"
FLOAT = r"\.(f32|f64)"
NUMBER = r"\.([bus](?:8|16|32|64)|f32|f64)"

_definitions = []


class Operation(NamedTuple):
    """`function` maps arrays of `operand_types` to an array, or a tuple of them.

    An array has one element per thread, or a single element that all threads share. Operands are
    never modified. With `needs_threads`, the running threads are passed first.
    """

    function: Callable
    operand_types: list
    needs_threads: bool = False


def opcode(pattern):
    """Define the opcodes that match `pattern` in full, so an unlisted modifier is never ignored.

    The decorated function gets the pattern's groups, with types as dtypes, and returns an Operation.
    """

    def register(define):
        _definitions.append((re.compile(pattern), define))
        return define

    return register


@functools.cache
def look_up(name):
    for pattern, define in _definitions:
        if match := pattern.fullmatch(name):
            return define(*(TYPES.get(group, group) for group in match.groups()))
    raise UnsupportedPTX(f"unknown instruction: {name}")


def width(dtype):
    return 8 * dtype.itemsize


def bits_of(values):
    return values.view(f"u{values.itemsize}")
