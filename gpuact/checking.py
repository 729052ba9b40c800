"""Measures an activation's error, and finds the inputs where it breaks."""

from __future__ import annotations

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy import ndarray

from gpuact.ops.aliases import as_activation
from gpuact.ops.custom import UserOp, from_functions
from gpuact.ops.gradient import Gradient, grad
from gpuact.ops.op import Activation, Op

BUILT_IN_BOUNDS = (4, 8, 64)
FORMULA_BOUNDS = (32, 64)
"""In units, for each order of derivative. The last holds for all higher orders too.

A user's formula rounds at every step, where a built-in one is arranged not to.
"""

_OUT_OF_REACH = 2.0**64
"""A number whose square overflows float32. A network that gets there has diverged already."""

_EPSILON, _NEGLIGIBLE = 2.0**-24, 2.0**-100
_NUDGES = (-4, 4, 2.0**-16)
"""In roundings of x. The wide ones reach a jump that rounding moved; the fine one resolves a fast wave."""
_STRETCHES = 2.0 ** -np.arange(1, 24, 2)
"""Relative distances from x, at which to look for the sides of a dip."""

_HEADINGS = ("dtype", "pass", "worst error", "allowed", "at x", "NaN at", "inf at", "verdict")
_RANGES_SHOWN = 2

Ranges = tuple[tuple[float, float], ...]


class Measurement(NamedTuple):
    """One direction in one dtype."""

    dtype: str
    direction: str
    error: float
    """The worst: in units for float32, else in 16-bit ULPs beyond the float32 bound."""
    bound: int
    worst_input: float
    nan_inputs: Ranges
    inf_inputs: Ranges
    """Only where the true value fits."""
    breaks: bool
    """Whether any such NaN or inf is harmful."""

    @property
    def ok(self) -> bool:
        return self.error <= self.bound and not self.breaks

    def cells(self) -> tuple[str, ...]:
        return (
            self.dtype,
            self.direction,
            f"{self.error:.3g} {'units' if self.dtype == 'float32' else 'ULP'}",
            str(self.bound),
            f"{self.worst_input:.6g}" if self.error else "-",
            _describe(self.nan_inputs),
            _describe(self.inf_inputs),
            "ok" if self.ok else "FAILED",
        )


@dataclass(frozen=True)
class Report:
    """What `check` found. It shows as a table in a terminal and in a notebook."""

    op: Activation
    measurements: tuple[Measurement, ...]

    @property
    def ok(self) -> bool:
        """Whether every error is within its bound, with no harmful NaN or inf."""
        return all(measurement.ok for measurement in self.measurements)

    def _title(self) -> str:
        return f"{self.op}: {'ok' if self.ok else 'FAILED'}"

    def _rows(self) -> list[tuple[str, ...]]:
        return [_HEADINGS, *(measurement.cells() for measurement in self.measurements)]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        head, *body = ("".join(f"<td>{cell}</td>" for cell in row) for row in self._rows())
        rows = "".join(f"<tr>{row}</tr>" for row in (head.replace("td>", "th>"), *body))
        return f"<table><caption>{html.escape(self._title())}</caption>{rows}</table>"


def check(op: Activation | str) -> Report:
    """Measure the error of `op` and of its derivative on the CPU, and find where a NaN or inf appears.

    It tries float32 inputs from the whole finite range, and every finite 16-bit input, against the same
    formula in float64. A hand-written derivative is held to the derived one.

    A unit is one float32 ULP of the result, or the effect of rounding x where that is more. Built-in ops
    are allowed 4 forward, 8 backward and 64 for higher derivatives; your own, 32 and 64. A 16-bit type adds
    one ULP of its own.

    Two things do no harm, and pass in a formula or from the third derivative on. Where the curve dips to
    zero, its error is measured against its size on both sides. And where the true value is over 2⁶⁴, a NaN
    or inf is listed but does not fail.

    >>> ga.check(ga.gelu).ok
    True
    >>> ga.check(ga.activation(lambda x: np.log(1 + np.exp(x)))).ok
    False
    """
    op = as_activation("op", op)
    with np.errstate(all="ignore"):
        rounded = op.bind(**{k: float(np.float32(v)) for k, v in op.params.items() if isinstance(v, float)})
        reference, order, is_formula = _reference(rounded)
        bounds, measurements = FORMULA_BOUNDS if is_formula else BUILT_IN_BOUNDS, []
        for x in _inputs():
            for n, direction in enumerate(("forward", "backward"), order):
                bound, is_strict = bounds[min(n, len(bounds) - 1)], not is_formula and n < len(bounds)
                measurements.append(_measure(x, direction, bound, is_strict, op, reference))
    return Report(op, tuple(measurements))


def _reference(op: Op) -> tuple[Op, int, bool]:
    """`op` with no hand-written derivative, how often `grad` went into it, and whether it is a user's."""
    if isinstance(op.declaration, Gradient):
        base, order, is_formula = _reference(op.declaration.op)
        return grad(base).bind(**op.params), order + 1, is_formula
    if isinstance(op, UserOp):
        return from_functions(op.declaration.functions[:1]).bind(**op.params), 0, True
    return op, 0, False


def _curve(op: Op, direction: str) -> Callable[[ndarray], ndarray]:
    return op if direction == "forward" else lambda x: op.backward(x, np.ones_like(x))


def _inputs() -> list[ndarray]:
    """Sorted finite inputs in each dtype. The float32 ones include the others, where kinks tend to lie."""
    patterns = np.arange(2**16, dtype=np.uint16)
    short = [patterns.view(dtype) for dtype in (np.float16, ml_dtypes.bfloat16)]
    random, largest = np.random.default_rng(0), np.finfo(np.float32).max
    anywhere = random.integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    near_zero = [random.normal(0, spread, 2**16) for spread in (1, 4, 40)]
    single = np.concatenate([anywhere, *near_zero, *short, [-largest, largest]], dtype=np.float32)
    return [np.unique(x[np.isfinite(x)].astype(np.float32)).astype(x.dtype) for x in (single, *short)]


def _measure(x: ndarray, direction: str, bound: int, is_strict: bool, op: Op, reference: Op) -> Measurement:
    dtype, got, curve = x.dtype, _curve(op, direction)(x).astype(np.float64), _curve(reference, direction)
    x = x.astype(np.float64) + 0.0  # which turns −0 into 0
    exact = curve(x)
    unit = np.fmax(_ulp(exact, np.dtype(np.float32)), _effect_of_rounding(x, exact, curve))
    error = abs(got - exact)
    error[np.maximum(abs(exact), error) <= _NEGLIGIBLE] = 0
    if not is_strict:
        is_doubtful = error > unit
        unit[is_doubtful] = np.fmax(unit[is_doubtful], _EPSILON * _size_on_both_sides(x[is_doubtful], curve))
    if dtype == np.float32:
        error /= unit
    else:
        error, bound = np.maximum(error - bound * unit, 0) / _ulp(exact, dtype), 1
    error[~np.isfinite(error)] = 0  # the ranges report these
    worst, size = error.argmax(), _size(x, exact)
    is_nan, is_inf = np.isnan(got), np.isinf(got) & (size <= float(ml_dtypes.finfo(dtype).max))
    matters = is_strict | ~(np.fmax(size, _size(x, reference(x))) > _OUT_OF_REACH)
    found = _ranges(x, is_nan), _ranges(x, is_inf), bool(((is_nan | is_inf) & matters).any())
    return Measurement(dtype.name, direction, float(error[worst]), bound, float(x[worst]), *found)


def _ulp(y: ndarray, dtype: np.dtype) -> ndarray:
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(abs(y), float(info.smallest_normal)))
    return np.ldexp(float(info.eps), exponent - 1)


def _effect_of_rounding(x: ndarray, y: ndarray, curve: Callable[[ndarray], ndarray]) -> ndarray:
    """ε·|x·f′(x)|, from secants. Unlike f′ they see a jump, where either side is a fair answer."""
    rounding = _EPSILON * np.maximum(abs(x), np.finfo(np.float32).smallest_normal)
    return np.fmax.reduce([abs((curve(x + nudge * rounding) - y) / nudge) for nudge in _NUDGES])


def _size_on_both_sides(x: ndarray, curve: Callable[[ndarray], ndarray]) -> ndarray:
    """More than the size at x only in a dip: never in a tail, and never on the way to a zero at 0."""
    return np.fmax.reduce([np.minimum(abs(curve(x - s * x)), abs(curve(x + s * x))) for s in _STRETCHES])


def _size(x: ndarray, exact: ndarray) -> ndarray:
    """Where float64 breaks too, the nearest values that it could compute decide."""
    known = np.isfinite(exact)
    return np.interp(x, x[known], abs(exact[known])) if known.any() else abs(exact)


def _ranges(x: ndarray, is_chosen: ndarray) -> Ranges:
    """The first and last input of each run of chosen ones."""
    edges = np.flatnonzero(np.diff(is_chosen, prepend=False, append=False)).reshape(-1, 2)
    return tuple((float(x[start]), float(x[stop - 1])) for start, stop in edges)


def _describe(ranges: Ranges) -> str:
    shown = [f"{a:.4g}" if a == b else f"[{a:.4g}, {b:.4g}]" for a, b in ranges[:_RANGES_SHOWN]]
    more = f" and {len(ranges) - len(shown)} more" if len(ranges) > len(shown) else ""
    return ", ".join(shown) + more or "-"
