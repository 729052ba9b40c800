"""The row ops in float64 NumPy, in forms that do not cancel, with the size of each element's own terms."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy import inf

import gpuact as ga
from tests.arrays import assert_close, compute_type, epsilon, wide

quietly = np.errstate(all="ignore")

EVERY_LOSS_OPTION = {"label_smoothing": 0.1, "softcap": 8.0, "z_loss": 0.01}


def class_weights(classes):
    return np.random.default_rng(3).uniform(0.5, 2, classes).astype(np.float32)


def random_labels(logits, axis=-1):
    """Some are right, some wrong and some ignored."""
    best = wide(logits).argmax(axis)
    guesses = np.random.default_rng(4).integers(logits.shape[axis], size=best.shape)
    turn = np.arange(best.size).reshape(best.shape) % 5
    return np.where(turn == 4, -100, np.where(turn == 1, best, guesses))


class Exact(NamedTuple):
    value: np.ndarray
    size: np.ndarray
    """The sum of the magnitudes of each element's terms."""

    def map(self, function):
        return Exact(*map(function, self))


def assert_matches(got, exact, dtype):
    negligible = 2.0**-960 if dtype == np.float64 else 2.0**-100
    size = np.nan_to_num(exact.size, posinf=0) + negligible / epsilon(compute_type(dtype))
    overflows = abs(exact.value) > float(ml_dtypes.finfo(dtype).max)
    assert_close(got, np.where(overflows, np.copysign(inf, exact.value), exact.value), dtype, scale=size)


def to_rows(x, axis):
    # Contiguous rows, because only along those is NumPy's sum pairwise.
    return np.array(np.moveaxis(x, axis, -1), order="C")


def total(terms):
    return terms.sum(axis=-1, keepdims=True)


def times(factor, x):
    return np.where(factor == 0, 0, factor * x)


class Distribution:
    """The softmax of scale·z along the last axis."""

    def __init__(self, z, scale=1.0):
        peak = z.max(axis=-1, keepdims=True)
        gap = scale * np.where(z == peak, 0, z - peak)
        self.is_top, self.is_masked = np.arange(z.shape[-1]) == z.argmax(-1, keepdims=True), peak == -inf
        log_total = np.log1p(total(np.where(self.is_top, 0, np.exp(gap))))
        self.log_p = np.where(self.is_masked, -inf, gap - log_total)
        self.p = np.exp(self.log_p)
        self.complement = self.others(self.p)
        self.logsumexp = Exact(peak + log_total, abs(peak) + log_total)
        # exp magnifies the rounding of its argument.
        self.growth = 1 + np.where(self.p > 0, -self.log_p, 0) / 8
        self.p_size = self.p * self.growth
        self.complement_size = self.others(self.p_size)
        self.log_p_size = np.where(self.is_top, self.complement_size, 0) - self.log_p

    def others(self, terms):
        """For each element, the sum of the rest of its row."""
        return np.where(self.is_top, total(np.where(self.is_top, 0, terms)), total(terms) - terms)


def kept(shape, where, causal):
    mask = np.broadcast_to(True if where is None else where, shape)
    return mask & np.tri(*shape[-2:], shape[-1] - shape[-2], dtype=bool) if causal else mask


@quietly
def softmax(op, x, dy, *, axis=-1, scale=1.0, where=None, causal=False):
    """y and dx, for softmax or log_softmax."""
    is_kept = to_rows(kept(x.shape, where, causal), axis)
    row = Distribution(np.where(is_kept, to_rows(wide(x), axis), -inf), scale)
    dy = np.where(is_kept, to_rows(wide(dy), axis), 0)
    if op == ga.softmax:
        y = Exact(np.where(is_kept, row.p, 0), row.p_size)
        dx = Exact(
            row.p * (row.complement * dy - row.others(row.p * dy)),
            row.p_size * (row.complement_size * abs(dy) + row.others(row.p_size * abs(dy))),
        )
    else:
        y = Exact(np.where(is_kept, row.log_p, -inf), row.log_p_size)
        dx = Exact(
            row.complement * dy - row.p * row.others(dy),
            row.complement_size * abs(dy) + row.p_size * row.others(abs(dy)),
        )
    dx = dx.map(lambda part: np.where(is_kept & ~row.is_masked, scale * part, 0))
    return [exact.map(lambda part: np.moveaxis(part, -1, axis)) for exact in (y, dx)]


@quietly
def logsumexp(x, dy, *, axis=-1):
    row = Distribution(to_rows(wide(x), axis))
    dy = wide(dy)[..., None]
    y = Exact(row.logsumexp.value, row.logsumexp.size + total(np.where(row.is_top, 0, row.p_size)))
    dx = Exact(row.p * dy, row.p_size * abs(dy))
    return y.map(lambda part: part[..., 0]), dx.map(lambda part: np.moveaxis(part, -1, axis))


@quietly
def cross_entropy(
    logits,
    labels,
    dy=1.0,
    *,
    axis=-1,
    reduction="mean",
    ignore_index=-100,
    weight=None,
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
):
    """The loss and dlogits, as the cross-entropy against a whole row of targets."""
    z, labels, dy = to_rows(wide(logits), axis), np.asarray(labels)[..., None], wide(dy)[..., None]
    classes, slope, blur = z.shape[-1], 1.0, 0.0
    if softcap:
        slope = np.cosh(z / softcap) ** -2
        z = np.where(z == -inf, z, softcap * np.tanh(z / softcap))
        # Rounding the capped logits moves every log-probability by this many epsilons.
        blur = np.where(np.isfinite(z), abs(z), 0).max(axis=-1, keepdims=True) / 4
    row, weight = Distribution(z), np.ones(classes) if weight is None else wide(weight)
    is_counted = labels != ignore_index
    on_label = np.where((np.arange(classes) == labels) & is_counted, weight, 0)
    target = (1 - label_smoothing) * on_label + label_smoothing / classes * weight
    penalty, (lse, lse_size) = z_loss * total(on_label), row.logsumexp

    is_nan = np.isnan(lse)
    losses = Exact(
        np.where(is_nan, np.nan, total(times(target, -row.log_p)) + times(penalty, lse**2)),
        total(times(target, row.log_p_size + blur * row.complement)) + times(penalty, (1 + lse_size) ** 2),
    ).map(lambda part: np.where(is_counted, part, 0)[..., 0])
    pull, pull_size = times(penalty, 2 * lse), times(penalty, 2 + 2 * lse_size)
    smoothed = label_smoothing * weight.mean()
    dz = Exact(
        row.p * (row.others(target) + pull) - row.complement * target,
        (row.p_size * (row.others(target) + smoothed + pull_size) + (row.complement_size + smoothed) * target)
        * (1 + blur),
    )
    if reduction != "none":
        divisor = (on_label.sum() or inf) if reduction == "mean" else 1
        losses, dy = losses.map(lambda part: part.sum() / divisor), dy / divisor
    dx = Exact(dz.value * slope * dy, dz.size * slope * abs(dy) * (1 - np.log(slope) / 16))
    dx = dx.map(lambda part: np.moveaxis(np.where(is_counted & ~row.is_masked, part, 0), -1, axis))
    return losses, dx


@quietly
def through_output(dx, y, dy, *, axis=-1, scale=1.0, **_):
    """dx, with room for the rounding of the y that it is worked out from."""
    dtype, y, dy = y.dtype, wide(y), np.nan_to_num(abs(wide(dy)), posinf=0)
    magnified = 1 + np.where(np.isfinite(y), abs(y), 0) / 4
    underflow = float(ml_dtypes.finfo(dtype).smallest_subnormal) * scale * y.shape[axis] * dy.max()
    rounding = dx.size * magnified * epsilon(dtype) / 4 + underflow
    return Exact(dx.value, dx.size + rounding / epsilon(compute_type(dtype)))
