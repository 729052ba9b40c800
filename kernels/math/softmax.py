"""Softmax and log-softmax: reductions along a row, then one map.

Each form takes an element of each input, then the row's totals so far. The entries at the row's peak
are counted apart from the rest, so that their exact 1s do not swamp the others.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..graph.values import Value, at_least, fma, is_nan, scaled, where
from ..spec import Combine, Form, Recipe, Stage
from .elementary import EXP_SATURATES, decay, exp, exp_of_sum, expm1, log1p
from .forms import Outputs


def _gap(x: Value, peak: Value) -> Value:
    """x − peak, where entries at an infinite peak tie."""
    return where(x == peak, 0, x - peak)


def _lost(x: Value, peak: Value) -> Value:
    """What rounding takes from x − peak (Knuth's two-sum). Left out, it would cost |x − peak| ULPs."""
    gap = x - peak
    moved = gap - x
    return (x - (gap - moved)) - (peak + moved)


def _weight(x: Value, peak: Value) -> Value:
    """exp(x − peak)."""

    def compute() -> Value:
        if x.target.storage.itemsize == 2:
            return decay(-_gap(x, peak))
        # Next to a huge peak the gaps that matter are exact, and other rows are spared the test for ties.
        is_huge = abs(peak) > 2.0**20
        top = where(is_huge, 0, peak)
        near = at_least(x.target.where_rarely(is_huge, lambda: _gap(x, peak), x), top - EXP_SATURATES)
        return exp_of_sum(near - top, _lost(near, top))

    return x.target.remember(compute)


def _peak(x: Value, *_: Value) -> Outputs:
    return (x,)


def _share(peak: Value, total: Value) -> Value:
    """1 / total; 0 for a fully masked row."""
    return where(peak == -math.inf, 0, 1) / total


def _weights(x: Value, peak: Value) -> Outputs:
    return (_weight(x, peak),)


def _softmax(x: Value, peak: Value, total: Value) -> Outputs:
    return (_weight(x, peak) * _share(peak, total),)


def _weighted_dy(x: Value, dy: Value, peak: Value) -> Outputs:
    weight = _weight(x, peak)
    return weight, scaled(weight, dy)


def _softmax_backward(x: Value, dy: Value, peak: Value, total: Value, weighted: Value) -> Outputs:
    return _softmax_from_output(_softmax(x, peak, total)[0], dy, weighted * _share(peak, total))


def _expected_dy(y: Value, dy: Value) -> Outputs:
    return (scaled(y, dy),)


def _softmax_from_output(y: Value, dy: Value, expected: Value) -> Outputs:
    return (scaled(y, dy - expected),)


def _ties_and_rest(x: Value, peak: Value) -> Outputs:
    return where(x == peak, 1, 0), where(x == peak, 0, _weight(x, peak))


def _log_softmax(x: Value, peak: Value, ties: Value, rest: Value) -> Outputs:
    # The row's log-sum-exp in two pieces, so that the result is rounded only once more.
    log_total = log1p(ties - 1 + rest)
    high = peak + log_total
    low = where(abs(peak) < math.inf, _lost(peak, -log_total), where(peak > 0, log_total, math.inf))
    if x.target.storage.itemsize > 2:
        lost = _lost(x, high)
        low -= where(is_nan(lost), 0, lost)
    return (_gap(x, high) - low,)


def _ties_rest_and_dy(x: Value, dy: Value, peak: Value) -> Outputs:
    return *_ties_and_rest(x, peak), dy


def _log_softmax_backward(x: Value, dy: Value, peak: Value, ties: Value, rest: Value, pull: Value) -> Outputs:
    share = 1 / (ties + rest)
    # dy − p·pull cancels for a confident winner, whose 1 − p is the share of the others.
    winner = fma((ties - 1 + rest) * share, pull, dy - pull)
    dx = where(x == peak, winner, fma(_weight(x, peak) * share, -pull, dy))
    return (where((peak == -math.inf) & ~is_nan(rest), 0, dx),)


def _unmasked_and_dy(y: Value, dy: Value) -> Outputs:
    return where(y == -math.inf, 0, 1), dy


def _log_softmax_from_output(y: Value, dy: Value, unmasked: Value, pull: Value) -> Outputs:
    dx = where(y > -0.5, fma(expm1(y), -pull, dy - pull), fma(exp(y), -pull, dy))
    return (where(unmasked == 0, 0, dx),)


def _after_peak(terms: Form, totals: int, finish: Form) -> Recipe:
    return Recipe(
        finish, stages=(Stage(_peak, Combine.MAX, 1), Stage(terms, Combine.SUM, totals)), may_flush=True
    )


class RowRecipes(NamedTuple):
    forward: Recipe
    backward: Recipe
    backward_from_output: Recipe


SOFTMAX = RowRecipes(
    _after_peak(_weights, 1, _softmax),
    _after_peak(_weighted_dy, 2, _softmax_backward),
    Recipe(_softmax_from_output, stages=(Stage(_expected_dy, Combine.SUM, 1),), may_flush=True),
)
LOG_SOFTMAX = RowRecipes(
    _after_peak(_ties_and_rest, 2, _log_softmax),
    _after_peak(_ties_rest_and_dy, 3, _log_softmax_backward),
    Recipe(_log_softmax_from_output, stages=(Stage(_unmasked_and_dy, Combine.SUM, 2),), may_flush=True),
)
