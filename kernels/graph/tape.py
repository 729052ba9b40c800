"""A user's formula as a list of operations, played back with the chain rule to give its derivative."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ..math import elementary
from ..spec import Curve
from .values import Value, emit, is_nan, where

Step = tuple[Any, ...]
"""An operation's name, then the positions of earlier steps. Four kinds differ:

("x",), ("parameter", name), ("constant", hexadecimal), ("call", formula, choices, numbers, position)
"""


class Tape(NamedTuple):
    steps: tuple[Step, ...]
    value: int
    slope: int | None
    """Where a hand-written derivative ends, if there is one."""

    piecewise: bool = True

    def __call__(self, x: Value, **params: Any) -> Curve:
        values: list[Value] = []
        slopes: list[Value | None] = []  # None where a step does not depend on x
        for name, *operands in self.steps:
            if name == "x":
                value, slope = x, x.target.lift(1)
            elif name == "parameter":
                value, slope = params[operands[0]], None
            elif name == "constant":
                value, slope = x.target.lift(float.fromhex(operands[0])), None
            else:
                rule, operands = _call(operands, values) if name == "call" else (RULES[name], operands)
                value, *partials = rule(*(values[k] for k in operands))
                slope = _chain(partials, [slopes[k] for k in operands])
            values.append(value)
            slopes.append(slope)
        derived = slopes[self.value] if self.slope is None else values[self.slope]
        return values[self.value], x.target.lift(0) if derived is None else derived


def _call(step: list[Any], values: list[Value]) -> tuple[Callable[..., Any], list[int]]:
    formula, choices, numbers, operand = step
    return functools.partial(formula, **dict(choices), **{name: values[k] for name, k in numbers}), [operand]


def _chain(partials: list[Any], slopes: list[Value | None]) -> Value | None:
    pairs = zip(partials, slopes, strict=False)
    terms = [
        _product(partial, slope) for partial, slope in pairs if partial is not None and slope is not None
    ]
    return functools.reduce(operator.add, terms) if terms else None


def _over(divisor: Value, factor: Value | int = 1) -> Callable[[Value], Value]:
    """The partial derivative factor / divisor. Formed first, it could underflow under a large slope."""
    return lambda slope: _product(
        factor, where((slope == 0) | (abs(divisor) == math.inf), 0, slope / divisor)
    )


def _product(partial: Value | int | Callable[[Value], Value], slope: Value) -> Value:
    """An exactly zero factor gives zero. So a saturated tanh, or a branch not taken, hides an inf or NaN."""
    if callable(partial):
        return partial(slope)
    if isinstance(partial, int):
        return partial * slope
    return where((partial == 0) | (slope == 0), 0, partial * slope)


def _exp(x: Value) -> Curve:
    return (value := elementary.exp(x)), value


def _sqrt(x: Value) -> Curve:
    return (value := elementary.sqrt(x)), 0.5 / value


def _divmod(a: Value, b: Value) -> Curve:
    rest = emit("fmod", a, b)
    quotient = emit("library", (a - rest) / b, function="rint")
    is_past = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return where(b == 0, a / b, where(is_past, quotient - 1, quotient)), where(is_past, rest + b, rest)


def _power(base: Value, exponent: Value) -> tuple[Value, ...]:
    value = elementary.power(base, exponent)
    by_base = _product(exponent, elementary.power(base, exponent - 1))
    return value, by_base, _product(value, elementary.log(base))


def _pick(a: Value, b: Value, is_first: Value) -> tuple[Value, ...]:
    """NumPy's minimum or maximum. A tie splits the gradient, as in PyTorch and JAX."""
    share = where(a == b, 0.5, where(is_first, 1, 0))
    return where(is_first | is_nan(a), a, b), share, 1 - share


RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda a, b: (a + b, 1, 1),
    "subtract": lambda a, b: (a - b, 1, -1),
    "multiply": lambda a, b: (a * b, b, a),
    "divide": lambda a, b: (a / b, _over(b), _over(b, -(a / b))),
    "floor_divide": lambda a, b: _divmod(a, b)[:1],
    "remainder": lambda a, b: (_divmod(a, b)[1], 1, -_divmod(a, b)[0]),
    "power": _power,
    "negative": lambda x: (-x, -1),
    "positive": lambda x: (x, 1),
    "absolute": lambda x: (abs(x), where(x > 0, 1, where(x < 0, -1, 0))),
    "square": lambda x: (x * x, 2 * x),
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": lambda x: (elementary.expm1(x), elementary.exp(x)),
    "log": lambda x: (elementary.log(x), _over(x)),
    "log1p": lambda x: (elementary.log1p(x), _over(1 + x)),
    "tanh": elementary.tanh,
    "sin": lambda x: (elementary.sin(x), elementary.cos(x)),
    "cos": lambda x: (elementary.cos(x), -elementary.sin(x)),
    "minimum": lambda a, b: _pick(a, b, a < b),
    "maximum": lambda a, b: _pick(a, b, a > b),
    "where": lambda c, a, b: (where(c, a, b), None, where(c, 1, 0), where(c, 0, 1)),
    "less": lambda a, b: (a < b,),
    "less_equal": lambda a, b: (a <= b,),
    "greater": lambda a, b: (a > b,),
    "greater_equal": lambda a, b: (a >= b,),
    "equal": lambda a, b: (a == b,),
    "not_equal": lambda a, b: (a != b,),
    "bitwise_and": lambda a, b: (a & b,),
    "bitwise_or": lambda a, b: (a | b,),
    "invert": lambda a: (~a,),
}
"""By NumPy's name: the value, then the partial derivative for each operand that has one."""
