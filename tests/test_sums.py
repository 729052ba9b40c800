"""The sums in dbias and dweight are accurate at a million terms, and repeatable."""

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import assert_equal, assert_identical, cast, each_half_dtype, normal, wide

BIASED_RELU = ga.bias_act.bind(activation=ga.relu)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize(
    ("shape", "axis"), [((10**6, 1), 1), ((10**6, 3), 1), ((1000, 2, 1000), 1), ((2, 10**6), 0)], ids=str
)
def test_a_million_terms(backend, shape, axis, dtype, tolerance):
    # Terms that are nearly equal round the same way at every step of a naive sum.
    dy = cast(0.1 + 1e-6 * normal(shape), dtype)
    ones, vector = np.ones_like(dy), np.ones(shape[axis], dtype)
    want = [wide(terms).ravel().sum() for terms in np.moveaxis(dy, axis, 0)]
    _, dbias = backend.call(BIASED_RELU.backward, ones, vector, dy, axis=axis)
    _, dweight = backend.call(ga.prelu.backward, -ones, vector, dy, axis=axis)
    np.testing.assert_allclose(dbias, want, rtol=tolerance)
    np.testing.assert_allclose(-dweight, want, rtol=tolerance)


@each_half_dtype
def test_16_bit_terms_are_summed_in_float32(backend, dtype):
    ones = np.ones((2**15, 3), dtype)
    assert_equal(backend.call(ga.prelu.backward, -ones, ones[0], ones)[1], -(2**15))


def test_every_run_gives_the_same_bits(backend):
    x, bias, dy = normal((999, 771)), normal(771), normal((999, 771), seed=1)
    first, *repeats = (backend.call(BIASED_RELU.backward, x, bias, dy)[1] for _ in range(3))
    assert_identical(tuple(repeats), (first, first))


def test_a_sum_overwrites_its_out(backend):
    for rows in (0, 5):
        ones, dbias = backend.put(np.ones((rows, 3), np.float32)), backend.put(normal(3))
        BIASED_RELU.backward(ones, backend.put(np.float32([0, 0, 0])), ones, out=(ones, dbias))
        assert_equal(backend.get(dbias), rows)
