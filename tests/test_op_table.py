"""The table is complete, and the yardstick that the other tests rely on is true."""

import numpy as np
import pytest

import gpuact as ga
from tests.accuracy import exact, inputs
from tests.arrays import bfloat16, cast, wide
from tests.definitions import mp
from tests.op_table import ROWS, each_row, row_of


def test_every_activation_has_a_row_with_its_defaults():
    assert {row.name for row in ROWS if not row.bound} == set(ga.activations)


@each_row
def test_slope_is_the_derivative_of_the_value(row):
    x = np.array([mp.mpf(x) for x in (-6.1, -2.2, -0.9, -0.2, 0.05, 0.6, 1.9, 4.4, 7.7)])
    step = mp.mpf(2) ** -40
    quotient = (row.evaluate(x + step)[0] - row.evaluate(x - step)[0]) / (2 * step)
    np.testing.assert_allclose(wide(row.evaluate(x)[1]), wide(quotient), rtol=1e-15)


@each_row
def test_float64_is_exact_enough_to_judge_float32(row):
    x = inputs(row, np.float32)[::1001]
    fast, slow = exact(row, x, use_mpmath=False), exact(row, x, use_mpmath=True)
    for direction, want in slow.items():
        rounded = cast(want.value, np.float32)
        np.testing.assert_allclose(fast[direction].units(rounded), want.units(rounded), atol=1e-3)


@pytest.mark.parametrize(
    ("op", "x", "got", "units"),
    [
        (ga.identity, np.float32(1.5), 1.5 + 5 * 2**-23, 5),
        (ga.identity, np.float64(1.5), 1.5 + 5 * 2**-52, 5),
        (ga.cube, np.float32(2), 8 + 3 * 2**-20, 2),  # the condition number is 3
        (ga.sigmoid, np.float64(60), 1 - 2**-53, 1),
        (ga.identity, np.float16(1), 1 + 2**-10, 0),
        (ga.identity, np.float16(1), 1 + 2**-9, 2**13),
        (ga.identity, np.float32(2**-101), 0, 0),
        (ga.identity, np.float32(2**-99), 0, 2**23),
        (ga.cube, np.float16(50), np.inf, 0),
        (ga.cube, np.float16(40), np.inf, np.inf),
        (ga.identity, bfloat16(1), np.nan, np.inf),
    ],
)
def test_units_are_measured_as_documented(op, x, got, units):
    want = exact(row_of(op), np.array([x]), use_mpmath=True)["forward"]
    assert want.units(cast([got], x.dtype)) == pytest.approx(units)
