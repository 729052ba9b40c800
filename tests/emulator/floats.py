"""Floating-point instructions: IEEE arithmetic, conversions, and the hardware's approximations."""

import numba
import numpy as np
from numba.extending import intrinsic

from tests.emulator.integers import RELATIONS
from tests.emulator.opcodes import FLOAT, U32, Operation, bits_of, opcode, width

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
FTZ = r"(\.ftz)?"


@intrinsic
def _fma(typing_context, a, b, c):
    return a(a, b, c), lambda context, builder, signature, operands: builder.fma(*operands)


@numba.vectorize
def fma(a, b, c):
    return _fma(a, b, c)


def flush(a):
    return np.where(np.abs(a) < np.finfo(a.dtype).tiny, np.copysign(0, a), a)


def canonical(a):
    """Below float64 a GPU makes only one NaN, 0x7F…F. Code that reads a result's bits can tell."""
    is_nan = a != a
    if a.itemsize == 8 or not is_nan.any():
        return a
    return np.where(is_nan, (1 << width(a.dtype) - 1) - 1, bits_of(a)).view(a.dtype)


def arithmetic(function, operand_types, ftz):
    if ftz:
        return Operation(lambda *operands: canonical(flush(function(*map(flush, operands)))), operand_types)
    return Operation(lambda *operands: canonical(function(*operands)), operand_types)


ROUNDED = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (fma, 3),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
}


@opcode(rf"(add|sub|mul|neg|abs){FTZ}{FLOAT}")
@opcode(rf"(add|sub|mul|div|fma|rcp|sqrt)\.rn{FTZ}{FLOAT}")
def rounded(name, ftz, dtype):
    function, arity = ROUNDED[name]
    return arithmetic(function, [dtype] * arity, ftz)


@opcode(r"(mul|div|fma)\.rz\.f32")
def toward_zero(name):
    """By way of float64, so it errs where that rounds up to a float32. Only libdevice's fmodf uses these."""
    function, arity = ROUNDED[name]

    def truncated(*operands):
        wide = function(*(operand.astype(np.float64) for operand in operands))
        nearest = wide.astype(F32)
        return np.where(np.abs(nearest) > np.abs(wide), np.nextafter(nearest, F32.type(0)), nearest)

    return arithmetic(truncated, [F32] * arity, ftz=False)


def saturate(a):
    return np.where(a > 0, np.minimum(a, 1), 0)


@opcode(rf"(add|sub|mul|fma)(?:\.rn)?{FTZ}\.sat\.f32")
def saturated(name, ftz):
    function, arity = ROUNDED[name]
    return arithmetic(lambda *operands: saturate(function(*operands)), [F32] * arity, ftz)


@opcode(rf"copysign{FLOAT}")
def copy_sign(dtype):
    return Operation(lambda sign, magnitude: np.copysign(magnitude, sign), [dtype] * 2)


@opcode(rf"(min|max){FTZ}(\.NaN)?{FLOAT}")
def extremum(name, ftz, keeps_nan, dtype):
    if name == "min":
        pick, break_tie = np.minimum if keeps_nan else np.fmin, np.bitwise_or
    else:
        pick, break_tie = np.maximum if keeps_nan else np.fmax, np.bitwise_and

    def function(a, b):
        # NumPy leaves open the order of the two zeros, and what fmin does with a signalling NaN.
        a, b = a * 1, b * 1
        return np.where(a == b, break_tie(bits_of(a), bits_of(b)).view(dtype), pick(a, b))

    return arithmetic(function, [dtype] * 2, ftz)


FLOAT_RELATIONS = RELATIONS | {"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)}
OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


@opcode(rf"setp\.({'|'.join([*FLOAT_RELATIONS, *OPPOSITES])}){FTZ}{FLOAT}")
def compare(relation, ftz, dtype):
    ordered = FLOAT_RELATIONS[OPPOSITES.get(relation, relation)]

    def function(a, b):
        holds = ordered(flush(a), flush(b)) if ftz else ordered(a, b)
        return ~holds if relation in OPPOSITES else holds

    return Operation(function, [dtype] * 2)


@opcode(r"cvt\.(f32)\.(b?f16)")
@opcode(r"cvt\.(f64)\.(f32)")
@opcode(r"cvt\.rn\.(b?f16)\.(f32)")
@opcode(r"cvt\.rn\.(f32)\.(f64)")
@opcode(rf"cvt\.rn{FLOAT}\.([us]\d+)")
def convert(target, source):
    return Operation(lambda a: canonical(a.astype(target)), [source])


@opcode(r"cvt\.rn\.(b?f16)x2\.f32")
def convert_pair(target):
    def narrow(a):
        return bits_of(canonical(a.astype(target))).astype(U32)

    return Operation(lambda high, low: narrow(high) << 16 | narrow(low), [F32] * 2)


@opcode(rf"cvt{FTZ}\.sat\.f32\.f32")
def convert_saturating(ftz):
    return arithmetic(saturate, [F32], ftz)


TO_WHOLE_NUMBER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@opcode(rf"cvt\.(r[nzmp]i){FTZ}{FLOAT}\.\3")
def round_to_whole_number(mode, ftz, dtype):
    return arithmetic(TO_WHOLE_NUMBER[mode], [dtype], ftz)


@opcode(rf"cvt\.(r[nzmp]i)\.([us](?:32|64)){FLOAT}")
def convert_to_integer(mode, target, source):
    limits = np.iinfo(target)
    for_nan = 0 if source == F32 and target.itemsize == 4 else 1 << limits.bits - 1

    def function(a):
        whole = np.maximum(TO_WHOLE_NUMBER[mode](a.astype(F64)), limits.min)
        clamped = np.where(whole >= limits.max, limits.max, whole.astype(target))
        return np.where(np.isnan(a), np.uint64(for_nan).astype(target), clamped)

    return Operation(function, [source])


def ulp(exact):
    return np.spacing(np.abs(exact).astype(F32))


# The exact function, and the largest error that the PTX manual allows its float32 approximation.
APPROXIMATIONS = {
    "ex2.approx": (np.exp2, lambda exact: 2 * ulp(exact)),
    "lg2.approx": (np.log2, lambda exact: 2**-22 * np.maximum(np.abs(exact), 1)),
    "rcp.approx": (np.reciprocal, ulp),
    "sqrt.approx": (np.sqrt, lambda exact: 2**-23 * exact),
    "rsqrt.approx": (lambda a: 1 / np.sqrt(a), lambda exact: 2**-22.9 * exact),
    "tanh.approx": (np.tanh, lambda exact: 2**-11 * np.abs(exact)),
    "div.full": (np.divide, lambda exact: 2 * ulp(exact)),
    "div.approx": (
        lambda a, b: a / np.where(np.abs(b) > 2.0**126, b * np.inf, b),
        lambda exact: 2 * ulp(exact),
    ),
}


def noise(operands):
    """A number in [-1, 1) that depends only on the operands' bits."""
    state = 0
    for operand in operands:
        state = (state ^ bits_of(operand)) * 0x9E3779B1
        state = (state ^ state >> 15) * 0x85EBCA6B
    return state.view(np.int32) * 2.0**-31


@opcode(rf"({'|'.join(APPROXIMATIONS)}){FTZ}\.f32")
def approximate(name, ftz):
    exact_function, error_bound = APPROXIMATIONS[name]

    def function(*operands):
        exact = exact_function(*(operand.astype(F64) for operand in operands))
        # The final rounding spends half an ULP of the bound.
        error = noise(operands) * (error_bound(exact) - ulp(exact) / 2)
        # The hardware's tables are exact at zero and at powers of two.
        is_exact = (bits_of(exact) << 12 == 0) | ~np.isfinite(error)
        return np.where(is_exact, exact, exact + error).astype(F32)

    return arithmetic(function, [F32] * (2 if name.startswith("div") else 1), ftz)


@opcode(r"(rcp\.approx|rsqrt\.approx)\.ftz\.f64")
def approximate_upper_word(name):
    """These ignore the lower 32 bits of the operand, and leave those of the result zero."""
    exact_function, _ = APPROXIMATIONS[name]

    def upper_word(a):
        return np.where(np.isnan(a), np.nan, (bits_of(a) >> 32 << 32).view(F64))

    return arithmetic(lambda a: upper_word(exact_function(upper_word(a))), [F64], ftz=True)
