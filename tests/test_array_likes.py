"""Numbers, lists and other things that are not quite arrays."""

import array

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import assert_identical, cast, each_dtype, normal


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return np.float32([-1, 2])


@pytest.mark.parametrize(
    ("x", "want"),
    [
        (-1.5, np.float64(0)),
        (2, np.float64(2)),
        ([-1, 2], np.float64([0, 2])),
        ([[-1.0], [2.5]], np.float64([[0], [2.5]])),
        ([], np.float64([])),
        (np.float32(2), np.float32(2)),
        (array.array("f", [-1, 2]), np.float32([0, 2])),
        (Wrapper(), np.float32([0, 2])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_alone(x, want):
    assert_identical(np.asarray(ga.relu(x)), np.asarray(want))


@each_dtype
def test_lists_and_numbers_take_the_dtype_beside_them(dtype):
    x, dy = normal(2, dtype), cast([0.1, 2], dtype)
    assert_identical(ga.gelu.backward(x, [0.1, 2]), ga.gelu.backward(x, dy))
    assert_identical(ga.gelu.backward([0.1, 2], x), ga.gelu.backward(dy, x))
    assert_identical(ga.gelu.backward(x[0, ...], 0.1), ga.gelu.backward(x[0, ...], dy[0, ...]))


def test_a_list_takes_the_dtype_of_out():
    assert_identical(ga.relu([-1, 2], out=np.empty(2, np.float32)), np.float32([0, 2]))


def test_a_number_is_a_prelu_weight():
    assert_identical(ga.prelu(np.float32([-4, 2]), 0.25), np.float32([-1, 2]))
