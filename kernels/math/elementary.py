"""exp, log and their kin, written so that they vectorise on any processor. Each states its derivative."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from ..graph.derivative import over, times
from ..graph.values import Real, Value, function, where
from . import coefficients
from .instructions import (
    approximate,
    at_most,
    clip,
    copysign,
    exponent,
    fma,
    ldexp,
    library,
    look_up,
    ratio,
    where_rarely,
)

LOG2_E = math.log2(math.e)
LN_2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582")

EXP_SATURATES = 800.0
"""Beyond ± this, exp is 0 or inf in either precision."""

EXP_VANISHES = 40.0
"""exp(−this) is under half an ULP of 1 in either precision."""


def polynomial(x: Value, fits: Mapping[int, Sequence[float]]) -> Value:
    return horner(x, fits[x.machine.bits])


def horner(x: Value, terms: Sequence[Real]) -> Value:
    """The polynomial with these coefficients, constant term first."""
    return functools.reduce(
        lambda result, term: fma(result, x, term), terms[-2::-1], x.builder.lift(terms[-1])
    )


def _pushes_out_fraction(like: Value) -> float:
    """Adding this to a number below 2²² leaves the nearest integer in the low bits."""
    return 1.5 * 2**like.machine.info.nmant


def nearest_integer(a: Value, b: Real = 1.0) -> Value:
    """a·b rounded, for |a·b| < 2²²."""
    return fma(a, b, _pushes_out_fraction(a)) - _pushes_out_fraction(a)


def rounded(x: Value) -> Value:
    """For |x| < 2²²."""
    return (x + _pushes_out_fraction(x)) - _pushes_out_fraction(x)


def split(constant: Fraction, like: Value, pieces: int) -> list[float]:
    """Floats of falling size that add up to `constant`, so that its rounding does not matter."""
    piece = float(like.machine.info.dtype.type(float(constant)))
    return [piece, *split(constant - Fraction(piece), like, pieces - 1)] if pieces > 1 else [piece]


def _reduced(x: Value, n: Value, modulus: Fraction, pieces: int) -> Value:
    """x − n·modulus."""
    for piece in split(modulus, x, pieces):
        x = fma(n, -piece, x)
    return x


# Exponentials


def exp2_of_fraction(r: Value) -> Value:
    """2^r for |r| ≤ ½."""
    return fma(r, polynomial(r, coefficients.EXP2), 1)


def exp_limits(like: Value) -> tuple[float, float]:
    """Where exp reaches 0 and inf on this machine. `ldexp` may not be asked to go further."""
    if like.machine.has_exact_ldexp or like.machine.coarse:
        return -EXP_SATURATES, EXP_SATURATES
    top = like.machine.info.maxexp
    return (1 - top) / LOG2_E, top / LOG2_E


def held(x: Value, rate: float) -> Value:
    """x, with rate·x kept within `exp_limits`."""
    return clip(x, *sorted(limit / rate for limit in exp_limits(x)))


def _any_ldexp(x: Value, n: Value) -> Value:
    top = x.machine.info.maxexp
    return ldexp(x, n if x.machine.has_exact_ldexp else clip(n, 1 - top, top))


def exp2_of_product(a: Value, b: Real, is_held: bool = True) -> Value:
    """2^(a·b), within `exp_limits` or else for |a·b| < 2²². Rounding the product would cost |a·b| units."""
    if a.machine.coarse:
        return approximate(a * b, detail="ex2")
    n = nearest_integer(a, b)
    return (ldexp if is_held else _any_ldexp)(exp2_of_fraction(fma(a, b, -n)), n)


def decay(a: Value, rate: Real = 1.0) -> Value:
    """exp(−rate·a) for a ≥ 0: quicker than `exp`, at an error that grows like the condition number."""
    return exp2_of_product(a if a.machine.coarse else at_most(a, -exp_limits(a)[0] / rate), -LOG2_E * rate)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """n and q with exp(x) = 2ⁿ·(1 + q)."""
    n = nearest_integer(x, LOG2_E)
    r = _reduced(x, n, LN_2, pieces=2)
    return n, fma(r * r, polynomial(r, coefficients.EXPM1), r)


def _times_power_of_two(x: Value, n: Value) -> Value:
    """x·2ⁿ for an x near 1, right up to overflow and through the subnormals."""
    if x.machine.has_exact_ldexp:
        return ldexp(x, n)
    if x.machine.may_flush:
        return _any_ldexp(2 * x, n - 1)
    is_large = n > 0
    return _any_ldexp(x, n + where(is_large, -64, 64)) * where(is_large, 2.0**64, 2.0**-64)


@function(lambda x: exp(x))
def exp(x: Value) -> Value:
    if x.machine.coarse and x.machine.may_flush:
        return exp2_of_product(x, LOG2_E)
    n, q = _exp_parts(clip(x, -EXP_SATURATES, EXP_SATURATES))
    return _times_power_of_two(1 + q, n)


@function(lambda x: float(LN_2) * exp2(x))
def exp2(x: Value) -> Value:
    held = clip(x, -EXP_SATURATES * LOG2_E, EXP_SATURATES * LOG2_E)
    n = nearest_integer(held)
    return _times_power_of_two(exp2_of_fraction(held - n), n)


@function(lambda x: exp(x))
def expm1(x: Value) -> Value:
    overflows = math.log(x.machine.info.max) + 0.1
    n, q = _exp_parts(clip(x, -EXP_VANISHES, overflows))
    half = ldexp(1.0, n - 1)
    return 2 * fma(half, q, half - 0.5)


@function(lambda x: tanh_slope(x))
def tanh(x: Value) -> Value:
    n, q = _exp_parts(2 * at_most(abs(x), EXP_VANISHES / 2))
    power = ldexp(1.0, n)
    grown = fma(power, q, power - 1)
    return copysign(ratio(grown, grown + 2), x)


@function(lambda x: -2 * tanh(x) * tanh_slope(x))
def tanh_slope(x: Value) -> Value:
    """1 − tanh² would cancel in the tails."""
    e = decay(abs(x), 2)
    return ratio(4 * e, fma(e, e + 2, 1))


def _half_exp(a: Value, usual: Value) -> Value:
    """`usual`, or exp(a)/2 where exp(−a) is negligible. That fits a little longer than exp(a) does."""
    return where_rarely(a > EXP_VANISHES, 0.5 * exp(0.5 * a) * exp(0.5 * a), usual)


@function(lambda x: cosh(x))
def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return copysign(_half_exp(abs(x), 0.5 * (grown + grown / (grown + 1))), x)


@function(lambda x: sinh(x))
def cosh(x: Value) -> Value:
    return _half_exp(abs(x), 0.5 * (exp(abs(x)) + 1 / exp(abs(x))))


# Logarithms and powers


def log1p_unit(f: Value) -> Value:
    """log(1 + f) for f in [0, 1]."""
    return fma(f, f * polynomial(f, coefficients.LOG_UP_TO_TWO), f)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """n and log m, with x = 2ⁿ·m and m near 1, for a finite x > 0."""
    is_subnormal = x < float(x.machine.info.tiny)
    normal = where(is_subnormal, x * 2.0**64, x)
    quarter = where(normal > 1, normal * 0.25, normal)  # keeps 2⁻ⁿ a normal number
    n = exponent(quarter * math.sqrt(2))
    f = ldexp(quarter, -n) - 1
    n = n + where(is_subnormal, -64, where(normal > 1, 2, 0))
    return n, fma(f, f * polynomial(f, coefficients.LOG_NEAR_ONE), f)


def _logarithm(x: Value, usual: Value) -> Value:
    return where(x > 0, where(x < math.inf, usual, x), where(x == 0, -math.inf, math.nan))


def _corrected_log(x: Value, correction: Real) -> Value:
    """log x + correction, where the correction is too small to add afterwards."""
    (n, rest), (high, low) = _log_parts(x), split(LN_2, x, pieces=2)
    return _logarithm(x, fma(n, high, fma(n, low, rest + correction)))


@function(over)
def log(x: Value) -> Value:
    return _corrected_log(x, -0.0)


@function(lambda x: over(x, LOG2_E))
def log2(x: Value) -> Value:
    n, rest = _log_parts(x)
    return _logarithm(x, fma(rest, LOG2_E, n))


@function(lambda x: over(1 + x))
def log1p(x: Value) -> Value:
    u = 1 + x
    return _corrected_log(u, (x - (u - 1)) / u)


@function(lambda x: 0.5 / sqrt(x))
def sqrt(x: Value) -> Value:
    return library(x, detail="sqrt")


_SQUARE_SWAMPS_ONE = 2.0**27


@function(lambda x: over(where(abs(x) > _SQUARE_SWAMPS_ONE, abs(x), sqrt(fma(x, x, 1)))))
def arcsinh(x: Value) -> Value:
    a = abs(x)
    is_far = a > _SQUARE_SWAMPS_ONE
    near = a + a * a / (1 + sqrt(fma(a, a, 1)))
    return copysign(log1p(where(is_far, a - 1, near)) + where(is_far, float(LN_2), 0), x)


@function(lambda base, n: (times(n, power(base, n - 1)), times(power(base, n), log(base))))
def power(base: Value, exponent: Value) -> Value:
    # The whole part of exponent·n stays out of exp, where its rounding would be magnified.
    n, rest = _log_parts(abs(base))
    whole = nearest_integer(exponent, n)
    more, q = _exp_parts(fma(fma(exponent, n, -whole), float(LN_2), exponent * rest))
    magnitude = where(base == 0, 0, _times_power_of_two(1 + q, whole + more))
    is_whole = exponent == nearest_integer(exponent)
    below_zero = where(is_whole, where(_is_odd(exponent), -magnitude, magnitude), math.nan)
    is_usual = (abs(exponent) < 1000) & (abs(base) < math.inf) & ((base != 0) | (exponent > 0))
    return where_rarely(
        ~is_usual, library(base, exponent, detail="pow"), where(base < 0, below_zero, magnitude)
    )


# Angles


@function(lambda x: cos(x))
def sin(x: Value) -> Value:
    turns = nearest_integer(x, 1 / math.pi)
    return _sine(x, turns, turns, "sin")


@function(lambda x: -sin(x))
def cos(x: Value) -> Value:
    turns = nearest_integer(fma(x, 1 / math.pi, 0.5))
    return _sine(x, turns - 0.5, turns, "cos")


def _sine(x: Value, half_turns: Value, flips: Value, function: str) -> Value:
    r = _reduced(x, half_turns, PI, pieces=3)
    sine = fma(r * (r * r), polynomial(r * r, coefficients.SINE), r)
    # Further out, three pieces of π no longer give a result near zero its relative accuracy.
    return where_rarely(abs(x) > 2.0**15, library(x, detail=function), where(_is_odd(flips), -sine, sine))


def _is_odd(n: Value) -> Value:
    return n != 2 * nearest_integer(n, 0.5)


@function(lambda x: over(fma(x, x, 1)))
def arctan(x: Value) -> Value:
    # Turning by 0, π/4 or π/2 leaves |r| ≤ tan(π/8), where the terms of the series fall sixfold.
    a = abs(x)
    is_small, is_large = a < math.tan(math.pi / 8), a > math.tan(3 * math.pi / 8)
    r = where(is_small, a, where(is_large, -1, a - 1)) / where(is_small, 1, where(is_large, a, a + 1))
    series = horner(r * r, [(-1) ** k / (2 * k + 1) for k in range(1, {32: 9, 64: 20}[x.machine.bits])])
    turn = where(is_small, 0, where(is_large, math.pi / 2, math.pi / 4))
    return copysign(turn + fma(r * (r * r), series, r), x)


# The normal distribution


def _tail_factor(a: Value) -> Value:
    """Φ(−a)·exp(a²/2)."""
    s = ratio(a, a + coefficients.TAIL_SCALE)
    return fma(s, polynomial(s, coefficients.NORMAL_TAIL), 0.5)


def normal_tail(x: Value) -> tuple[Value, Value]:
    """a·Φ(−a) and its derivative, for a = |x|. For a positive x, the first need only be right next to x."""
    a = at_most(abs(x), math.sqrt(-2 * exp_limits(x)[0]))
    bell, factor = exp2_of_product(a * a, -LOG2_E / 2), _tail_factor(a)
    value = _tabled_tail(x) if x.machine.has_tables else a * factor * bell
    return value, bell * fma(a, -1 / math.sqrt(2 * math.pi), factor)


def _tabled_tail(x: Value) -> Value:
    """Half the multiplications, where a table fits in two registers."""
    a = at_most(abs(x), (len(coefficients.TAIL_PIECES) - 1) / 4)
    to_quarters = _pushes_out_fraction(a) / 4
    row = a + to_quarters
    terms = [look_up(row, detail=column) for column in zip(*coefficients.TAIL_PIECES, strict=True)]
    # At 16 the tail is 0 in float32, the only precision that has tables.
    far = exp2_of_product(polynomial(at_most(abs(x), 16), coefficients.FAR_TAIL_LOG2), 1, is_held=False)
    return where_rarely(x < -coefficients.FAR_TAIL, far, horner(a - (row - to_quarters), terms))


def _erf_slope(x: Value) -> Value:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


@function(lambda x: -_erf_slope(x))
def erfc(x: Value) -> Value:
    a = at_most(abs(x), math.sqrt(EXP_SATURATES))
    square = a * a
    bell = exp(-square)
    tail = 2 * _tail_factor(math.sqrt(2) * a) * fma(bell, fma(-a, a, square), bell)
    return where(x < 0, 2 - tail, tail)


@function(_erf_slope)
def erf(x: Value) -> Value:
    # Below 1, where 1 − erfc would cancel, the power series falls like 1/k!.
    terms = range({32: 10, 64: 18}[x.machine.bits])
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms]
    return where(abs(x) < 1, x * horner(x * x, series), copysign(1 - erfc(abs(x)), x))
