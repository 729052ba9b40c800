"""Cross-entropy with integer labels, as functions of one logit and of totals along its row."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..graph.derivative import scaled
from ..graph.rows import merged, part, row_sum
from ..graph.values import Real, Value, where
from .elementary import log1p, tanh, tanh_slope
from .instructions import fma, is_nan, take
from .softmax import Row, gap, weight

IGNORED = -1


def read_label(label: Value, classes: Value, ignore_index: Value, weights: Value | None) -> list[Value]:
    """The label as a safe column, its row's weight, its term of the mean's divisor, and 1 if invalid."""
    is_ignored, is_valid = label == ignore_index, (label >= 0) & (label < classes)
    column = where(is_valid, label, 0)
    counted = where(is_valid & ~is_ignored, 1 if weights is None else take(weights, column), 0)
    is_invalid = ~(is_valid | is_ignored)
    return [
        where(is_ignored, IGNORED, column),
        where(is_invalid, math.nan, counted),
        counted,
        where(is_invalid, 1, 0),
    ]


def divided(x: Real, divisor: Value) -> Value:
    """x's part in a mean. The mean over nothing is 0."""
    return x / where(divisor == 0, math.inf, divisor)


class Totals(NamedTuple):
    """What the gradient needs to know of a row."""

    peak: Value
    others: Value
    """The weights of all but the label. Kept apart, so that a confident winner's small loss survives."""
    picked: Value
    """The label's logit."""
    smoothed: Real = 0.0
    """The target's mass that smoothing spreads over the row."""


class Loss(NamedTuple):
    """One logit, with all that bears on it. An option that is off is None."""

    logit: Value
    column: Value
    label: Value
    importance: Value
    """The label's weight."""
    divisor: Value | None
    """Of the mean."""
    spread: Value | None
    """This class's share of the smoothing, times its weight."""
    smoothing: Value | None
    softcap: Value | None
    z_loss: Value | None

    # What each kernel gives: this logit's gradient first, then the numbers for its row.

    def forward(self) -> list[Value]:
        loss, _, _ = self._measure()
        return [loss]

    def forward_keeping(self) -> list[Value]:
        loss, totals, _ = self._measure()
        return [loss, *(total for total in totals if isinstance(total, Value))]

    def value_and_grad(self) -> list[Value]:
        loss, totals, own_weight = self._measure()
        return [self._gradient(totals, own_weight, 1.0), loss]

    def backward(self, dy: Value) -> list[Value]:
        _, totals, own_weight = self._measure()
        return [self._gradient(totals, own_weight, dy)]

    def pullback(self, dy: Value, *kept: Value) -> list[Value]:
        totals = Totals(*kept)
        return [self._gradient(totals, weight(self._capped(self.logit), totals.peak, 1.0), dy)]

    def _measure(self) -> tuple[Value, Totals, Value]:
        """The row's loss, its totals, and this logit's weight."""
        row, is_label = Row(self.logit, rising=self._capped), self.column == self.label
        others = row.total(where(is_label, 0, row.weight))
        # Capped where the peak is, so that a winner's logit equals it whichever kernel found them.
        totals = Totals(row.peak, others, self._capped(row_sum(where(is_label, self.logit, 0))))
        log_total = self._log_total(totals)
        # Logits are measured from the peak, since their own sum could cancel against it.
        mass, distance = self._on_label(), scaled(self._on_label(), -gap(totals.picked, row.peak))
        if self.spread is not None:
            smoothed, own = row_sum(self.spread), row_sum(scaled(self.spread, -gap(row.x, row.peak)))
            distance += merged(own, part(own) + scaled(part(smoothed), -gap(row.part_peak, row.peak)))
            mass, totals = mass + smoothed, totals._replace(smoothed=smoothed)
        loss = fma(mass, log_total, where(row.peak == -math.inf, scaled(mass, math.inf), distance))
        if self.z_loss is not None:
            loss += scaled(self.importance * self.z_loss, (row.peak + log_total) * (row.peak + log_total))
        return where(self.label == IGNORED, 0, loss), totals, row.weight

    def _gradient(self, totals: Totals, own_weight: Value, dy: Real) -> Value:
        dy = dy if self.divisor is None else divided(dy, self.divisor)
        label_weight = weight(totals.picked, totals.peak, 1.0)
        on_label, beside = self._on_label(), totals.smoothed
        share = dy / (totals.others + label_weight)
        if self.z_loss is not None:
            beside += 2 * self.z_loss * self.importance * (totals.peak + self._log_total(totals))
        at_label = fma(-totals.others, on_label, label_weight * beside) * share
        dx = where(self.column == self.label, at_label, own_weight * ((on_label + beside) * share))
        if self.spread is not None:
            dx = fma(self.spread, -dy, dx)
        if self.softcap is not None:
            dx *= tanh_slope(self.logit * (1 / self.softcap))
        is_masked = (totals.peak == -math.inf) & ~is_nan(totals.others + label_weight + on_label)
        return where((self.label == IGNORED) | is_masked, 0, dx)

    def _capped(self, z: Value) -> Value:
        if self.softcap is None:
            return z
        return where(z == -math.inf, z, self.softcap * tanh(z * (1 / self.softcap)))

    def _on_label(self) -> Value:
        """The target's mass on the label itself."""
        return self.importance if self.smoothing is None else (1 - self.smoothing) * self.importance

    def _log_total(self, totals: Totals) -> Value:
        return log1p(totals.others + (weight(totals.picked, totals.peak, 1.0) - 1))
