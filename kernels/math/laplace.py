"""The Laplace activation, which `gpuact.get` knows by name."""

from __future__ import annotations

import math

from ..graph.values import Value, where
from . import coefficients
from .elementary import LOG2_E, erfc, exp2_of_product, polynomial
from .formula import Curve, formula
from .instructions import clip, fma

_MEAN, _DEVIATION = 0.707107, 0.282095
_SLOPE_AT_ZERO = math.exp(-0.5 * (_MEAN / _DEVIATION) ** 2) / (_DEVIATION * math.sqrt(2 * math.pi))


def _plain_laplace(x: Value) -> Value:
    rate = math.sqrt(0.5) / _DEVIATION
    return 0.5 * erfc(fma(x, -rate, rate * _MEAN))


@formula(plain=_plain_laplace)
def laplace(x: Value) -> Curve:
    """Φ((x − 0.707107) / 0.282095), where Φ is the normal CDF (Ma et al., 2022).

    >>> ga.get("laplace")([0.707107])
    array([0.5])
    """
    # Near 0, Φ would magnify the rounding of x − 0.707107 sixfold, so both results start from x = 0.
    near, held, rate = coefficients.LAPLACE_NEAR, clip(x, -100, 100), LOG2_E / _DEVIATION**2
    growth = exp2_of_product(x, polynomial(x, coefficients.LAPLACE_LOG2))
    value = where(abs(x) < near, coefficients.LAPLACE_AT_ZERO * growth, _plain_laplace(x))
    return value, _SLOPE_AT_ZERO * exp2_of_product(held, fma(held, -rate / 2, rate * _MEAN), is_held=False)
