"""A call on familiar layouts replays a script. It must not remember anything else about the first call."""

import time
import tracemalloc

import numpy as np
import pytest

import gpuact as ga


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
