"""Instructions on integers, predicates and raw bits."""

import numpy as np

from tests.emulator.opcodes import INTEGER, NUMBER, PREDICATE, U32, Operation, bits_of, opcode, width

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}
UNARY = {"not": np.invert, "neg": np.negative, "abs": np.abs}
RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@opcode(r"mov\.(pred)")
@opcode(rf"mov{NUMBER}")
@opcode(r"cvta(?:\.to)?\.(?:global|local)\.(u64)")
def move(dtype):
    return Operation(lambda a: a, [dtype])


@opcode(rf"pack\.v([24]){INTEGER}")
def pack(count, dtype):
    def function(*parts):
        return np.stack(np.broadcast_arrays(*parts), axis=1).view(dtype).ravel()

    return Operation(function, [np.dtype(f"u{dtype.itemsize // int(count)}")] * int(count))


@opcode(rf"unpack\.v([24]){INTEGER}")
def unpack(count, dtype):
    part = np.dtype(f"u{dtype.itemsize // int(count)}")
    return Operation(lambda a: tuple(a.view(part).reshape(-1, int(count)).T.copy()), [dtype])


@opcode(rf"selp{NUMBER}")
def select(dtype):
    return Operation(lambda a, b, condition: np.where(condition, a, b), [dtype, dtype, PREDICATE])


@opcode(r"(and|or|xor)\.(pred)")
@opcode(rf"({'|'.join(BINARY)}){INTEGER}")
def binary(name, dtype):
    return Operation(BINARY[name], [dtype] * 2)


@opcode(r"(not)\.(pred)")
@opcode(rf"({'|'.join(UNARY)}){INTEGER}")
def unary(name, dtype):
    return Operation(UNARY[name], [dtype])


@opcode(rf"setp\.({'|'.join(RELATIONS)}){INTEGER}")
def compare(relation, dtype):
    return Operation(RELATIONS[relation], [dtype] * 2)


def doubled(dtype):
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def wide_product(a, b):
    return a.astype(doubled(a.dtype)) * b


def high_product(a, b):
    if a.itemsize < 8:
        return (wide_product(a, b) >> width(a.dtype)).astype(a.dtype)
    (a1, a0), (b1, b0) = ((bits_of(value) >> 32, bits_of(value) & 0xFFFFFFFF) for value in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    unsigned = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)
    return unsigned.view(a.dtype) - (a < 0) * b - (b < 0) * a


PRODUCTS = {"lo": np.multiply, "hi": high_product, "wide": wide_product}


@opcode(rf"mul\.(lo|hi|wide){INTEGER}")
def multiply(part, dtype):
    return Operation(PRODUCTS[part], [dtype] * 2)


@opcode(rf"mad\.(lo|hi|wide){INTEGER}")
def multiply_add(part, dtype):
    addend = doubled(dtype) if part == "wide" else dtype
    return Operation(lambda a, b, c: PRODUCTS[part](a, b) + c, [dtype, dtype, addend])


@opcode(r"(add|sub)(c)?(?:\.cc)?\.u32")
def add_with_carry(name, carries_in):
    def function(a, b, carry=0):
        total = BINARY[name](a.astype(np.int64), b.astype(np.int64) + carry)
        return total.astype(U32), (total >> 32 & 1).astype(U32)

    return Operation(function, [U32] * (3 if carries_in else 2))


@opcode(r"mad(c)?\.(lo|hi)(?:\.cc)?\.u32")
def multiply_add_with_carry(carries_in, part):
    add = add_with_carry("add", carries_in)
    return Operation(lambda a, b, *rest: add.function(PRODUCTS[part](a, b), *rest), [U32, *add.operand_types])


def as_shift(count, dtype):
    return np.minimum(count, width(dtype)).astype(dtype)


@opcode(rf"sh([lr]){INTEGER}")
def shift(direction, dtype):
    function = np.left_shift if direction == "l" else np.right_shift
    return Operation(lambda a, count: function(a, as_shift(count, dtype)), [dtype, U32])


@opcode(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(direction, mode):
    def function(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return ((high.astype(np.uint64) << 32 | low) >> (32 - count if direction == "l" else count)).astype(
            U32
        )

    return Operation(function, [U32] * 3)


@opcode(rf"bfe{INTEGER}")
def extract_field(dtype):
    def function(a, start, length):
        spare = width(dtype) - as_shift(length & 0xFF, dtype)
        return a >> as_shift(start & 0xFF, dtype) << spare >> spare

    return Operation(function, [dtype, U32, U32])


@opcode(r"bfi\.(b32|b64)")
def insert_field(dtype):
    def function(field, a, start, length):
        start = as_shift(start & 0xFF, dtype)
        mask = ((1 << as_shift(length & 0xFF, dtype)) - 1) << start
        return a & ~mask | field << start & mask

    return Operation(function, [dtype, dtype, U32, U32])


@opcode(r"prmt\.b32")
def permute_bytes():
    def function(low, high, selectors):
        pool, result = high.astype(np.uint64) << 32 | low, 0
        for position in range(4):
            selector = selectors >> 4 * position
            byte = pool >> 8 * (selector & 7) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
        return result.astype(U32)

    return Operation(function, [U32] * 3)


@opcode(r"popc\.(b32|b64)")
def count_ones(dtype):
    return Operation(lambda a: np.bitwise_count(a).astype(U32), [dtype])


@opcode(r"clz\.(b32|b64)")
def count_leading_zeros(dtype):
    def function(a):
        for distance in (1, 2, 4, 8, 16, 32):
            a = a | a >> distance
        return np.bitwise_count(~a).astype(U32)

    return Operation(function, [dtype])


@opcode(r"cvt\.([us]\d+)\.([us]\d+)")
def convert(target, source):
    return Operation(lambda a: a.astype(target), [source])
