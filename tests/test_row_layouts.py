"""The row ops on every route of the planner, in random layouts, and on threads."""

import functools
import math

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests import row_reference as reference
from tests.arrays import assert_identical, normal
from tests.backends import CPU, Backend
from tests.processes import run_script
from tests.row_reference import EVERY_LOSS_OPTION, assert_matches, class_weights, random_labels

LENGTHS = [1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 130, 300, 771, 4097, 9000, 70_001]


def random_shape(random, most):
    while math.prod(shape := tuple(map(int, random.choice(LENGTHS, random.integers(1, 5))))) > most:
        pass
    return shape


def scattered(random, values):
    """A copy of `values` with the axes in any order, each perhaps reversed, stepped or padded."""
    if not values.ndim or random.random() < 0.3:
        return values.copy()
    order = random.permutation(values.ndim)
    steps, pads = random.choice([1, 1, 1, 1, -1, 2], values.ndim), random.choice([0, 0, 1], values.ndim)
    room = np.zeros((values.shape * abs(steps) + pads)[order], values.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(pad, None) for pad in pads)]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view


def random_rows(random, shape, axis):
    """Rows from flat to peaked, some of which are partly or wholly masked, or hold +inf or NaN."""
    per_row = (*shape[:axis], 1, *shape[axis + 1 :])
    x = random.standard_normal(shape) * random.choice([0.02, 1, 3, 10], per_row)
    kinds = random.integers(12, size=per_row) * (random.random() < 0.5)
    column = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    cut, other = random.integers(shape[axis], size=(2, *per_row))
    x[(kinds == 1) & (column < cut) | (kinds == 2) & (column > cut) | (kinds == 3) & (column >= 0)] = -inf
    x[(kinds == 4) & ((column == cut) | (column == other))] = inf
    x[(kinds == 5) & (column == cut)] = nan
    return x.astype(np.float32)


def assert_loss_matches(backend, logits, axis, place):
    """In place, with every option."""
    labels, weight = random_labels(logits, axis), class_weights(logits.shape[axis])
    params = {"axis": axis, "reduction": "none", **EVERY_LOSS_OPTION}
    exact = reference.cross_entropy(logits, labels, weight=weight, **params)
    x = place(logits)
    got = ga.cross_entropy.value_and_grad(x, place(labels), weight=place(weight), out=x, **params)
    for result, want in zip(backend.get(got), exact, strict=True):
        assert_matches(result, want, np.float32)


def special_rows(rows, length):
    """In groups of that many rows, until each kind has had its turn."""
    x = normal((-(-9 // rows) * rows, length))
    x[0, : length // 2], x[1, length // 2 :], x[2], x[3], x[4] = -inf, -inf, -inf, -inf, 0.3
    x[3, -1], x[5, 0], x[6, [0, -1]], x[7, -1], x[8, -1] = nan, nan, inf, 60, -inf
    return x.reshape(-1, rows, length)


def stepped(backend, values):
    return backend.put(values.repeat(2, axis=-1))[..., ::2]


ROUTES = {
    "tiny rows": (300, 3, 1, Backend.put),
    "short rows": (300, 7, 1, Backend.put),
    "held rows": (9, 771, 1, Backend.put),
    "rows too long to remember": (9, 9001, 1, Backend.put),
    "few rows in parts": (3, 70_001, 1, Backend.put),
    "a short strided axis": (300, 20, 0, Backend.put),
    "a long strided axis": (20, 771, 0, Backend.put),
    "stepped rows": (9, 771, 1, stepped),
    "stepped rows in parts": (9, 9001, 1, stepped),
}
each_route = pytest.mark.parametrize(("rows", "length", "axis", "place"), ROUTES.values(), ids=ROUTES)


@each_route
def test_the_loss_on_each_route(backend, rows, length, axis, place):
    for x in special_rows(rows, length):
        assert_loss_matches(backend, np.moveaxis(x, 1, axis).copy(), axis, functools.partial(place, backend))


@each_route
def test_a_masked_softmax_and_logsumexp_on_each_route(rows, length, axis, place):
    for x in special_rows(rows, length):
        x = np.moveaxis(x, 1, axis).copy()
        dy = normal(x.shape, seed=1)
        params = {"axis": axis, "scale": 0.3, "where": dy < 3, "causal": axis == 1}
        _, dx = reference.softmax(ga.softmax, x, dy, **params)
        assert_matches(ga.softmax.backward(place(CPU, x), dy, **params), dx, np.float32)
        y, _ = reference.logsumexp(x, x.take(0, axis), axis=axis)
        assert_matches(ga.logsumexp(place(CPU, x), axis=axis), y, np.float32)


@pytest.mark.parametrize("seed", range(10))
def test_random_layouts(seed):
    random = np.random.default_rng(seed)
    shape = random_shape(random, most=150_000)
    axis = int(random.integers(len(shape)))
    x = random_rows(random, shape, axis)
    assert_loss_matches(CPU, x, axis, functools.partial(scattered, random))

    where = random.random([n if random.random() < 0.7 else 1 for n in shape]) < 0.7
    y, _ = reference.softmax(ga.log_softmax, x, x, axis=axis, where=where)
    x, where, out = (scattered(random, array) for array in (x, where, np.zeros_like(x)))
    assert_matches(ga.log_softmax(x, axis=axis, where=where, out=out), y, np.float32)


@pytest.mark.parametrize(("shape", "axis"), [((600, 771), 1), ((2, 300_001), 1), ((771, 600), 0)], ids=str)
def test_the_thread_count_changes_no_bit(shape, axis):
    x = normal(shape)
    labels, weight = random_labels(x, axis), class_weights(shape[axis])
    loss = ga.cross_entropy.bind(axis=axis, **EVERY_LOSS_OPTION)
    before, results = ga.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ga.set_num_threads(threads)
            results.append((*loss.value_and_grad(x, labels, weight=weight), ga.logsumexp(x, axis=axis)))
    finally:
        ga.set_num_threads(before)
    for result in results[1:]:
        assert_identical(result, results[0])


def test_a_thread_with_a_stack_of_128_kib():
    """Stepped rows go through a buffer, and every option adds totals. Both are on the stack."""
    script = """
    import threading

    def work():
        x, labels = np.zeros((300, 142))[:, ::2], np.zeros(300, np.int64)
        options = {"weight": np.ones(71), "label_smoothing": 0.1, "softcap": 8.0, "z_loss": 0.01}
        loss, _ = ga.cross_entropy.value_and_grad(x, labels, **options)
        dx = ga.softmax.backward(x, x, scale=0.3, where=x == 0, causal=True)
        print(loss, abs(dx).max())

    threading.stack_size(128 * 1024)
    (thread := threading.Thread(target=work)).start()
    thread.join()
    """
    loss, dx = map(float, run_script(script).split())
    assert (loss, dx) == (pytest.approx(np.log(71) + 0.01 * np.log(71) ** 2), 0)


@pytest.mark.parametrize(("shape", "axis"), [((5, 20_001), 1), ((64, 500), 0)])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_result_that_holds_a_long_rows_weights_may_be_an_input(shape, axis, softcap):
    x, dy = normal(shape), normal(shape)[::-1].copy()
    labels = np.arange(shape[1 - axis]) % shape[axis]
    softmax, loss = ga.softmax.bind(axis=axis), ga.cross_entropy.bind(axis=axis, softcap=softcap)
    assert_identical(softmax.inplace(x.copy()), softmax(x))
    assert_identical(softmax.backward_inplace(x, dy.copy()), softmax.backward(x, dy))
    assert_identical(softmax.backward(place := x.copy(), dy, out=place), softmax.backward(x, dy))
    assert_identical(
        loss.value_and_grad(place := x.copy(), labels, out=place), loss.value_and_grad(x, labels)
    )
