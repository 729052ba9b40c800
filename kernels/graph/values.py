"""The numbers that formulas compute with.

A formula runs once, at compile time, on `Value`s. Each operation emits instructions for a few SIMD
registers on the CPU or a few scalars on the GPU, so one definition serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from llvmlite import ir

if TYPE_CHECKING:
    from ..llvm.target import Target

Binary = Callable[["Value", "Value | float"], "Value"]


def _arithmetic(instruction: str) -> tuple[Binary, Binary]:
    def operator(a: Value | float, b: Value | float) -> Value:
        return emit(instruction, a, b)

    return operator, lambda a, b: operator(b, a)


def _comparison(relation: str) -> Binary:
    return lambda a, b: emit("compare", a, b, relation=relation)


class Value:
    """Floats, or the booleans that comparing them gives. Python numbers take its precision."""

    def __init__(self, target: Target, parts: Sequence[ir.Value]) -> None:
        self.target, self.parts = target, parts

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("subtract")
    __mul__, __rmul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__ = _arithmetic("divide")
    __and__, __rand__ = _arithmetic("both")
    __or__, __ror__ = _arithmetic("either")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]

    def __ne__(self, other: Value | float) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Value:
        return emit("negate", self)

    def __invert__(self) -> Value:
        return emit("invert", self)

    def __abs__(self) -> Value:
        return emit("absolute", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use where()")


def emit(instruction: str, *operands: Value | float, **options: object) -> Value:
    """Apply one of the target's instructions to each part of the operands."""
    target = next(operand.target for operand in operands if isinstance(operand, Value))
    apply = getattr(target, instruction)
    columns = zip(*(target.lift(operand).parts for operand in operands), strict=True)
    return Value(target, [apply(*column, **options) for column in columns])


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return emit("select", condition, a, b)


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a·b + c, rounded once. Nothing else is ever fused, so every loop gives the same bits."""
    return emit("fma", a, b, c)


def at_least(x: Value, low: Value | float) -> Value:
    """max(x, low), where a NaN x stays NaN."""
    return emit("at_least", x, low)


def at_most(x: Value, high: Value | float) -> Value:
    """min(x, high), where a NaN x stays NaN."""
    return emit("at_most", x, high)


def clip(x: Value, low: Value | float, high: Value | float) -> Value:
    return at_most(at_least(x, low), high)


def finite(x: Value) -> Value:
    """x, with ±inf moved to the largest finite number so that a zero factor gives zero."""
    largest = float(x.target.info.max)
    return clip(x, -largest, largest)


def is_nan(x: Value) -> Value:
    return x != x


def copysign(magnitude: Value, sign: Value) -> Value:
    return emit("copysign", magnitude, sign)


def ratio(a: Value | float, b: Value) -> Value:
    """a / b for a b of ordinary size or more: cheaper than `/` where the result has 16 bits."""
    return a * emit("approximate", b, function="rcp") if b.target.coarse else a / b


def scaled(factor: Value, x: Value) -> Value:
    """factor·x, where a zero factor gives zero even if x is infinite or NaN."""
    return where(factor == 0, 0, factor * x)


def as_stored(x: Value) -> Value:
    """x rounded to the precision of the arrays."""
    return emit("round_to_storage", x)
