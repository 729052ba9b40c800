"""exp, log and their kin, written so that they vectorise on any processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from fractions import Fraction

from ..graph.values import Value, at_most, clip, copysign, emit, fma, ratio, where
from ..spec import Curve
from . import coefficients

LOG2_E = math.log2(math.e)
LN_2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582")

EXP_SATURATES = 800.0
"""Beyond ± this, exp is 0 or inf in either precision."""


def polynomial(x: Value, fits: Mapping[int, tuple[float, ...]]) -> Value:
    return _horner(x, [x.target.lift(coefficient) for coefficient in fits[x.target.info.bits]])


def _horner(x: Value, terms: list[Value]) -> Value:
    return functools.reduce(lambda result, term: fma(result, x, term), reversed(terms))


def _pushes_out_fraction(like: Value) -> float:
    """Adding this to a number below 2²² leaves the nearest integer in the low bits."""
    return 1.5 * 2**like.target.info.nmant


def nearest_integer(a: Value, b: Value | float = 1.0) -> Value:
    """a·b rounded, for |a·b| < 2²²."""
    return fma(a, b, _pushes_out_fraction(a)) - _pushes_out_fraction(a)


def split(constant: Fraction, like: Value, pieces: int) -> list[float]:
    """Floats of falling size that add up to `constant`, so that its rounding does not matter."""
    piece = float(like.target.info.dtype.type(float(constant)))
    return [piece, *split(constant - Fraction(piece), like, pieces - 1)] if pieces > 1 else [piece]


def remainder(x: Value, n: Value, modulus: Fraction, pieces: int) -> Value:
    """x − n·modulus."""
    for piece in split(modulus, x, pieces):
        x = fma(n, -piece, x)
    return x


def exp2(a: Value, b: Value | float) -> Value:
    """2^(a·b) for |a·b| < 2²². The product is never rounded, which would cost |a·b| units."""
    if a.target.coarse:
        return emit("approximate", a * b, function="ex2")
    n = nearest_integer(a, b)
    r = fma(a, b, -n)
    return emit("ldexp", fma(r, polynomial(r, coefficients.EXP2), 1), n)


def decay(a: Value, rate: float = 1.0) -> Value:
    """exp(−rate·a) for a ≥ 0: quicker than `exp`, at an error that grows like the condition number."""
    return exp2(at_most(a, EXP_SATURATES), -rate * LOG2_E)


def _exp_parts(x: Value, correction: Value | float = -0.0) -> tuple[Value, Value]:
    """n and q with exp(x + correction) = 2ⁿ·(1 + q)."""
    n = nearest_integer(x, LOG2_E)
    r = remainder(x, n, LN_2, pieces=2) + correction
    return n, fma(r * r, polynomial(r, coefficients.EXPM1), r)


def exp(x: Value) -> Value:
    if x.target.coarse:
        return exp2(x, LOG2_E)
    n, q = _exp_parts(clip(x, -EXP_SATURATES, EXP_SATURATES))
    # 2ⁿ alone overflows a little before exp does.
    return emit("ldexp", fma(q, 2, 2), n - 1)


def exp_of_sum(x: Value, correction: Value) -> Value:
    """exp(x + correction) for −2²² < x ≤ 0, where the correction is too small to add to x."""
    n, q = _exp_parts(x, correction)
    return emit("ldexp", 1 + q, n)


def expm1(x: Value) -> Value:
    """exp(x) − 1."""
    overflows = math.log(x.target.info.max) + 0.1
    n, q = _exp_parts(clip(x, -40, overflows))
    half = emit("ldexp", x.target.lift(1), n - 1)
    return 2 * fma(half, q, half - 0.5)


def tanh(x: Value) -> Curve:
    a = abs(x)
    n, q = _exp_parts(2 * at_most(a, 20))
    power = emit("ldexp", x.target.lift(1), n)
    grown = fma(power, q, power - 1)
    # 1 − tanh² would cancel in the tails.
    e = decay(a, 2)
    return copysign(ratio(grown, grown + 2), x), ratio(4 * e, fma(e, e + 2, 1))


def log1p_unit(f: Value) -> Value:
    """log(1 + f) for f in [0, 1]."""
    return fma(f, f * polynomial(f, coefficients.LOG_UP_TO_TWO), f)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """n and log m, with x = 2ⁿ·m and m near 1, for a finite x > 0."""
    is_subnormal = x < float(x.target.info.tiny)
    normal = where(is_subnormal, x * 2.0**64, x)
    quarter = where(normal > 1, normal * 0.25, normal)  # keeps 2⁻ⁿ a normal number
    n = emit("exponent", quarter * math.sqrt(2))
    f = emit("ldexp", quarter, -n) - 1
    n = n + where(is_subnormal, -64, where(normal > 1, 2, 0))
    return n, fma(f, f * polynomial(f, coefficients.LOG_NEAR_ONE), f)


def log(x: Value, correction: Value | float = -0.0) -> Value:
    """log x + correction, where the correction is too small to add afterwards."""
    (n, rest), (high, low) = _log_parts(x), split(LN_2, x, pieces=2)
    result = fma(n, high, fma(n, low, rest + correction))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def log1p(x: Value) -> Value:
    u = 1 + x
    return log(u, (x - (u - 1)) / u)


def sqrt(x: Value) -> Value:
    return emit("library", x, function="sqrt")


def sin(x: Value) -> Value:
    turns = nearest_integer(x, 1 / math.pi)
    return _sine(x, turns, turns, "sin")


def cos(x: Value) -> Value:
    turns = nearest_integer(fma(x, 1 / math.pi, 0.5))
    return _sine(x, turns - 0.5, turns, "cos")


def _sine(x: Value, half_turns: Value, flips: Value, function: str) -> Value:
    r = remainder(x, half_turns, PI, pieces=3)
    sine = fma(r * (r * r), polynomial(r * r, coefficients.SINE), r)
    usual = where(_is_odd(flips), -sine, sine)
    return x.target.where_rarely(abs(x) > 2.0**15, lambda: emit("library", x, function=function), usual)


def _is_odd(n: Value) -> Value:
    return n != 2 * nearest_integer(n, 0.5)


def power(base: Value, exponent: Value) -> Value:
    # The whole part of exponent·n stays out of exp, where its rounding would be magnified.
    n, rest = _log_parts(abs(base))
    whole = nearest_integer(exponent, n)
    more, q = _exp_parts(fma(fma(exponent, n, -whole), float(LN_2), exponent * rest))
    magnitude = where(base == 0, 0, emit("ldexp", fma(q, 2, 2), whole + more - 1))
    is_whole = exponent == nearest_integer(exponent)
    below_zero = where(is_whole, where(_is_odd(exponent), -magnitude, magnitude), math.nan)
    is_usual = (abs(exponent) < 1000) & (abs(base) < math.inf) & ((base != 0) | (exponent > 0))
    usual = where(base < 0, below_zero, magnitude)
    return base.target.where_rarely(~is_usual, lambda: emit("library", base, exponent, function="pow"), usual)


def normal_tail(x: Value) -> Curve:
    """a·Φ(−a) and its derivative, for a = |x|. For a positive x, the first need only be right next to x."""
    a = at_most(abs(x), 40)
    s = ratio(a, a + coefficients.TAIL_SCALE)
    bell, factor = exp2(a * a, -LOG2_E / 2), fma(s, polynomial(s, coefficients.NORMAL_TAIL), 0.5)
    value = _tabled_tail(x) if x.target.has_tables else a * factor * bell
    return value, bell * fma(a, -1 / math.sqrt(2 * math.pi), factor)


def _tabled_tail(x: Value) -> Value:
    """Half the multiplications, where a table fits in two registers."""
    a = at_most(abs(x), (len(coefficients.TAIL_PIECES) - 1) / 4)
    to_quarters = _pushes_out_fraction(a) / 4
    row = a + to_quarters
    terms = [emit("look_up", row, column=column) for column in zip(*coefficients.TAIL_PIECES, strict=True)]
    return x.target.where_rarely(
        x < -coefficients.FAR_TAIL,
        lambda: exp2(polynomial(at_most(abs(x), 16), coefficients.FAR_TAIL_LOG2), 1),
        _horner(a - (row - to_quarters), terms),
    )
