"""The instructions that both targets have beyond arithmetic, and what is made of a few of them."""

from __future__ import annotations

from ..graph.derivative import either_side, over, sign
from ..graph.values import Function, Real, Value, function

fma = Function("fma", partials=lambda a, b, c: (b, a, 1.0))
"""a·b + c, rounded once. Nothing else is ever fused, so every loop gives the same bits."""

at_least = Function("at_least", partials=lambda x, low: either_side(x > low))
"""max(x, low), where a NaN x stays NaN."""

at_most = Function("at_most", partials=lambda x, high: either_side(x < high))
"""min(x, high), where a NaN x stays NaN."""

copysign: Function = Function("copysign", partials=lambda x, other: sign(x) * copysign(1.0, other))

ldexp = Function("ldexp")
"""x·2ⁿ for a whole n. Unless the machine's is exact, n is a normal exponent, or one past for 0 or inf."""

exponent = Function("exponent")
"""floor(log2 x) for a positive normal x."""

fmod = Function("fmod")

library = Function("library")
"""The function of the C maths library that `detail` names."""

approximate = Function("approximate")
"""On a coarse machine, the instruction that `detail` names."""

look_up = Function("look_up")
"""On a machine with tables, the entry of `detail` that the operand's low bits name."""

take = Function("take")
"""take(address, index): an element of a packed array that has the type of the computation."""

to_real = Function("to_real")
"""An integer's value."""

as_stored = Function("as_stored")
"""x rounded to the precision of the arrays."""


def where_rarely(condition: Value, costly: Value, usual: Value) -> Value:
    """where(condition, costly, usual), skipping the work for `costly` unless a lane needs it."""
    return condition.builder.record("rarely", None, condition, costly, usual)


def clip(x: Value, low: Real, high: Real) -> Value:
    return at_most(at_least(x, low), high)


def finite(x: Value) -> Value:
    """x, with ±inf moved to the largest finite number so that a zero factor gives zero."""
    largest = float(x.machine.info.max)
    return clip(x, -largest, largest)


def is_nan(x: Value) -> Value:
    return x != x


@function(lambda a, b: (over(b), over(b, -ratio(a, b))))
def ratio(a: Value, b: Value) -> Value:
    """a / b for a b of ordinary size or more: cheaper than `/` where the result has 16 bits."""
    return a * approximate(b, detail="rcp") if b.machine.coarse else a / b
