"""softmax, log_softmax and logsumexp."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import inf, nan

import gpuact as ga
from tests import row_reference as reference
from tests.arrays import (
    assert_close,
    assert_equal,
    assert_identical,
    cast,
    each_dtype,
    each_half_dtype,
    normal,
    wide,
)
from tests.backends import CPU
from tests.row_reference import assert_matches

each_op = pytest.mark.parametrize("op", [ga.softmax, ga.log_softmax], ids=str)


def assert_matches_reference(backend, op, x, dy=None, **params):
    dy = normal(x.shape, x.dtype, seed=1) if dy is None else dy
    y, dx = reference.softmax(op, x, dy, **params)
    assert_matches(backend.call(op, x, **params), y, x.dtype)
    assert_matches(backend.call(op.backward, x, dy, **params), dx, x.dtype)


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
    assert_matches_reference(backend, op, normal(shape), axis=axis)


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
    want = reference.Distribution(wide(x)).p
    np.testing.assert_allclose(backend.call(ga.softmax, x), want, rtol=tolerance)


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


@pytest.mark.parametrize("length", [3, 771, 20_000])
def test_a_confident_winner_keeps_its_small_gradient(backend, length):
    x, dy = np.full((2, length), -inf, np.float32), np.zeros((2, length), np.float32)
    x[:, [-1, 0, 1]], dy[:, -1] = [20, 0, -1], 1
    for op in (ga.softmax, ga.log_softmax):
        y = backend.call(op, x)
        for dx in backend.call(op.backward, x, dy), backend.call(op.backward_from_output, y, dy):
            np.testing.assert_allclose(dx[:, -1], np.exp(-20) + np.exp(-21), rtol=1e-6)


@each_op
@pytest.mark.parametrize("spread", [0.02, 1, 10], ids=["flat", "ordinary", "peaked"])
@pytest.mark.parametrize("shape", [(2000, 10), (20, 1000), (4, 50_257), (1, 10**6)], ids=str)
def test_the_backward_error_is_small_beside_each_elements_own_terms(op, shape, spread):
    x = normal(shape) * np.float32(spread / 3)
    at_peak = cast(x == x.max(axis=-1, keepdims=True), np.float32)
    for dy in normal(shape, seed=1), np.ones_like(x), at_peak:
        _, dx = reference.softmax(op, x, dy)
        assert_matches(op.backward(x, dy), dx, np.float32)
        assert_matches(op.vjp(x)[1](dy), dx, np.float32)


def assert_every_method_matches(backend, op, x, where=None, **params):
    dy = normal(x.shape, x.dtype, seed=1)
    exact_y, exact_dx = reference.softmax(op, x, dy, where=where, **params)
    # Whatever the entries left out hold, it must not show.
    left_out = ~reference.kept(x.shape, where, params.get("causal", False))
    x = x.copy()
    x[left_out], dy[left_out] = np.random.default_rng(0).choice([nan, inf, -inf, 1e4], (2, left_out.sum()))
    op, mask = op.bind(**params), {} if where is None else {"where": backend.put(where)}

    y, dx = backend.call(op, x, **mask), backend.call(op.backward, x, dy, **mask)
    assert_matches(y, exact_y, x.dtype)
    assert_matches(dx, exact_dx, x.dtype)
    assert_identical(backend.call(op.inplace, x, **mask), y)
    assert_identical(backend.call(op.backward_inplace, x, dy, **mask), dx)

    from_output = backend.call(op.backward_from_output, y, dy, **mask)
    assert_matches(from_output, reference.through_output(exact_dx, y, dy, **params), x.dtype)
    kept_y, pullback = op.vjp(backend.put(x), **mask)
    assert_identical(backend.get((kept_y, pullback(backend.put(dy)))), (y, from_output))
    assert_equal(wide(dx)[left_out], 0)
    assert_equal(wide(from_output)[left_out], 0)


def random_mask(shape):
    return np.asarray(np.random.default_rng(2).random(shape) < 0.7)


@each_op
@pytest.mark.parametrize("axis", [0, 1])
def test_every_method_agrees(backend, op, axis):
    assert_every_method_matches(backend, op, normal((33, 70)), axis=axis)


@each_op
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (9, 70), (90, 70)])
def test_scale_where_and_causal_together(backend, op, queries, keys):
    x, where = normal((2, 3, queries, keys)), random_mask((2, 1, 1, keys))
    assert_every_method_matches(backend, op, x, where, scale=0.3, causal=True)


@pytest.mark.parametrize(
    ("op", "dtype"), [(ga.softmax, bfloat16), (ga.log_softmax, np.float16), (ga.softmax, np.float64)], ids=str
)
def test_the_options_in_other_dtypes(op, dtype):
    assert_every_method_matches(CPU, op, normal((9, 70), dtype), random_mask(70), scale=0.3, causal=True)


@each_op
@pytest.mark.parametrize("scale", [1e-30, 1e-6, 0.125, 7.3, 1e6, 1e30])
def test_any_scale(op, scale):
    x = normal((8, 2, 70))
    x[0, :, 5], x[1, :, 7], x[2] = -inf, inf, -inf
    for rows in x, cast(x / np.float64(scale), np.float32), x + 1e6:
        assert_every_method_matches(CPU, op, rows, np.ones(70, bool), scale=scale, causal=True)


@pytest.mark.parametrize("shape", [(), (70,), (5, 1), (5, 70), (3, 1, 1), (3, 1, 70), (3, 5, 70)], ids=str)
def test_where_broadcasts(shape):
    assert_every_method_matches(CPU, ga.softmax, normal((3, 5, 70)), random_mask(shape))


def test_a_gap_that_fits_only_when_scaled():
    np.testing.assert_allclose(ga.log_softmax(np.float32([3e38, -3e38]), scale=1e-3), [0, -6e35], rtol=1e-6)


def test_causal_aligns_the_last_query_with_the_last_key():
    third = np.float32(1 / 3)
    assert_equal(ga.softmax(np.zeros((2, 3), np.float32), causal=True), [[0.5, 0.5, 0], [third] * 3])
    assert_equal(ga.softmax(np.zeros((3, 2), np.float32), causal=True), [[0, 0], [1, 0], [0.5, 0.5]])
    assert_equal(ga.softmax(np.zeros((1, 3), np.float32), causal=True), [[third] * 3])


@each_op
def test_a_fully_masked_row(backend, op):
    x, dy = np.full((2, 2, 70), nan, np.float32)
    op, where = op.bind(scale=0.3, causal=True), backend.put(np.zeros(70, bool))
    y = backend.call(op, x, where=where)
    assert_equal(y, 0 if op.name == "softmax" else -inf)
    assert_equal(backend.call(op.backward, x, dy, where=where), 0)
    assert_equal(backend.call(op.backward_from_output, y, dy, where=where), 0)


@pytest.mark.parametrize("shift", [-70, 1])
def test_a_masked_result_may_overlap_its_input(backend, shift):
    memory, where, params = normal((11, 70)), random_mask(70), {"scale": 0.3, "causal": True}
    y, _ = reference.softmax(ga.softmax, memory[1:10], memory[1:10], where=where, **params)
    memory = backend.put(memory.ravel())
    x, out = (memory[start : start + 630].reshape(9, 70) for start in (70, 70 + shift))
    assert_matches(backend.get(ga.softmax(x, where=backend.put(where), out=out, **params)), y, np.float32)


@pytest.mark.parametrize("keepdims", [False, True])
def test_logsumexp(backend, keepdims):
    x, dy = normal((3, 5, 70)), normal((3, 5), seed=1)
    exact_y, exact_dx = reference.logsumexp(x, dy)
    op, shape = ga.logsumexp.bind(keepdims=keepdims), (3, 5, 1) if keepdims else (3, 5)
    y, pullback = op.vjp(backend.put(x))
    assert_matches(backend.get(y), exact_y.map(lambda part: part.reshape(shape)), np.float32)
    assert_matches(backend.get(pullback(backend.put(dy.reshape(shape)))), exact_dx, np.float32)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
def test_logsumexp_keeps_its_dtype(dtype):
    x, dy = normal(771, dtype), cast(0.7, dtype)
    y, dx = reference.logsumexp(x, dy)
    assert_matches(ga.logsumexp(x), y, dtype)
    assert_matches(ga.logsumexp.backward(x, dy), dx, dtype)


def test_logsumexp_of_special_rows(backend):
    rows, y, dx = zip(
        ([1e8, 1e8], 1e8, [0.5, 0.5]),
        ([0, -50], np.exp(-50), [1, np.exp(-50)]),
        ([-inf, -inf], -inf, [0, 0]),
        ([inf, 1], inf, [1, 0]),
        ([3e38, -3e38], 3e38, [1, 0]),
        ([nan, inf], nan, [nan, nan]),
        ([-inf, nan], nan, [nan, nan]),
        strict=True,
    )
    x = np.pad(np.float32(rows), [(0, 0), (0, 68)], constant_values=-inf)
    assert_close(backend.call(ga.logsumexp, x), y, np.float32, scale=0)
    got = backend.call(ga.logsumexp.backward, x, np.ones(len(rows), np.float32))
    assert_close(got[:, :2], dx, np.float32, scale=0)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)], ids=str)
def test_logsumexp_of_nothing(backend, shape):
    x = normal(shape)
    y = backend.call(ga.logsumexp, x)
    assert_identical(y, np.full(shape[:-1], -inf, np.float32))
    assert_identical(backend.call(ga.logsumexp.backward, x, y), x)


@pytest.mark.parametrize(
    ("error", "words", "keywords"),
    [
        (TypeError, "where has dtype float", {"where": np.ones(3)}),
        (TypeError, "where has dtype int", {"where": [1, 0, 1]}),
        (ValueError, "where has shape", {"where": [True, False]}),
        (ValueError, "where has shape", {"where": np.ones((1, 2, 3), bool)}),
        (ValueError, "causal needs the last", {"causal": True, "axis": 0}),
        (TypeError, "causal", {"causal": 1}),
        *((ValueError, "scale", {"scale": scale}) for scale in (0, -1, inf, nan)),
    ],
    ids=str,
)
def test_refusals(error, words, keywords):
    x = normal((2, 3))
    with pytest.raises(error, match=words):
        ga.softmax.inplace(x, **keywords)
    assert_identical(x, normal((2, 3)))


def test_where_cannot_be_bound_and_causal_needs_two_axes():
    with pytest.raises(TypeError, match="give it to the call"):
        ga.softmax.bind(where=np.ones(3, bool))
    with pytest.raises(ValueError, match="two or more axes"):
        ga.softmax([1.0, 2.0], causal=True)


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
