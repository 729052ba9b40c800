"""The error bound: its unit, the inputs that test it, and the exact values there."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.arrays import HALF_DTYPES, cast, compute_type, epsilon, wide
from tests.definitions import mp

BOUNDS = {"forward": 4, "backward": 8}
NEGLIGIBLE = {np.float32: 2.0**-100, np.float64: 2.0**-960}
SWEEP_SIZES = {np.float32: 1 << 17, np.float64: 1 << 12}


def ulp(magnitude, dtype):
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.clip(magnitude, float(info.smallest_normal), float(info.max)))
    return np.ldexp(epsilon(dtype), exponent - 1)


@dataclass(frozen=True)
class Exact:
    """A function g at some inputs. `value + residue` is g(x), and `sensitivity` is ε·|x·g′(x)|."""

    value: np.ndarray
    residue: np.ndarray
    sensitivity: np.ndarray

    @classmethod
    def split(cls, value, sensitivity):
        leading = wide(value)
        residue = wide(value - np.nan_to_num(leading))
        return cls(leading, np.where(np.isfinite(leading), residue, 0), np.abs(wide(sensitivity)))

    @np.errstate(all="ignore")
    def units(self, got):
        """The error of each element, less what is allowed on top of the bound. NaN is infinitely wrong."""
        compute = compute_type(got.dtype)
        # A value that has rounded up to a power of two has the ULP of the numbers below it.
        rounded_up = np.sign(self.residue) * np.sign(self.value) < 0
        magnitude = np.abs(np.where(rounded_up, np.nextafter(self.value, 0), self.value))
        error = np.abs(wide(got) - self.value - self.residue)
        if got.dtype in HALF_DTYPES:
            error = np.maximum(error - ulp(magnitude, got.dtype), 0)
        units = error / np.maximum(ulp(magnitude, compute), self.sensitivity)
        negligible = (magnitude < NEGLIGIBLE[compute]) & (error <= NEGLIGIBLE[compute])
        overflows = np.isinf(wide(got)) & (got == cast(self.value, got.dtype))
        return np.where(negligible | overflows, 0, np.where(np.isnan(units), np.inf, units))


@np.errstate(all="ignore")
def exact(row, x, use_mpmath):
    """The row's f and f′ at x, by direction. Away from kinks only: f″ is a difference quotient."""
    half_epsilon = epsilon(compute_type(x.dtype)) / 2
    points, step = wide(x), 2.0**-30
    if use_mpmath:
        points, step = np.frompyfunc(mp.mpf, 1, 1)(points), mp.mpf(2) ** -70
    value, slope = row.evaluate(points, x.dtype)
    _, nearby_slope = row.evaluate(points * (1 + step), x.dtype)
    return {
        "forward": Exact.split(value, half_epsilon * points * slope),
        "backward": Exact.split(slope, half_epsilon * (nearby_slope - slope) / step),
    }


def landmarks(dtype):
    """Where implementations of exp, log, tanh and erfc branch, saturate, overflow or underflow."""
    info = np.finfo(dtype)
    extremes = wide([info.max, info.smallest_normal, info.smallest_subnormal, info.eps, NEGLIGIBLE[dtype]])
    exponents = np.abs(np.log(extremes))
    powers = [extremes**power for power in (1, 1 / 2, 1 / 3, 1 / 4)]
    exp_of = [exponents, exponents / 2, exponents / 1.702, np.sqrt(2 * exponents), np.cbrt(14 * exponents)]
    return np.concatenate([*powers, *exp_of, np.log(2) / 2 * np.arange(1, 8), np.arange(0, 8.5, 0.5)])


@np.errstate(all="ignore")
def sweep(dtype, size):
    """About `size` seeded values: all over the range, densely where activations bend, and at landmarks."""
    rng, info, share = np.random.default_rng(0), np.finfo(dtype), size // 8
    marks = landmarks(dtype)
    magnitudes = [
        2 ** rng.uniform(info.minexp - info.nmant, info.maxexp, share),
        2 ** rng.uniform(-info.nmant - 4, info.nmant + 4, share),
        *(rng.uniform(0, end, share) for end in (1, 4, 10, 40, 1.2 * np.log(info.max))),
        rng.choice(marks, share) * (1 + rng.normal(size=share) * 2 ** rng.uniform(-info.nmant, -4, share)),
    ]
    scattered = np.concatenate(magnitudes) * rng.choice([-1, 1], 8 * share)
    return cast(np.concatenate([scattered, marks, -marks]), dtype)


def inputs(row, dtype):
    """Every finite 16-bit value, or a sweep and the neighbours of the kinks. Kinks have their own test."""
    kinks = cast(list(row.kinks), compute_type(dtype))
    if dtype in HALF_DTYPES:
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    else:
        beside_kinks = [np.nextafter(kinks, side) for side in (-np.inf, np.inf)]
        x = np.concatenate([sweep(dtype, SWEEP_SIZES[dtype]), *beside_kinks])
    return x[np.isfinite(wide(x)) & ~np.isin(wide(x), kinks)]


@functools.lru_cache(maxsize=8)
def cases(row, dtype):
    """Inputs and exact values. Only float64 needs mpmath: float64 is exact enough to judge the others."""
    x = inputs(row, dtype)
    return x, exact(row, x, use_mpmath=dtype == np.float64)


def assert_within_bound(direction, row, x, got, want):
    assert got.dtype == x.dtype
    units = want[direction].units(got)
    worst = units.argmax()
    assert units[worst] <= BOUNDS[direction], (
        f"{row} {direction} in {x.dtype} is off by {units[worst]:.3g} units at x = {float(x[worst])!r}: "
        f"{float(got[worst])!r}, not {want[direction].value[worst]}"
    )


def assert_accurate(backend, row, dtype):
    x, want = cases(row, dtype)
    assert_within_bound("forward", row, x, backend.call(row.op, x), want)
    assert_within_bound("backward", row, x, backend.call(row.op.backward, x, np.ones_like(x)), want)
