"""softmax and log_softmax."""

import tracemalloc

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests.arrays import (
    assert_close,
    assert_equal,
    assert_identical,
    cast,
    each_dtype,
    each_half_dtype,
    normal,
    normals,
    wide,
)

each_op = pytest.mark.parametrize("op", [ga.softmax, ga.log_softmax], ids=str)


def log_probabilities(x, axis):
    # Contiguous rows, because only along those is NumPy's sum pairwise.
    rows = np.ascontiguousarray(np.moveaxis(wide(x), axis, -1))
    shifted = rows - rows.max(axis=-1, keepdims=True)
    rivals = np.exp(shifted)
    np.put_along_axis(rivals, rows.argmax(axis=-1, keepdims=True), 0, axis=-1)
    return np.moveaxis(shifted - np.log1p(rivals.sum(axis=-1, keepdims=True)), -1, axis)


def assert_matches_reference(backend, op, x, axis=-1):
    """Each element is judged by the size of its own terms, so small probabilities count too."""
    dy = normal(x.shape, x.dtype, seed=1)
    y, dx = backend.call(op, x, axis=axis), backend.call(op.backward, x, dy, axis=axis)
    log_p, dy = log_probabilities(x, axis), wide(dy)
    p = np.exp(log_p)
    # exp magnifies the rounding of x − max by that distance.
    growth = 1 + np.where(p > 0, -log_p, 0) / 8

    def total(terms):
        return terms.sum(axis=axis, keepdims=True)

    if op == ga.softmax:
        assert_close(y, p, x.dtype, scale=p * growth)
        assert_close(dx, p * (dy - total(p * dy)), x.dtype, scale=p * growth * (abs(dy) + total(p * abs(dy))))
    else:
        assert_close(y, log_p, x.dtype, scale=np.where(p > 0, -log_p, 0))
        assert_close(dx, dy - p * total(dy), x.dtype, scale=abs(dy) + p * growth * total(abs(dy)))


@each_op
@pytest.mark.parametrize(
    "shape", [(1,), (7, 1), (3000, 2), (500, 3), (9, 16), (9, 33), (5, 771), (3, 4096), (2, 50_257)], ids=str
)
def test_rows_of_any_length(backend, op, shape):
    assert_matches_reference(backend, op, normal(shape))


@each_op
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 5, 35), 0), ((4, 5, 35), 1), ((4, 5, 35), -2), ((4, 5, 35), 2), ((5000, 3), 0), ((2, 1, 771), 1)],
    ids=str,
)
def test_any_axis(backend, op, shape, axis):
    assert_matches_reference(backend, op, normal(shape), axis)


@each_op
@each_dtype
def test_every_dtype(backend, op, dtype):
    assert_matches_reference(backend, op, normal((5, 771), dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("rivals", ["random", "equal", "rising"])
def test_a_row_of_millions(backend, rivals, dtype, tolerance):
    # Equal terms round the same way at every step of a naive sum; rising ones keep moving the maximum.
    length = 2_000_003
    x = {"random": normal(length), "equal": np.full(length, -0.3), "rising": np.linspace(-5, 0, length)}[
        rivals
    ]
    x = cast(x, dtype)
    x[-1] = 0.5
    np.testing.assert_allclose(backend.call(ga.softmax, x), np.exp(log_probabilities(x, 0)), rtol=tolerance)


@each_half_dtype
def test_16_bit_rows_are_summed_in_float32(backend, dtype):
    assert_equal(backend.call(ga.softmax, np.zeros(4096, dtype)), 1 / 4096)


@each_op
@pytest.mark.parametrize(("shape", "axis"), [((0, 5), 1), ((0, 5), 0), ((3, 0), 1)], ids=str)
def test_empty(backend, op, shape, axis):
    x = normal(shape)
    assert_identical((backend.call(op, x, axis=axis), backend.call(op.backward, x, x, axis=axis)), (x, x))


@each_op
def test_masked_entries(backend, op):
    x = normal((70, 70))
    x[np.triu_indices(70, 1)] = -inf
    assert_matches_reference(backend, op, x)
    assert_matches_reference(backend, op, x, axis=0)


@each_op
def test_huge_logits(backend, op):
    assert_matches_reference(
        backend, op, np.float32([[1e4, 10_001, 9999], [-1e4, -10_001, -9999], [3e38] * 3])
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("padding", [0, 40, 20_000])
def test_special_rows_leave_the_others_alone(backend, padding, axis):
    rows, want = zip(
        ([-inf, -inf, -inf], [0, 0, 0]),
        ([0, inf, 2], [0, 1, 0]),
        ([inf, -inf, inf], [0.5, 0, 0.5]),
        ([1, -inf, 1], [0.5, 0, 0.5]),
        ([3e38, -3e38, 0], [1, 0, 0]),
        ([1, nan, 2], [nan] * 3),
        ([inf, 1, nan], [nan] * 3),
        ([nan, -inf, -inf], [nan] * 3),
        strict=True,
    )
    x = np.pad(np.float32(rows), [(0, 0), (padding, padding)], constant_values=-inf)
    want = np.pad(want, [(0, 0), (padding, padding)])
    want[np.isnan(want).any(axis=1)] = nan

    def along_axis(function, *arrays):
        moved = (np.moveaxis(array, 1, axis).copy() for array in arrays)
        return np.moveaxis(backend.call(function, *moved, axis=axis), axis, 1)

    assert_close(along_axis(ga.softmax, x), want, np.float32, scale=0)
    assert_close(np.exp(along_axis(ga.log_softmax, x)), want, np.float32)
    for op in (ga.softmax, ga.log_softmax):
        dx = along_axis(op.backward, x, normal(x.shape))
        assert_equal(dx[0], 0)
        assert_equal(np.isnan(dx), np.isnan(want))


@each_op
def test_every_way_back_from_a_masked_row_gives_zero(backend, op):
    x, dy = backend.put(np.float32([-inf, -inf, -inf])), backend.put(normal(3))
    y, pullback = op.vjp(x)
    assert_equal(backend.get(y), 0 if op == ga.softmax else -inf)
    assert_equal(backend.get((pullback(dy), op.backward_from_output(y, dy))), 0)


@pytest.mark.parametrize(("dtype", "lead"), [(np.float16, 9), (np.float32, 30), (np.float64, 300)])
@pytest.mark.parametrize("length", [2, 771, 20_000])
def test_the_winner_keeps_its_small_log_probability(backend, length, dtype, lead):
    x = np.zeros(length, dtype)
    x[length // 2] = lead
    want = -np.log1p((length - 1) * np.exp(-lead))
    assert_close(backend.call(ga.log_softmax, x)[length // 2], want, dtype)


@each_op
@pytest.mark.parametrize("axis", [0, 1])
def test_every_method_agrees(backend, op, axis):
    x, dy = normals((33, 70), (33, 70))
    op = op.bind(axis=axis)
    y, dx = backend.call(op, x), backend.call(op.backward, x, dy)
    assert_identical(backend.call(op.inplace, x), y)
    assert_identical(backend.call(op.backward_inplace, x, dy), dx)
    assert_close(backend.call(op.backward_from_output, y, dy), dx, np.float32)
    assert_close(backend.get(op.vjp(backend.put(x))[1](backend.put(dy))), dx, np.float32)


@pytest.mark.parametrize(("shape", "axis"), [((2**20 + 3, 2), 1), ((2, 3, 2**18 + 1), 0)])
def test_many_tiny_rows_need_little_memory(shape, axis):
    x = normal(shape)
    weights = np.exp(wide(x))
    ga.softmax(x, axis=axis)
    tracemalloc.start()
    try:
        ga.softmax.inplace(x, axis=axis)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()
    assert_close(x, weights / weights.sum(axis, keepdims=True), np.float32)
