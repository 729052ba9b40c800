"""Softmax and log-softmax: reductions along a row, then one map.

Each form takes an element of each input, then the row's totals so far. The entries at the row's peak
are counted apart from the rest, so that their exact 1s do not swamp the others.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuact.kernels.elementary import exp, expm1, log1p
from gpuact.kernels.forms import Outputs
from gpuact.kernels.spec import Combine, Form, Recipe, Stage
from gpuact.kernels.values import Value, fma, is_nan, scaled, where


def _gap(x: Value, peak: Value) -> Value:
    """x − peak, where entries at an infinite peak tie."""
    return where(x == peak, 0, x - peak)


def _peak(x: Value, *_: Value) -> Outputs:
    return (x,)


def _share(peak: Value, total: Value) -> Value:
    """1 / total; 0 for a fully masked row."""
    return where(peak == -math.inf, 0, 1) / total


def _weights(x: Value, peak: Value) -> Outputs:
    return (exp(_gap(x, peak)),)


def _softmax(x: Value, peak: Value, total: Value) -> Outputs:
    gap = _gap(x, peak)
    weight = exp(gap)
    if x.target.storage.itemsize > 2:
        # The subtraction's rounding would cost |gap| units. This finds it exactly (Knuth's two-sum).
        moved = gap - x
        lost = (x - (gap - moved)) - (peak + moved)
        weight = where(abs(lost) < 1, fma(weight, lost, weight), weight)
    return (weight * _share(peak, total),)


def _weighted_dy(x: Value, dy: Value, peak: Value) -> Outputs:
    weight = exp(_gap(x, peak))
    return weight, scaled(weight, dy)


def _softmax_backward(x: Value, dy: Value, peak: Value, total: Value, weighted: Value) -> Outputs:
    share = _share(peak, total)
    return _softmax_from_output(exp(_gap(x, peak)) * share, dy, weighted * share)


def _expected_dy(y: Value, dy: Value) -> Outputs:
    return (scaled(y, dy),)


def _softmax_from_output(y: Value, dy: Value, expected: Value) -> Outputs:
    return (scaled(y, dy - expected),)


def _ties_and_rest(x: Value, peak: Value) -> Outputs:
    return where(x == peak, 1, 0), where(x == peak, 0, exp(x - peak))


def _log_softmax(x: Value, peak: Value, ties: Value, rest: Value) -> Outputs:
    return (_gap(x, peak) - (log1p(ties - 1 + rest) + where(peak == -math.inf, math.inf, 0)),)


def _ties_rest_and_dy(x: Value, dy: Value, peak: Value) -> Outputs:
    return *_ties_and_rest(x, peak), dy


def _log_softmax_backward(x: Value, dy: Value, peak: Value, ties: Value, rest: Value, pull: Value) -> Outputs:
    share = 1 / (ties + rest)
    # dy − p·pull cancels for a confident winner, whose 1 − p is the share of the others.
    winner = fma((ties - 1 + rest) * share, pull, dy - pull)
    dx = where(x == peak, winner, fma(exp(x - peak) * share, -pull, dy))
    return (where((peak == -math.inf) & ~is_nan(rest), 0, dx),)


def _unmasked_and_dy(y: Value, dy: Value) -> Outputs:
    return where(y == -math.inf, 0, 1), dy


def _log_softmax_from_output(y: Value, dy: Value, unmasked: Value, pull: Value) -> Outputs:
    dx = where(y > -0.5, fma(expm1(y), -pull, dy - pull), fma(exp(y), -pull, dy))
    return (where(unmasked == 0, 0, dx),)


def _after_peak(terms: Form, totals: int, finish: Form) -> Recipe:
    return Recipe(finish, stages=(Stage(_peak, Combine.MAX, 1), Stage(terms, Combine.SUM, totals)))


class RowRecipes(NamedTuple):
    forward: Recipe
    backward: Recipe
    backward_from_output: Recipe


SOFTMAX = RowRecipes(
    _after_peak(_weights, 1, _softmax),
    _after_peak(_weighted_dy, 2, _softmax_backward),
    Recipe(_softmax_from_output, stages=(Stage(_expected_dy, Combine.SUM, 1),)),
)
LOG_SOFTMAX = RowRecipes(
    _after_peak(_ties_and_rest, 2, _log_softmax),
    _after_peak(_ties_rest_and_dy, 3, _log_softmax_backward),
    Recipe(_log_softmax_from_output, stages=(Stage(_unmasked_and_dy, Combine.SUM, 2),)),
)
