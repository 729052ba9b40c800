"""The activations. Each returns its value and its derivative; σ is the logistic function."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Literal

from ..graph.derivative import product, scaled, with_partials
from ..graph.values import Real, Value, known, where
from . import elementary
from .elementary import (
    LN_2,
    LOG2_E,
    decay,
    erfc,
    exp,
    exp2_of_product,
    expm1,
    horner,
    log1p,
    log1p_unit,
    normal_tail,
    tanh_slope,
)
from .formula import Curve, Limit, Mask, Number, Requirement, formula
from .instructions import as_stored, at_least, at_most, clip, copysign, finite, fma, ratio, where_rarely

# Rectifiers


def _plain_relu(x: Value, *, max_value: Limit | None, threshold: Number, negative_slope: Number) -> Value:
    u = where(x < threshold, scaled(negative_slope, x - threshold), x)
    return u if max_value is None else at_most(u, max_value)


def _relu_mask(negative_slope: float, max_value: float | None = None, **_: float) -> Mask:
    return Mask(1 + (max_value is not None), negative_slope) if negative_slope else Mask()


@formula(piecewise=True, mask=_relu_mask, plain=_plain_relu, usual={"threshold": 0.0, "negative_slope": 0.0})
def relu(
    x: Value, *, max_value: Limit | None = None, threshold: Number = 0.0, negative_slope: Number = 0.0
) -> Curve:
    """min(u, max_value), where u is x from the threshold up and negative_slope·(x − threshold) below.

    The gradient at the threshold is 1, unless threshold and slope are both 0. It is 0 where u ≥ max_value.

    >>> ga.relu([-2.0, 0.5, 9.0], max_value=6.0)
    array([0. , 0.5, 6. ])
    """
    if max_value is None and known(threshold) == known(negative_slope) == 0:
        return at_least(x, 0), where(x > 0, 1, 0)
    is_flat = negative_slope == 0
    # Holding x at the threshold keeps 0·inf from becoming NaN.
    held = at_least(x, where(is_flat, threshold, -math.inf))
    u = where(x < threshold, negative_slope * (held - threshold), x)
    passes = x >= where(is_flat & (threshold == 0), float(x.machine.info.smallest_subnormal), threshold)
    slope = where(passes, 1, negative_slope)
    if max_value is None:
        return u, slope
    # A leak that underflows to 0 is still below a cap of 0.
    is_below = (u < max_value) | ((x < threshold) & (negative_slope > 0) & (max_value == 0))
    return at_most(u, max_value), where(is_below, slope, 0)


@relu.given_output(
    Requirement(
        "threshold = 0 and negative_slope ≥ 0",
        lambda threshold, negative_slope, **_: threshold == 0 and negative_slope >= 0,
    )
)
def _(y: Value, *, max_value: Limit | None, threshold: Number, negative_slope: Number) -> Value:
    cap = None if max_value is None else as_stored(max_value)
    slope = relu(y, negative_slope=negative_slope)[1]
    return slope if cap is None else where(y >= cap, 0, slope)


@formula(piecewise=True, mask=lambda negative_slope: Mask(1, negative_slope))
def leaky_relu(x: Value, *, negative_slope: Number = 0.01) -> Curve:
    """x from 0 up and negative_slope·x below. The gradient at 0 is 1, unless the slope is 0.

    >>> ga.leaky_relu([-2.0, 3.0])
    array([-0.02,  3.  ])
    """
    return relu(x, negative_slope=negative_slope)


@leaky_relu.given_output(Requirement("negative_slope ≥ 0", lambda negative_slope: negative_slope >= 0))
def _(y: Value, *, negative_slope: Number) -> Value:
    return relu(y, negative_slope=negative_slope)[1]


@formula(piecewise=True, mask=Mask)
def relu6(x: Value) -> Curve:
    """clip(x, 0, 6). The gradient is 0 at 0 and at 6.

    >>> ga.relu6([-2.0, 3.0, 9.0])
    array([0., 3., 6.])
    """
    return hardtanh(x, min_value=0.0, max_value=6.0)


@relu6.given_output()
def _(y: Value) -> Value:
    return relu6(y)[1]


@formula(piecewise=True, mask=lambda cutoff: Mask())
def thresholded_relu(x: Value, *, cutoff: Limit = 0.0) -> Curve:
    """x above the cutoff, else 0. The gradient at the cutoff is 0.

    >>> ga.thresholded_relu([0.5, 1.0, 1.5], cutoff=1.0)
    array([0. , 0. , 1.5])
    """
    return where(x <= cutoff, 0, x), where(x <= cutoff, 0, 1)


@thresholded_relu.given_output(Requirement("cutoff ≥ 0", lambda cutoff: cutoff >= 0))
def _(y: Value, *, cutoff: Limit) -> Value:
    return where(y > 0, 1, 0)


@formula(piecewise=True)
def squared_relu(x: Value) -> Curve:
    """max(x, 0)².

    >>> ga.squared_relu([-2.0, 3.0])
    array([0., 9.])
    """
    positive = at_least(x, 0)
    return positive * positive, 2 * positive


# x times a gate that opens from 0 to 1


def _logistic(e: Value) -> tuple[Value, Value]:
    """σ(t) and 1 − σ(t), from e = exp(−t). For large t, subtracting would lose the second."""
    opened = ratio(1, 1 + e)
    return opened, where(e > 1, 1 - opened, e * opened)


def _logistic_gate(x: Value, e: Value, stretch: Value) -> Curve:
    """x·σ(t), from e = exp(−t) and a finite stretch = x·t′."""
    opened, closed = _logistic(e)
    return where(e == math.inf, 0, ratio(x, 1 + e)), opened * fma(stretch, closed, 1)


# ½(1 + tanh u) cancels in the tail; σ(2u) is the same and does not. 2u = x·(linear + cubic·x²).
_LINEAR = Fraction("1.59576912160573071175978424")  # 2√(2/π)
_CUBIC = Fraction("0.044715") * _LINEAR


def _plain_sigmoid(t: Value) -> Value:
    return 0.5 + 0.5 * elementary.tanh(0.5 * t)


def _plain_gelu(x: Value, *, approximate: str) -> Value:
    if approximate == "none":
        return x * (0.5 * erfc(x * -math.sqrt(0.5)))
    return x * _plain_sigmoid(
        x * (1.702 if approximate == "sigmoid" else float(_LINEAR) + float(_CUBIC) * (x * x))
    )


def _exp_of_cubic(x: Value) -> Value:
    """exp(−2u). Its linear coefficient is in two pieces, since exp would magnify the rounding of one."""
    high, low = elementary.split(-_LINEAR / LN_2, x, pieces=2)
    return exp2_of_product(x, fma(x * x, float(-_CUBIC / LN_2), low) + high, is_held=False)


@formula(plain=_plain_gelu)
def gelu(x: Value, *, approximate: Literal["none", "tanh", "sigmoid"] = "none") -> Curve:
    """x·Φ(x), where Φ is the normal CDF (Hendrycks and Gimpel, 2016).

    "tanh" is ½x(1 + tanh(√(2/π)(x + 0.044715x³))) and "sigmoid" is x·σ(1.702x).

    >>> ga.gelu([-7.0, 1.0])
    array([-8.95868781e-12,  8.41344746e-01])
    """
    if approximate == "sigmoid":
        held = elementary.held(x, -1.702)
        return _logistic_gate(x, exp2_of_product(held, -1.702 * LOG2_E), 1.702 * held)
    if approximate == "tanh":
        held = clip(x, -30, 30)  # where 2u is far past where exp saturates
        stretch = held * fma(held * held, float(3 * _CUBIC), float(_LINEAR))
        return _logistic_gate(x, _exp_of_cubic(held), stretch)
    # 1 + erf cancels in the tail too, so both sides start from the small Φ(−|x|).
    tail, left_slope = normal_tail(x)
    return at_least(x, 0) - tail, where(x < 0, left_slope, 1 - left_slope)


@formula(plain=lambda x, beta: x * _plain_sigmoid(product(beta, x)), usual={"beta": 1.0})
def silu(x: Value, *, beta: Number = 1.0) -> Curve:
    """x·σ(beta·x), also called swish.

    >>> ga.silu([-1.0, 1.0])
    array([-0.26894142,  0.73105858])
    """
    t = elementary.held(x if known(beta) == 1 else beta * finite(x), -1)
    return _logistic_gate(x, exp2_of_product(t, -LOG2_E), t)


@formula(plain=lambda x: x * elementary.tanh(softplus.value(x)))
def mish(x: Value) -> Curve:
    """x·tanh(log(1 + exp(x))) (Misra, 2019).

    >>> ga.mish([-1.0, 1.0])
    array([-0.30340146,  0.86509839])
    """
    floored = at_least(x, elementary.exp_limits(x)[0])
    held = at_most(floored, 21)  # from there the value is x in either precision, and e⁴ still fits float32
    e = exp2_of_product(held, LOG2_E)
    # tanh(log u) = (u² − 1) / (u² + 1)
    excess = fma(e, e, 2 * e)
    total = excess + 2
    cubic = fma(e, fma(e, e + 4, fma(held, 4, 6)), fma(held, 4, 4))
    return floored * ratio(excess, total), where(x >= 21, 1, ratio(e * cubic, total * total))


@formula(piecewise=True)
def hardswish(x: Value) -> Curve:
    """x·clip(x + 3, 0, 6) / 6. The gradient is 0 at −3 and 1 at 3.

    >>> ga.hardswish([-4.0, 1.5, 4.0])
    array([0.   , 1.125, 4.   ])
    """
    below, above = x <= -3, x >= 3
    value = where(below, 0, where(above, x, x * (x + 3) * (1 / 6)))
    return value, where(below, 0, where(above, 1, (x + 1.5) * (1 / 3)))


# S-shaped


@formula(plain=_plain_sigmoid)
def sigmoid(x: Value) -> Curve:
    """1 / (1 + exp(−x)).

    >>> ga.sigmoid([0.0, 2.0])
    array([0.5       , 0.88079708])
    """
    opened, closed = _logistic(exp2_of_product(elementary.held(x, -1), -LOG2_E))
    return opened, opened * closed


@sigmoid.given_output()
def _(y: Value) -> Value:
    return y * (1 - y)


@formula()
def tanh(x: Value) -> Curve:
    """The hyperbolic tangent.

    >>> ga.tanh([0.0, 1.0])
    array([0.        , 0.76159416])
    """
    return elementary.tanh(x), tanh_slope(x)


@tanh.given_output()
def _(y: Value) -> Value:
    return fma(-y, y, 1)


@formula(piecewise=True)
def rectified_tanh(x: Value) -> Curve:
    """max(tanh x, 0). The gradient at 0 is 0.

    >>> ga.rectified_tanh([-1.0, 1.0])
    array([0.        , 0.76159416])
    """
    value, slope = tanh(at_least(x, 0))
    return value, where(x <= 0, 0, slope)


_HEIGHT, _QUARTIC = 1.7159, 1.41645


def _rational_tanh_curvature(x: Value) -> Value:
    """The quotient rule, with the terms that cancel at 0 taken out. Far out, its powers would overflow."""
    u, k = x * (2 / 3), _QUARTIC
    a = abs(u)
    shrink = ratio(1, horner(a, [1, 1, 1, 0, k]))
    bend = horner(a, [-6, 12 * k - 6, -4 * k, -18 * k, 0, -20 * k * k])
    r = ratio(1, u)
    tail = r * abs(r) * (r * r) * (r * r) * (42 / k**2 * (r * r) - 20 / k)
    return _HEIGHT * (2 / 3) ** 2 * where(a > 1e6, tail, (u * shrink) * (bend * shrink) * shrink)


@formula(curvature=_rational_tanh_curvature)
def rational_tanh(x: Value) -> Curve:
    """1.7159·sgn(u)·(1 − 1/(1 + |u| + u² + 1.41645u⁴)), where u = 2x/3.

    >>> ga.rational_tanh([-1.5, 0.0])
    array([-1.32737528,  0.        ])
    """
    # 1 − 1/(1 + p) cancels near 0; p/(1 + p) does not. Here p is scaled to start as |x|.
    height, square, fourth = _HEIGHT, 2 / 3, _QUARTIC * (2 / 3) ** 3
    a = abs(x)
    p = fma(a * a, fma(a * a, fourth, square), a)
    rise = fma(a, fma(a * a, 4 * fourth, 2 * square), 1)
    denominator = fma(p, 1 / height, 1.5 / height)
    shrink, is_far = ratio(1, denominator), p > float(x.machine.info.max) / 4
    value = copysign(where(is_far, height, ratio(p, denominator)), x)
    return value, where(is_far, 0, rise * shrink * (shrink * (1.5 / height)))


@formula()
def softsign(x: Value) -> Curve:
    """x / (1 + |x|).

    >>> ga.softsign([-1.0, 3.0])
    array([-0.5 ,  0.75])
    """
    held, shrink = clip(x, -(2.0**60), 2.0**60), ratio(1, 1 + abs(x))
    return ratio(held, 1 + abs(held)), shrink * shrink


@formula(
    piecewise=True,
    requires=Requirement("slope ≥ 1e-37", lambda slope, offset: slope >= 1e-37),
    constants=lambda slope, offset: {"_low": -offset / slope, "_high": (1 - offset) / slope},
)
def hardsigmoid(x: Value, *, slope: Number = 1 / 6, offset: Number = 0.5, _low: Limit, _high: Limit) -> Curve:
    """clip(slope·x + offset, 0, 1). The gradient is 0 at both kinks.

    >>> ga.hardsigmoid([-4.0, 1.5, 4.0])
    array([0.  , 0.75, 1.  ])
    """
    return clip(slope * x + offset, 0, 1), where((x > _low) & (x < _high), slope, 0)


@formula(
    piecewise=True,
    requires=Requirement("min_value ≤ max_value", lambda min_value, max_value: min_value <= max_value),
)
def hardtanh(x: Value, *, min_value: Limit = -1.0, max_value: Limit = 1.0) -> Curve:
    """clip(x, min_value, max_value). The gradient is 0 at both kinks.

    >>> ga.hardtanh([-2.0, 0.5, 2.0])
    array([-1. ,  0.5,  1. ])
    """
    return clip(x, min_value, max_value), where((x > min_value) & (x < max_value), 1, 0)


# Linear on one side, exponential on the other


def _plain_softplus(x: Value, *, beta: Real) -> Value:
    """With its partial derivatives spelt out, since those of any one expression cancel at 0 or in a tail."""
    t = beta * x
    a = where(t > 0, t, -t)
    entropy = product(a, sigmoid.value(-a)) + log1p(exp(-a))
    return with_partials(log1p(exp(t)) / beta, x, beta, sigmoid.value(t), -entropy / beta / beta)


@formula(requires=Requirement("|beta| ≥ 1e-37", lambda beta: abs(beta) >= 1e-37), plain=_plain_softplus)
def softplus(x: Value, *, beta: Number = 1.0) -> Curve:
    """log(1 + exp(beta·x)) / beta, with no cut-over to x.

    >>> ga.softplus([0.0, 50.0])
    array([ 0.69314718, 50.        ])
    """
    t = beta * x
    e = decay(abs(t))
    return fma(log1p_unit(e), 1 / beta, where(t > 0, x, 0)), ratio(where(t > 0, 1, e), 1 + e)


@formula()
def log_sigmoid(x: Value) -> Curve:
    """log σ(x).

    >>> ga.log_sigmoid([-50.0, 0.0])
    array([-50.        ,  -0.69314718])
    """
    return softplus(x, beta=-1.0)


@formula(plain=lambda x, alpha: where(x > 0, x, alpha * expm1(x)))
def elu(x: Value, *, alpha: Number = 1.0) -> Curve:
    """x above 0, else alpha·(exp(x) − 1). The gradient at 0 is alpha.

    >>> ga.elu([-1.0, 2.0])
    array([-0.63212056,  2.        ])
    """
    return where(x > 0, x, alpha * expm1(x)), where(x > 0, 1, alpha * decay(abs(x)))


@elu.given_output(Requirement("alpha > 0", lambda alpha: alpha > 0))
def _(y: Value, *, alpha: Number) -> Value:
    return where(y > 0, 1, at_least(y + alpha, 0))


@formula()
def selu(x: Value, *, alpha: Number = 1.6732632423543772, scale: Number = 1.0507009873554805) -> Curve:
    """scale·elu(x, alpha) (Klambauer et al., 2017). The gradient at 0 is scale·alpha.

    >>> ga.selu([-1.0, 2.0])
    array([-1.11133074,  2.10140197])
    """
    value, slope = elu(x, alpha=scale * alpha)
    return where(x > 0, scale * x, value), where(x > 0, scale, slope)


@selu.given_output(Requirement("alpha > 0 and scale > 0", lambda alpha, scale: alpha > 0 and scale > 0))
def _(y: Value, *, alpha: Number, scale: Number) -> Value:
    return where(y > 0, scale, at_least(y + scale * alpha, 0))


@formula(
    requires=Requirement("|alpha| ≥ 1e-37", lambda alpha: abs(alpha) >= 1e-37),
    plain=lambda x, alpha: where(x > 0, x, alpha * expm1(x / alpha)),
)
def celu(x: Value, *, alpha: Number = 1.0) -> Curve:
    """x above 0, else alpha·(exp(x / alpha) − 1).

    >>> ga.celu([-1.0, 2.0], alpha=2.0)
    array([-0.78693868,  2.        ])
    """
    t = at_most(x, 0) * ratio(1, alpha)
    # With a negative alpha, exp(t) can overflow where the product does not.
    value = where_rarely(t > 80, alpha * exp(0.5 * t) * exp(0.5 * t), alpha * expm1(t))
    return where(x > 0, x, value), exp(t)


# Shrinkage and plain powers

_NOT_NEGATIVE = Requirement("lambd ≥ 0", lambda lambd: lambd >= 0)


@formula(piecewise=True, requires=_NOT_NEGATIVE)
def hardshrink(x: Value, *, lambd: Number = 0.5) -> Curve:
    """x where |x| > lambd, else 0. The gradient is 0 at ±lambd.

    >>> ga.hardshrink([-1.0, 0.5, 1.0])
    array([-1.,  0.,  1.])
    """
    return where(abs(x) <= lambd, 0, x), where(abs(x) <= lambd, 0, 1)


@formula(piecewise=True, requires=_NOT_NEGATIVE)
def softshrink(x: Value, *, lambd: Number = 0.5) -> Curve:
    """x moved towards 0 by lambd, stopping at 0. The gradient is 0 at ±lambd.

    >>> ga.softshrink([-1.0, 0.5, 1.0])
    array([-0.5,  0. ,  0.5])
    """
    return x - clip(x, -lambd, lambd), hardshrink(x, lambd=lambd)[1]


@formula(curvature=lambda x: 6 * x)
def cube(x: Value) -> Curve:
    """x³.

    >>> ga.cube([-2.0, 3.0])
    array([-8., 27.])
    """
    # Rounding twice could overflow where x³ just fits.
    far = 2.0 ** (x.machine.info.maxexp // 3 + 1)
    held = clip(x, -far, far)
    square = held * held
    return fma(square, held, fma(held, held, -square) * held), fma(2 * x, x, x * x)


@formula(piecewise=True)
def identity(x: Value) -> Curve:
    """x.

    >>> ga.identity([-2.0, 3.0])
    array([-2.,  3.])
    """
    return x, x.builder.lift(1)
