"""The error of float32 results against float64 ones, in the units that gpuact's bound is stated in.

The measure is written with ufuncs alone. Numba fuses it into one SIMD loop, and CuPy runs it as it stands.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from benchmarks.vocabulary import Array

BLOCK = 2**16  # the most elements in one CPU pass
INFINITE = 2.0**1000  # stands for infinity, which could not be multiplied by zero
NEGLIGIBLE, SMALLEST_NORMAL, OVERFLOW = 2.0**-100, 2.0**-126, 2.0**128 * (1 - 2.0**-25)


class Worst(NamedTuple):
    error: float = 0.0
    input: float = 0.0
    non_finite: int = 0  # results that are NaN or infinite and should not be

    def __or__(self, other: "Worst") -> "Worst":
        worst = other if other.error > self.error else self
        return worst._replace(non_finite=self.non_finite + other.non_finite)


@register_jitable
def _units(got: Array, exact: Array, sensitivity: Array) -> Array:
    """One unit is an ULP of `exact`, or the effect of rounding x where that is more: ε·|x·f′(x)|."""
    error, size = np.abs(got - exact), np.abs(exact)
    scaled = np.maximum(size, SMALLEST_NORMAL) * (2.0**52 + 1)
    binade = scaled - scaled * (1 - 2.0**-53)  # the power of two at or below, by Rump's trick
    unit = np.maximum(2 * binade, np.abs(sensitivity)) * 2.0**-24
    underflows = (size < NEGLIGIBLE) & (error <= NEGLIGIBLE)
    overflows = (size >= OVERFLOW) & (got * exact == math.inf)
    return np.fmin(error / unit, INFINITE) * ~(underflows | overflows)


@numba.njit(error_model="numpy")
def _scan(got: np.ndarray, exact: np.ndarray, sensitivity: np.ndarray) -> tuple[float, int, int]:
    worst = non_finite = 0
    for i in range(got.size):
        error = _units(np.float64(got[i]), exact[i], sensitivity[i])
        non_finite += error == INFINITE
        # An integer maximum vectorises, and finds the index too when that is kept in the low bits.
        worst = max(worst, np.float64(error).view(np.int64) & -BLOCK | i)
    return np.int64(worst & -BLOCK).view(np.float64), worst % BLOCK, non_finite


def worst_error(x: Array, got: Array, exact: Array, sensitivity: Array) -> Worst:
    if isinstance(got, np.ndarray):
        error, index, non_finite = _scan(got, exact, sensitivity)
    else:
        errors = _units(got, exact, sensitivity)
        error, index, non_finite = errors.max(), errors.argmax(), (errors == INFINITE).sum()
    return Worst(math.inf if non_finite else float(error), float(x[index]), int(non_finite))
