"""Kinks, infinities, NaN, and the inputs that other libraries are known to get wrong."""

import contextlib

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests.arrays import (
    DTYPES,
    assert_close,
    assert_equal,
    assert_identical,
    cast,
    compute_type,
    each_dtype,
    normal,
    wide,
)
from tests.op_table import ROWS, each_row


def representable_kinks(row, dtype):
    """A kink at 0.1 is at the compute type's 0.1, which no 16-bit input meets."""
    return {x: slope for x, slope in row.kinks.items() if wide(cast(x, dtype)) == compute_type(dtype)(x)}


@pytest.mark.parametrize(
    ("row", "dtype"),
    [pytest.param(r, d, id=f"{r}-{d.__name__}") for r in ROWS for d in DTYPES if representable_kinks(r, d)],
)
def test_kinks(backend, row, dtype):
    kinks = representable_kinks(row, dtype)
    x = cast([*kinks, *(-0.0 if x == 0 else x for x in kinks)], dtype)
    assert_close(backend.call(row.op, x), row.evaluate(wide(x), dtype)[0], dtype, scale=1)
    assert_close(backend.call(row.op.backward, x, np.ones_like(x)), 2 * [*kinks.values()], dtype, scale=0)


@each_dtype
@each_row
def test_infinities_give_the_limits_and_nan_gives_nan(backend, row, dtype):
    x = cast([-inf, inf, nan, -nan], dtype)
    y, dx = backend.call(row.op, x), backend.call(row.op.backward, x, np.ones_like(x))
    assert_close(y, [*row.limits, nan, nan], dtype, scale=0)
    assert_close(dx, [*row.slope_limits, nan, nan], dtype, scale=0)


@each_row
def test_backward_multiplies_by_dy(backend, row):
    x, dy = normal(100), normal(100, seed=1)
    assert_close(backend.call(row.op.backward, x, dy), row.evaluate(wide(x))[1] * dy, np.float32)


@each_dtype
@pytest.mark.parametrize(
    ("op", "dead"),
    [
        (ga.relu, [-1, 0]),
        (ga.relu6, [-1, 7]),
        (ga.relu.bind(max_value=2.0, negative_slope=0.5), [2, 3]),
        (ga.thresholded_relu.bind(cutoff=1.0), [0.5, 1]),
    ],
    ids=str,
)
def test_a_dead_relu_stops_an_infinite_gradient(backend, op, dead, dtype):
    assert_equal(backend.call(op.backward, cast(dead, dtype), cast([inf, -inf], dtype)), [0, 0])


@each_dtype
@pytest.mark.parametrize("op", [ga.relu, ga.leaky_relu, ga.relu6, ga.thresholded_relu], ids=str)
def test_a_relu_passes_even_subnormals_through_exactly(backend, op, dtype):
    smallest = np.arange(1, 2000, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)
    x = np.concatenate([smallest, cast(np.linspace(0.1, 5.9, 500), dtype)])
    assert_identical(backend.call(op, x), x)


@pytest.mark.parametrize(
    ("op", "params"),
    [(ga.softplus, {"beta": 1e60}), (ga.silu, {"beta": 1e60}), (ga.celu, {"alpha": 1e-60})],
    ids=str,
)
def test_a_parameter_beyond_float32_is_refused_or_gives_no_nan(op, params):
    with contextlib.suppress(ValueError):
        assert np.isfinite(op(np.float32([-1, 0, 1]), **params)).all()


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        pytest.param(ga.gelu, [-5.25, -7], [-3.9926043e-7, -8.9586878e-12], id="1 + erf cancels"),
        pytest.param(ga.gelu, [-2.75, 1], [-0.0081943489, 0.84134475], id="the default gelu is exact"),
        pytest.param(
            ga.gelu.bind(approximate="tanh"),
            [1.0003, 0.10002],
            [0.84151694, 0.053994341],
            id="no 16-bit table",
        ),
        pytest.param(ga.sigmoid, [-17.5, -19], [2.5109991e-8, 5.6027964e-9], id="sigmoid stays positive"),
    ],
)
def test_known_values(backend, op, x, want):
    np.testing.assert_allclose(backend.call(op, np.float32(x)), want, rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        pytest.param(ga.gelu.bind(approximate="tanh"), np.float16([300, -300]), [1, 0], id="x**3 overflows"),
        pytest.param(
            ga.gelu.bind(approximate="sigmoid"), np.float32([27, 60]), [1, 1], id="exp**2 overflows"
        ),
        pytest.param(ga.sigmoid, np.float32([18, -18]), [1.5229979e-8] * 2, id="y(1 - y) cancels"),
        pytest.param(ga.elu, np.float32([-20, -15]), [2.0611536e-9, 3.0590232e-7], id="y + 1 cancels"),
        pytest.param(
            ga.leaky_relu.bind(negative_slope=0.25), np.float32([0, -0.0]), [1, 1], id="either zero"
        ),
    ],
)
def test_known_gradients(backend, op, x, want):
    np.testing.assert_allclose(backend.call(op.backward, x, np.ones_like(x)), want, rtol=1e-5)
