"""The way back after an in-place forward."""

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import assert_close, assert_equal, cast, compute_type, each_dtype, epsilon, normal, wide
from tests.op_table import ROWS, row_of


def output_is_enough(row):
    params = row.params
    if row.name in ("relu", "leaky_relu"):
        return params.get("threshold", 0) == 0 and params["negative_slope"] >= 0
    if row.name == "thresholded_relu":
        return params["cutoff"] >= 0
    return row.name in ("relu6", "elu", "selu", "sigmoid", "tanh")


def assert_as_accurate_as_y_allows(backend, row, dtype):
    x = cast([*normal(200), *row.kinks, -np.inf, np.inf], dtype)
    dy = normal(x.shape, dtype, seed=1)
    dx = backend.get(row.op.backward_from_output(row.op.inplace(backend.put(x)), backend.put(dy)))
    rounding_of_y = epsilon(dtype) / epsilon(compute_type(dtype)) / 4
    assert_close(dx, row.evaluate(wide(x), dtype)[1] * wide(dy), dtype, scale=rounding_of_y * abs(wide(dy)))


@pytest.mark.parametrize("row", list(filter(output_is_enough, ROWS)), ids=str)
def test_matches_the_derivative_and_keeps_nan(backend, row):
    assert_as_accurate_as_y_allows(backend, row, np.float32)
    assert_equal(backend.call(row.op.backward_from_output, np.float32([np.nan]), np.float32([1])), [np.nan])


@each_dtype
def test_every_dtype(backend, dtype):
    assert_as_accurate_as_y_allows(backend, row_of(ga.tanh), dtype)


@each_dtype
@pytest.mark.parametrize("cap", [0.1, 0.7])  # each dtype rounds one of them down
def test_the_cap_is_rounded_as_the_output_was(backend, cap, dtype):
    op = ga.relu.bind(max_value=cap)
    y = backend.call(op, cast([0.05, 3], dtype))
    assert_equal(backend.call(op.backward_from_output, y, np.ones_like(y)), [1, 0])


@pytest.mark.parametrize(
    "op",
    [
        *(row.op for row in ROWS if not output_is_enough(row)),
        ga.leaky_relu.bind(negative_slope=-0.1),
        ga.elu.bind(alpha=-1.0),
        ga.selu.bind(alpha=-1.0),
    ],
    ids=str,
)
def test_is_refused_where_the_output_is_not_enough(op):
    with pytest.raises(ValueError, match=op.name):
        op.backward_from_output(normal(3), normal(3))
