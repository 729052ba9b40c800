"""Making arrays and comparing them."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16

HALF_DTYPES = [np.float16, bfloat16]
DTYPES = [*HALF_DTYPES, np.float32, np.float64]

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_half_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES)


def compute_type(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def cast(values, dtype):
    """`values` as an array of `dtype`, with no warning about overflow or signalling NaNs."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def wide(values):
    return cast(values, np.float64)


def normal(shape, dtype=np.float32, seed=0):
    """Seeded values, spread widely enough to meet each activation's kinks and tails."""
    return cast(3 * np.random.default_rng(seed).standard_normal(shape), dtype)


def normals(*shapes, dtype=np.float32):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def there_and_back(op, *inputs):
    y, pullback = op.vjp(*inputs)
    return y, *as_tuple(pullback(y))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_identical(got, want):
    """Equal dtypes, shapes and bits, for two arrays or two tuples of them."""
    for a, b in zip(as_tuple(got), as_tuple(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def assert_equal(got, want):
    """Equal values: NaN matches NaN, and the sign of a zero is free."""
    np.testing.assert_array_equal(wide(got), wide(want))


def assert_close(got, want, dtype, scale=None):
    """`got` is `want` computed with a few roundings of numbers as large as `scale`, then stored as `dtype`.

    This is for compositions. A lone activation is held to the bound in `tests.accuracy`.
    """
    want = wide(want)
    assert (got.dtype, got.shape) == (dtype, want.shape)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0) if scale is None else scale
    slack = 16 * epsilon(compute_type(dtype)) * scale + float(ml_dtypes.finfo(dtype).smallest_subnormal)
    close = np.isclose(wide(got), want, rtol=epsilon(dtype), atol=slack, equal_nan=True)
    assert close.all(), f"{(~close).sum()} of {close.size} differ: {got[~close][:4]}, not {want[~close][:4]}"


def peak_bytes(call):
    """The most host memory that `call` holds at once, after a first call has compiled its kernels."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
