"""A call on familiar layouts reuses its program. It must not remember anything else about the first call."""

import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import gpuact as ga
from gpuact.kernels.cpu import threads
from gpuact.runtime import planning
from gpuact.runtime.routine import Routine
from tests.arrays import assert_identical


def normal(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape)


def test_inputs_that_were_one_array_may_be_two(backend):
    op, gate, up = ga.gated.bind(activation="cube"), normal(3, 41, seed=0), normal(3, 41, seed=1)
    op.backward(*[backend.put(gate)] * 3)
    dgate, dup = op.backward(*map(backend.put, (gate, up, up + 1)))
    np.testing.assert_allclose(backend.get(dgate), 3 * gate**2 * up * (up + 1))
    np.testing.assert_allclose(backend.get(dup), gate**3 * (up + 1))


def test_a_bias_that_was_a_row_of_x_may_be_apart(backend):
    op, x, bias = ga.bias_act.bind(activation="identity"), normal(3, 43, seed=0), normal(43, seed=1)
    placed = backend.put(x)
    op(placed, placed[0])
    np.testing.assert_array_equal(backend.get(op(placed, backend.put(bias))), x + bias)


def test_the_halves_of_glu_are_found_again(backend):
    for seed in range(2):
        x = normal(94, seed=seed)
        np.testing.assert_allclose(backend.get(ga.glu(backend.put(x))), x[:47] / (1 + np.exp(-x[47:])))


def test_an_aligned_call_does_not_stand_for_a_shifted_one(backend):
    x = normal(4098, seed=0)
    placed = backend.put(x)
    for view in np.s_[:4096], np.s_[1:4097]:
        np.testing.assert_allclose(backend.get(ga.softmax(placed[view])), ga.softmax(x[view].tolist()))


def test_each_pullback_keeps_its_own_mask(backend):
    xs, bias, dy = (
        [normal(70, 45, seed=seed) for seed in range(3)],
        normal(45, seed=3),
        normal(70, 45, seed=4),
    )
    op = ga.bias_act.bind(activation="relu")
    pullbacks = [op.vjp(backend.put(x), backend.put(bias))[1] for x in xs]
    for x, pullback in zip(xs, pullbacks, strict=True):
        dx, dbias = map(backend.get, pullback(backend.put(dy)))
        np.testing.assert_array_equal(dx, np.where(x + bias > 0, dy, 0))
        np.testing.assert_allclose(dbias, dx.sum(axis=0), atol=1e-13)


@ga.activation
def mix(x, other):
    return x * other + 3 * x


PLAIN_CALLS = {
    "forward": lambda x, out: ga.gelu(x),
    "keywords": lambda x, out: ga.gelu(x, approximate="tanh"),
    "out": lambda x, out: ga.gelu(x, out=out),
    "in place": lambda x, out: ga.relu.inplace(out),
    "backward": lambda x, out: ga.gelu.backward(x, x),
    "two results": lambda x, out: ga.swiglu.backward(x, x, x),
    "a user's formula": lambda x, out: mix(x, x),
}


@pytest.mark.parametrize("call", PLAIN_CALLS.values(), ids=PLAIN_CALLS)
def test_contiguous_arrays_of_any_size_stay_in_compiled_code(call):
    call(normal(5, seed=0), normal(5, seed=1))
    x, out = normal(3, 47, seed=0), normal(3, 47, seed=1)
    want = call(np.asfortranarray(x)[::-1][::-1], np.repeat(out, 2, axis=1)[:, ::2])
    with mock.patch.object(Routine, "run", side_effect=AssertionError):
        assert_identical(call(x, out), want)


def test_a_familiar_softmax_stays_in_compiled_code_and_no_other_does():
    op, x = ga.softmax.bind(scale=0.5), normal(6, 6, seed=0)
    want = op(x)
    with mock.patch.object(Routine, "run", side_effect=AssertionError):
        assert_identical(op(x), want)
    np.testing.assert_allclose(op(x.T), op(x, axis=0).T)
    np.testing.assert_allclose(op(x.reshape(4, 9)).sum(axis=1), 1)


def test_compiled_code_counts_its_references():
    x, out = normal(5, seed=0), normal(5, seed=1)
    ga.swiglu.backward(x, x, x), ga.relu(x)
    before = list(map(sys.getrefcount, (x, out)))
    results = ga.swiglu.backward(x, x, x), ga.relu(x), [np.empty(5)]
    ga.relu(x, out=out), ga.relu(x[::2])
    assert list(map(sys.getrefcount, (x, out))) == before
    counts = [sys.getrefcount(results[0][1]), sys.getrefcount(results[1]), sys.getrefcount(results[2][0])]
    assert len(set(counts)) == 1


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x, y: ga.gelu(x[::2]), id="strided"),
        pytest.param(lambda x, y: ga.gelu(x[::2], out=y[1::2]), id="out"),
        pytest.param(lambda x, y: ga.bias_act(x, y[0], activation="relu", out=x), id="in place"),
        pytest.param(lambda x, y: ga.relu_layer.vjp(x, y)[1](y), id="dense and its pullback"),
        pytest.param(lambda x, y: ga.elu(x[::2], alpha=float(np.random.rand())), id="a new parameter"),
    ],
)
def test_familiar_layouts_are_not_planned_again(backend, call):
    call(*(backend.put(normal(8, 8, seed=seed)) for seed in (0, 1)))
    with mock.patch.object(planning, "plan_call", side_effect=AssertionError):
        call(*(backend.put(normal(8, 8, seed=seed)) for seed in (2, 3)))


def test_the_same_layouts_may_overlap_differently(backend):
    for shift in (40, 0, 1, -1, 40):
        x = normal(200, seed=0)
        placed = backend.put(x)
        ga.cube(placed[50:90], out=placed[50 + shift : 90 + shift])
        np.testing.assert_allclose(backend.get(placed)[50 + shift : 90 + shift], x[50:90] ** 3)


def test_a_large_call_is_offered_to_the_workers():
    before, x = ga.get_num_threads(), np.ones(2**20, np.float32)
    offers = []
    try:
        for count in (1, 2):
            ga.set_num_threads(count)
            epoch = threads._pool[threads._EPOCH // 8]
            ga.gelu(x)
            offers.append(threads._pool[threads._EPOCH // 8] > epoch)
    finally:
        ga.set_num_threads(before)
    assert offers == [False, True]


@pytest.fixture
def large():
    return np.full(2**22 + 1, 2, np.float32)


def test_a_large_result_is_not_recycled_while_a_view_lives(large):
    view = ga.cube(large)[::1000]
    for _ in range(3):
        ga.identity(large)
    assert (view == 8).all()


def test_recycled_memory_is_given_back(large):
    ga.identity(large[:1])
    tracemalloc.start()
    try:
        for length in range(6):
            ga.identity(large[length % 2 :])
        deadline = time.monotonic() + 30
        while tracemalloc.get_traced_memory()[0] >= large.nbytes / 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert tracemalloc.get_traced_memory()[0] < large.nbytes / 2
    finally:
        tracemalloc.stop()
