"""What a user's formula may call beyond operators, with NumPy's own rules. Importing this fills `UFUNCS`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..graph.derivative import sign
from ..graph.graph import needed
from ..graph.values import CONDITION, CONDITIONS, UFUNCS, Value, builder_of, function, refuse, scalar, where
from . import elementary
from .activations import sigmoid
from .instructions import copysign, fmod, is_nan, library

_LONGEST_PRODUCT = 64


def _power(base: Any, exponent: Any) -> Value:
    base = builder_of(base, exponent).real(base)
    if isinstance(exponent, Value):
        return elementary.power(base, exponent)
    n = float(scalar(exponent))
    if n == 0.5:
        return elementary.sqrt(base)
    if not n.is_integer() or abs(n) > _LONGEST_PRODUCT:
        return elementary.power(base, n)
    if n < 0:
        return _power(1 / base, -n)
    if n < 2:
        return base if n else base.builder.lift(1)
    even = square(_power(base, n // 2))
    return even * base if n % 2 else even


@function(lambda x: 2 * x)
def square(x: Value) -> Value:
    return x * x


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = fmod(a, b)
    quotient = library((a - rest) / b, detail="rint")
    is_past = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    quotient, rest = where(is_past, quotient - 1, quotient), where(is_past, rest + b, rest)
    return where(b == 0, a / b, copysign(quotient, a / b)), copysign(rest, b)  # the signs matter for zeros


@function()
def floor_divide(a: Value, b: Value) -> Value:
    return _divmod(a, b)[0]


@function(lambda a, b: (1.0, -floor_divide(a, b)))
def remainder(a: Value, b: Value) -> Value:
    return _divmod(a, b)[1]


def _shares(a: Value, b: Value, is_first: Value) -> tuple[Value, Value]:
    """A tie splits the gradient, as in PyTorch and JAX."""
    share = where(a == b, 0.5, where(is_first, 1, 0))
    return share, 1 - share


@function(lambda a, b: _shares(a, b, a < b))
def minimum(a: Value, b: Value) -> Value:
    return where((a < b) | is_nan(a), a, b)


@function(lambda a, b: _shares(a, b, a > b))
def maximum(a: Value, b: Value) -> Value:
    return where((a > b) | is_nan(a), a, b)


def _lead(a: Value, b: Value) -> Value:
    """a − b, where equal infinities tie. The derivative is that of a − b even then."""
    return where((a == b) & is_nan(a - b), 0, a - b)


@function(lambda a, b: (sigmoid.value(_lead(a, b)), sigmoid.value(_lead(b, a))))
def logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + elementary.log1p_unit(elementary.exp(-abs(_lead(a, b))))


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: x if x.kind == CONDITION and name != "rint" else library(x, detail=name)


def _on_numbers(usual: Callable[..., Value], on_conditions: str | None = None) -> Callable[..., Value]:
    """For a function that gives NumPy's booleans another meaning than their values as floats."""

    def apply(*operands: Any) -> Value:
        builder = builder_of(*operands)
        if any(builder.lift(operand).kind != CONDITION for operand in operands):
            return usual(*operands)
        if on_conditions is None:
            refuse("integer arithmetic on conditions", "write np.where(condition, 1.0, 0.0) for a number")
        return UFUNCS[on_conditions](*operands)

    return apply


def _dividing(usual: Callable[..., Value]) -> Callable[..., Value]:
    """NumPy makes integers of conditions, and for integers 1 // 0 and reciprocal(2) are 0."""

    def apply(*operands: Any) -> Value:
        builder = builder_of(*operands)
        roots = [operand.position for operand in operands if isinstance(operand, Value)]
        steps = needed(builder.steps, roots, operands=lambda step: () if step[0] in CONDITIONS else step[2:])
        sources = {builder.steps[k][0] for k in steps}
        is_harmless = float in map(type, operands) or (
            not isinstance(operands[-1], Value) and operands[-1] != 0
        )
        if "input" not in sources and sources.intersection(CONDITIONS) and not is_harmless:
            refuse(
                "//, % or reciprocal on what may be integers made of conditions",
                "write it with / and np.floor",
            )
        return usual(*operands)

    return apply


_ELEMENTARY = "arcsinh arctan cos cosh erf erfc exp exp2 expm1 log log1p log2 sin sinh sqrt tanh".split()  # noqa: SIM905

UFUNCS.update(
    {name: getattr(elementary, name) for name in _ELEMENTARY},
    **{name: _rounding(name) for name in ("floor", "ceil", "rint")},
    power=_power,
    square=square,
    reciprocal=_dividing(lambda x: 1 / x),
    floor_divide=_dividing(floor_divide),
    remainder=_dividing(remainder),
    minimum=_on_numbers(minimum, "bitwise_and"),
    maximum=_on_numbers(maximum, "bitwise_or"),
    sign=_on_numbers(sign),
    logaddexp=logaddexp,
    copysign=copysign,
    expit=sigmoid.value,
)
