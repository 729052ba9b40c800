"""Softmax and its kin, as functions of one element and of totals along its row."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..graph.derivative import scaled
from ..graph.rows import merged, part, remembered, row_max, row_sum
from ..graph.values import Real, Value, function, known, where
from .elementary import (
    LN_2,
    LOG2_E,
    decay,
    exp,
    exp2_of_fraction,
    exp2_of_product,
    exp_limits,
    expm1,
    log1p,
    nearest_integer,
    rounded,
    split,
)
from .instructions import at_least, at_most, fma, is_nan, ldexp, library, ratio, where_rarely

NO_TERM = -0.0
"""Unlike 0, adding this changes nothing, so a choice and a sum become one masked instruction."""

_CONFIDENT = 0.75
"""From this probability, the winner's gradient is worked out from the others, lest it cancel."""


def gap(x: Value, peak: Value) -> Value:
    """x − peak, where entries at an infinite peak tie."""
    return where(x == peak, 0, x - peak)


def _lost(x: Value, peak: Value) -> Value:
    """What rounding takes from x − peak (Knuth's two-sum). Left out, it would cost |x − peak| ULPs."""
    gap = x - peak
    moved = gap - x
    return (x - (gap - moved)) - (peak + moved)


_GRID = 2.0**-8


@function()
def weight(x: Value, peak: Value, scale: Value) -> Value:
    """exp(scale·(x − peak)), which is exactly 1 at the peak."""
    if x.machine.coarse:
        # fmin passes over the NaN of inf − inf, so entries at an infinite peak tie. A NaN peak stays NaN.
        return exp2_of_product(library(x - peak, at_most(abs(peak), 0), detail="fmin"), LOG2_E * scale)
    # Next to a huge peak the gaps that matter are exact, and other rows are spared the test for ties.
    is_huge = abs(scale * peak) > 2.0**13
    top, near = where(is_huge, 0, peak), where_rarely(is_huge, gap(x, peak), x)
    if x.machine.stored_bits == 16:
        return decay(top - near, scale)
    # Rounding x − peak would cost |x − peak| ULPs. So x·rate is split into a fraction and a whole number
    # of steps from the peak's own product, which is put on a grid that makes those sums exact.
    near, (high, low) = at_least(near, top + exp_limits(x)[0] / scale), split(1 / LN_2, x, pieces=2)
    rate = scale * high
    fine_rate = fma(scale, low, fma(scale, high, -rate))
    origin = nearest_integer(top, rate * (1 / _GRID)) * _GRID
    beyond_origin = fma(top, fine_rate, fma(top, rate, -origin))
    steps = rounded(fma(near, rate, -origin))
    return ldexp(
        exp2_of_fraction(fma(near, rate, -(origin + steps)) + fma(near, fine_rate, -beyond_origin)), steps
    )


def _term(weight: Value, dy: Value) -> Value:
    """weight·dy, where a zero weight hides any dy."""
    return where(weight == 0, NO_TERM, weight * dy)


class Row:
    """The totals that softmax, logsumexp and the loss start from. `rising` is applied to x first."""

    def __init__(self, x: Value, scale: Real = 1.0, rising: Callable[[Value], Value] = lambda x: x) -> None:
        top = row_max(x)
        self.x, self.peak, self.part_peak = rising(x), rising(top), rising(part(top))
        self.weight = remembered(weight(self.x, self.peak, scale))
        self.is_peak = self.x == self.peak
        self._shrink = weight(self.part_peak, self.peak, scale)

    def total(self, weights: Value) -> Value:
        """The sum of some of the weights."""
        own = row_sum(weights)
        return merged(own, self._shrink * part(own))

    def apart(self, at_peak: Real, elsewhere: Value, carry: Callable[[Value], Value]) -> tuple[Value, Value]:
        """A sum over the entries at the peak, and one over the rest, which the first would swamp."""
        first, second = (
            row_sum(where(self.is_peak, at_peak, NO_TERM)),
            row_sum(where(self.is_peak, NO_TERM, elsewhere)),
        )
        has_peak = self.part_peak == self.peak
        return (
            merged(first, where(has_peak, part(first), 0)),
            merged(second, carry(part(second) + where(has_peak, 0, part(first)))),
        )

    def ties_and_rest(self) -> tuple[Value, Value]:
        return self.apart(1.0, self.weight, lambda total: self._shrink * total)

    def weighted_apart(self, dy: Value) -> tuple[Value, Value]:
        return self.apart(dy, _term(self.weight, dy), lambda total: scaled(self._shrink, total))

    def share(self, total: Value) -> Value:
        """1 / total; 0 for a fully masked row."""
        return ratio(where(self.peak == -math.inf, 0, 1), total)


def softmax(x: Value, scale: Real) -> Value:
    row = Row(x, scale)
    return row.weight * row.share(row.total(row.weight))


def softmax_backward(x: Value, dy: Value, scale: Real) -> Value:
    row = Row(x, scale)
    (ties, rest), (peak_dy, rest_dy) = row.ties_and_rest(), row.weighted_apart(dy)
    share = row.share(ties + rest)
    # dy is measured from the winner's, if there is one. Then the winner's own term is exactly 0.
    origin = where(share > _CONFIDENT, peak_dy, 0)
    mean = fma(-origin, rest, rest_dy + (peak_dy - origin)) * share
    return scaled(row.weight * (scale * share), (dy - origin) - mean)


def softmax_from_output(y: Value, dy: Value, scale: Real) -> Value:
    is_winner = y > _CONFIDENT
    origin, others = row_sum(where(is_winner, dy, NO_TERM)), where(is_winner, NO_TERM, y)
    mean = fma(-origin, row_sum(others), row_sum(where(is_winner, NO_TERM, _term(y, dy))))
    return scaled(scale * y, (dy - origin) - mean)


@function()
def log_probability(x: Value, high: Value, low: Value, scale: Value) -> Value:
    """scale·(x − high) − low, rounded once."""
    if known(scale) != 1:  # in halves, the gap cannot overflow before a small scale shrinks it
        return fma(2 * scale, gap(0.5 * x, 0.5 * high), -low)
    if x.machine.stored_bits == 16:
        return gap(x, high) - low
    lost = _lost(x, high)
    return gap(x, high) - (low - where(is_nan(lost), 0, lost))


def log_softmax(x: Value, scale: Real) -> Value:
    row = Row(x, scale)
    (ties, rest), peak = row.ties_and_rest(), row.peak
    log_total = log1p(ties - 1 + rest)
    at_infinity = where(peak > 0, log_total, math.inf + log_total)
    # Without a scale, the row's log-sum-exp is in two pieces, so that the result is rounded only once more.
    high, low = (peak + log_total, _lost(peak, -log_total)) if known(scale) == 1 else (peak, log_total)
    return log_probability(x, high, where(abs(peak) < math.inf, low, at_infinity), scale)


def log_softmax_backward(x: Value, dy: Value, scale: Real) -> Value:
    row = Row(x, scale)
    (ties, rest), (peak_dy, rest_dy) = row.ties_and_rest(), row.apart(dy, dy, lambda total: total)
    share = 1 / (ties + rest)
    winner = where(share > _CONFIDENT, row.peak, math.nan)
    dx = where(
        x == winner, fma(peak_dy, rest, -rest_dy) * share, fma(row.weight, -(peak_dy + rest_dy) * share, dy)
    )
    return where((row.peak == -math.inf) & ~is_nan(rest), 0, scale * dx)


def log_softmax_from_output(y: Value, dy: Value, scale: Real) -> Value:
    is_winner, unmasked = y > math.log(_CONFIDENT), row_sum(where(y == -math.inf, NO_TERM, 1))
    peak, peak_dy = row_sum(where(is_winner, y, NO_TERM)), row_sum(where(is_winner, dy, NO_TERM))
    rest_dy = row_sum(where(is_winner, NO_TERM, dy))
    at_winner = -fma(peak_dy, expm1(peak), rest_dy * exp(peak))
    dx = where(is_winner, at_winner, fma(exp(y), -(peak_dy + rest_dy), dy))
    return where(unmasked == 0, 0, scale * dx)


def logsumexp(x: Value) -> Value:
    row = Row(x)
    ties, rest = row.ties_and_rest()
    return row.peak + log1p(ties - 1 + rest)


def logsumexp_backward(x: Value, dy: Value) -> Value:
    return scaled(softmax(x, 1.0), dy)
