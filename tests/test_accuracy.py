"""Every op is within 4 units forward and 8 backward, in every dtype."""

from dataclasses import replace

import numpy as np
import pytest

import gpuact as ga
from tests.accuracy import assert_accurate
from tests.arrays import DTYPES
from tests.op_table import ROWS, row_of


# One list of pairs keeps the two backends of a case together, so that they share its exact values.
@pytest.mark.parametrize(
    ("row", "dtype"), [pytest.param(r, d, id=f"{r}-{d.__name__}") for r in ROWS for d in DTYPES]
)
def test_error_is_within_the_bound(backend, row, dtype):
    assert_accurate(backend, row, dtype)


@pytest.mark.parametrize("value", [1e-3, 0.07, 20.0, 1e3])
@pytest.mark.parametrize(
    ("op", "name"),
    [(ga.silu, "beta"), (ga.softplus, "beta"), (ga.elu, "alpha"), (ga.celu, "alpha"), (ga.selu, "scale")],
    ids=str,
)
def test_the_bound_holds_for_small_and_large_parameters(backend, op, name, value):
    assert_accurate(backend, replace(row_of(op), bound={name: value}), np.float32)
