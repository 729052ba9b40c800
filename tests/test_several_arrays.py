"""Formulas of several arrays: they broadcast, and each gets a gradient."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gpuact as ga
from tests.arrays import (
    assert_close,
    assert_equal,
    assert_identical,
    cast,
    normal,
    normals,
    peak_bytes,
    wide,
)
from tests.backends import CPU
from tests.op_table import ROWS


@ga.activation
def dyt(x, alpha):
    return np.tanh(alpha * x)


def summed_to(shape, terms):
    terms = terms.sum(tuple(range(terms.ndim - len(shape))))
    return np.sum(terms, tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)


def assert_gradients(gradients, inputs, terms):
    for gradient, array, term in zip(gradients, inputs, terms, strict=True):
        scale = summed_to(array.shape, abs(term)).max(initial=0)
        assert_close(gradient, summed_to(array.shape, term), array.dtype, scale=4 * scale)


def assert_dyt(backend, x, alpha, lay_out=lambda array: array):
    y = np.tanh(wide(alpha) * wide(x))
    dy = np.asarray(normal(y.shape, x.dtype, seed=5))
    slope = wide(dy) / np.cosh(wide(alpha) * wide(x)) ** 2
    *inputs, placed_dy = (lay_out(backend.put(array)) for array in (x, alpha, dy))
    got, pullback = dyt.vjp(*inputs)
    gradients = backend.get(dyt.backward(*inputs, placed_dy))
    assert_close(backend.get(got), y, x.dtype)
    assert_identical(backend.get((dyt(*inputs), *pullback(placed_dy))), (backend.get(got), *gradients))
    assert_gradients(gradients, (x, alpha), (slope * wide(alpha), slope * wide(x)))


def test_every_broadcast_pattern_of_three_axes():
    """Each axis belongs to both inputs, or to either alone."""
    for owners in itertools.product(["xa", "x", "a"], repeat=3):
        shapes = [[n if name in o else 1 for n, o in zip((3, 5, 37), owners, strict=True)] for name in "xa"]
        assert_dyt(CPU, *normals(*shapes))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 5, 37), (5, 1)),
        ((37,), (5, 37)),
        ((5, 1), (37,)),
        ((70,), ()),
        ((), ()),
        ((0, 3), (3,)),
        ((1,), (0,)),
    ],
    ids=str,
)
def test_ranks_differ_and_arrays_may_be_empty(backend, shapes):
    assert_dyt(backend, *map(np.asarray, normals(*shapes)))


@pytest.mark.parametrize(
    ("first", "second"), [(np.float16, np.float32), (bfloat16, bfloat16), (float, float)]
)
def test_the_result_has_the_first_dtype_and_a_gradient_has_its_inputs(backend, first, second):
    assert_dyt(backend, normal((5, 37), first), normal(37, second, seed=1))


def test_a_16_bit_first_input_may_be_the_one_that_is_broadcast():
    assert_dyt(CPU, normal(37, np.float16), normal((5, 37), seed=1))


@pytest.mark.parametrize(
    "lay_out",
    [
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: a.astype(">f4"),
    ],
    ids=["Fortran", "reversed", "strided", "swapped"],
)
def test_layouts(lay_out):
    assert_dyt(CPU, *normals((3, 5, 37), (5, 37)), lay_out)


def test_a_python_number_is_a_0_d_array(backend):
    x, dy = normals(70, 70)
    number = np.array(0.3, np.float32)
    want = backend.call(dyt.backward, x, number, dy)
    assert_identical(backend.get(dyt.backward(backend.put(x), 0.3, backend.put(dy))), want)
    assert_identical(backend.get(dyt(0.3, backend.put(x))), backend.call(dyt, x, number))


def test_six_inputs(backend):
    op = ga.activation(lambda a, b, c, d, e, f: a * b + c * d + e * f)
    inputs = normals((3, 5, 37), (5, 1), (3, 1, 37), (), (37,), (3, 5, 37))
    (a, b, c, d, e, f), dy = map(wide, inputs), normal((3, 5, 37), seed=9)
    assert_close(backend.call(op, *inputs), a * b + c * d + e * f, np.float32)
    assert_gradients(
        backend.call(op.backward, *inputs, dy), inputs, [dy * other for other in (b, a, d, c, f, e)]
    )


def test_results_may_overwrite_inputs(backend):
    arrays = normals((5, 37), 37, (5, 37))
    want = backend.call(dyt.backward, *arrays)
    for places in (
        (lambda x, a, dy: (dy, a)),
        (lambda x, a, dy: (x[::-1], dy[2])),
        (lambda x, a, dy: (None, x[0])),
    ):
        inputs = [backend.put(array) for array in arrays]
        dx, dalpha = backend.get(dyt.backward(*inputs, out=places(*inputs)))
        assert_identical(dx, want[0])
        assert_close(dalpha, want[1], np.float32)  # other strides may add in another order
    x = backend.put(arrays[0])
    assert_identical(backend.get(dyt(x, x[1], out=x)), backend.call(dyt, arrays[0], arrays[0][1]))


@pytest.mark.parametrize("shape", [(), (64,), (50, 1), (300, 1, 1)], ids=str)
def test_sums_are_accurate_and_the_same_at_any_thread_count(shape):
    # Terms that are nearly equal round the same way at every step of a naive sum.
    dy = cast(0.1 + 1e-6 * normal((300, 50, 64)), np.float32)
    x, alpha, threads, sums = np.ones_like(dy), np.zeros(shape, np.float32), ga.get_num_threads(), []
    try:
        for count in 1, 2, 5:
            ga.set_num_threads(count)
            sums.append(dyt.backward(x, alpha, dy)[1])
    finally:
        ga.set_num_threads(threads)
    np.testing.assert_allclose(sums[0], summed_to(shape, wide(dy)), rtol=1e-5)
    assert_identical(tuple(sums), (sums[0],) * 3)
    assert peak_bytes(lambda: dyt.backward(x, alpha, dy, out=(dy, None))) < x.nbytes / 16


def learnable(row):
    return [name for name, value in row.params.items() if isinstance(value, float)]


@pytest.mark.parametrize("row", {row.name: row for row in ROWS if learnable(row)}.values(), ids=str)
def test_every_parameter_of_a_built_in_op_may_be_an_input(row):
    names, x, step = learnable(row), normal(200, np.float64), 1e-6
    arguments = ", ".join(names)
    op = ga.activation(
        eval(f"lambda x, {arguments}: op(x, {', '.join(f'{n}={n}' for n in names)})", {"op": row.op})
    )
    values = [row.params[name] + 0.01 for name in names]

    def defined(x, *values):
        return row.definition(x, **row.params | dict(zip(names, values, strict=True)))[0]

    inputs = [x, *(np.full_like(x, value) for value in values)]
    assert_close(op(*inputs), defined(x, *values), np.float64)
    for k, gradient in enumerate(op.backward(*inputs, np.ones_like(x))):
        above, below = (
            defined(*(v + s * (n == k) for n, v in enumerate([x, *values]))) for s in (step, -step)
        )
        np.testing.assert_allclose(gradient, (above - below) / (2 * step), rtol=1e-6, atol=1e-8)


def test_one_formula_calls_another():
    op, (x, a, b) = ga.activation(lambda x, a, b: dyt(b, a) + ga.swiglu(x, a, beta=b)), normals(9, 9, 9)
    assert_close(op(x, a, b), dyt(b, a) + a * x * ga.sigmoid(b * x), np.float32)


def test_an_input_reaches_a_parameter_however_the_op_is_called():
    (x, b), slope = normals(9, 9), ga.grad(ga.activation(lambda x, b: ga.silu(x, beta=b)))
    op = ga.activation(lambda x, b: ga.grad(ga.swiglu)(x, 1, beta=b) + ga.silu(1, beta=b))
    assert_close(op(x, b), slope(x, b) + ga.sigmoid(b), np.float32)


def test_a_constant_reaches_a_hand_written_derivative_through_grad():
    ramp = ga.activation(lambda x, *, k: x).derivative(lambda x, *, k: k * x)
    op = ga.activation(lambda x, *, k=2.0: ga.grad(ramp)(x, k=k + 1))
    assert_equal(op([1.0, 2.0]), [3, 6])
    assert_equal(op.backward([1.0, 2.0], [1, 1], k=4), [5, 5])


@pytest.mark.parametrize("op", [ga.prelu, ga.bias_act.bind(activation="relu"), ga.grad(ga.prelu)], ids=str)
def test_a_formula_refuses_an_axis_that_it_would_ignore(op):
    with pytest.raises(TypeError, match="with axis=0; its arrays broadcast"):
        ga.activation(lambda x, vector: op(x, vector, axis=0))


def test_hand_written_partial_derivatives(backend):
    @ga.activation
    def quantise(x, step):
        return step * np.rint(x / step)

    @quantise.derivative
    def learned(x, step):
        return 1, np.rint(x / step) - x / step

    x, step, dy = np.float32([0.5, 3.5]), np.float32([2]), np.float32([4, 8])
    assert_equal(backend.call(learned, x, step), [0, 4])
    assert_equal(np.concatenate(backend.call(learned.backward, x, step, dy)), [4, 8, 1])
    with pytest.raises(TypeError, match="2 partial derivatives"):
        quantise.derivative(lambda x, step: x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: dyt(x, x[:2]), ValueError, r"x has shape \(3,\), alpha has shape \(2,\)"),
        (lambda x: dyt(x, wide(x)), TypeError, "alpha has dtype float64"),
        (lambda x: dyt(x), TypeError, r"dyt\(x, alpha\) needs alpha"),
        (lambda x: dyt.backward(x, x[:, None], x), ValueError, "dy has shape"),
        (lambda x: dyt(x, x[:, None], out=x), ValueError, "shape"),
        (lambda x: dyt.bind(alpha=x), TypeError, "give it to the call"),
        (lambda x: ga.activation(lambda a, b, c, d, e, f, g: a), TypeError, "up to 6"),
        (lambda x: ga.silu(x, beta=x), TypeError, "make it an array of a formula"),
        (lambda x: ga.silu(x, beta=10**400), ValueError, "beta is too large"),
        (lambda x: ga.softmax(x, -1), TypeError, r"^softmax\(x, \*, axis"),
    ],
)
def test_mistakes_name_their_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(normal(3))


def test_a_formula_that_is_too_long_is_refused_before_it_ends():
    def endless(x):
        while True:
            x = np.sin(x)

    with pytest.raises(ValueError, match="over 500 operations"):
        ga.activation(endless)


def test_a_sweep_over_a_constant_compiles_nothing_more():
    constant, x = [1.1], np.ones(3)
    op = ga.activation(lambda x: np.tanh(constant[0] * x))
    rule = op.task().rule
    for constant[0] in np.linspace(1.1, 1.9, 5):
        assert op.task().rule == rule
        np.testing.assert_allclose(op(x), np.tanh(constant[0]), rtol=1e-15)


def test_values_that_compare_equal_are_not_confused():
    op = ga.activation(lambda x, *, a: 2 * x if a is True else x / a)
    for call in (
        op,
        lambda x, a: ga.gated(x, x, activation=op.bind(a=a)),
        lambda x, a: ga.gated(x, x, activation=op, a=a),
    ):
        assert [call([1.0], a=a).item() for a in (1, True, 1, 0.0, -0.0)] == [1, 2, 1, np.inf, -np.inf]
    constant = [0.0]
    op = ga.activation(lambda x: x / constant[0])
    assert [op(1.0) for constant[0] in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_nan_that_another_input_masks_reaches_no_gradient(backend):
    op = ga.activation(lambda x, valid, gain: gain * np.where(valid > 0, x, 0) ** 2)
    x, valid, gain = np.float32([np.nan, 3, np.nan]), np.float32([0, 1, 1]), np.float32([2, 2, 2])
    dx, dvalid, dgain = backend.call(op.backward, x, valid, gain, np.ones_like(x))
    assert_equal(dx, np.float32([0, 12, np.nan]))
    assert_equal(dvalid, np.float32([0, 0, np.nan]))
    assert_equal(dgain, np.float32([0, 9, np.nan]))
    assert_equal(backend.call(ga.grad(ga.grad(op)), x, valid, gain), np.float32([0, 4, np.nan]))
