"""`@ga.activation` turns a NumPy formula into an op like any other."""

import inspect
import math
import pickle

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests.arrays import assert_close, assert_equal, assert_identical, each_dtype, normal, normals, wide


@ga.activation
def telu(x, *, beta=1.0):
    """x·tanh(exp(beta·x))"""
    return x * np.tanh(np.exp(beta * x))


def telu_and_slope(x, beta=1.0):
    e = np.exp(beta * wide(x))
    t = np.tanh(e)
    return wide(x) * t, t + wide(x) * beta * e * (1 - t * t)


def arithmetic(x):
    return (2 - x) * (x + 1) / (3 + x * x) - 1 / (1 + abs(x)) + -x / 4


def powers(x):
    return x**3 / 50 + (1 + x**2) ** -1 + (1 + np.square(x)) ** 0.3 + 2 ** (x / 4) + (2 + abs(x)) ** (x / 9)


def logarithms(x):
    return np.expm1(x / 4) + np.log(2 + x * x) + np.log1p(np.abs(x)) + np.sqrt(1 + x * x)


def waves(x):
    return np.sin(3 * x) + x * np.cos(x)


def pieces(x):
    inside = ((x > -2) & (x <= 1)) | ~((x < 4) & (x >= -5)) | (x == 9)
    return (
        np.where(inside & (x != 8), np.minimum(x, 0.5), np.maximum(2 * x, 3))
        + np.clip(x, -1, 2)
        + x * (x > 3)
    )


def built_ins(x):
    return ga.gelu(2 * x, approximate="tanh") + x * ga.leaky_relu.bind(negative_slope=0.2)(x - 1)


@pytest.mark.parametrize("formula", [arithmetic, powers, logarithms, waves, pieces, built_ins])
def test_value_and_derived_derivative(backend, formula):
    op, (x, dy), step = ga.activation(formula), normals(500, 500), 1e-6
    slope = (formula(wide(x) + step) - formula(wide(x) - step)) / (2 * step)
    assert_close(backend.call(op, x), formula(wide(x)), np.float32)
    assert_close(backend.call(op.backward, x, dy), slope * dy, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.exp, np.expm1, np.log, np.log1p, np.sqrt, np.sin, np.cos])
def test_elementary_functions_match_numpy_on_their_whole_domain(backend, function, dtype):
    magnitudes = [0, 1e-30, 1e-8, 0.5, 1, 2, 50, 88, 1000, 1e5, 1e10, 1e30, inf, nan]
    x = np.array([sign * magnitude for magnitude in magnitudes for sign in (1, -1)], dtype)
    with np.errstate(all="ignore"):
        want = function(wide(x)).astype(dtype)
    got = backend.call(ga.activation(lambda x: function(x)), x)
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps, atol=2.0**-100)


@each_dtype
def test_every_dtype(backend, dtype):
    x, dy = normals(500, 500, dtype=dtype)
    value, slope = telu_and_slope(x, beta=0.5)
    assert_close(backend.call(telu, x, beta=0.5), value, dtype)
    assert_close(backend.call(telu.backward, x, dy, beta=0.5), slope * wide(dy), dtype)


def test_every_method(backend):
    x, dy = normals(100, 100)
    y, dx = backend.call(telu, x), backend.call(telu.backward, x, dy)
    assert_identical((backend.call(telu.inplace, x), backend.call(telu.backward_inplace, x, dy)), (y, dx))
    vjp_y, pullback = telu.vjp(backend.put(x))
    assert_identical(backend.get((vjp_y, pullback(backend.put(dy)))), (y, dx))
    with pytest.raises(ValueError, match="telu"):
        backend.call(telu.backward_from_output, y, dy)


def test_inside_fused_ops(backend):
    x, up, dy, bias = normals((5, 33), (5, 33), (5, 33), 33)
    value, slope = telu_and_slope(x, beta=2.0)
    dgate, dup = backend.call(ga.gated.backward, x, up, dy, activation=telu, beta=2.0)
    assert_close(dgate, dy * up * slope, np.float32)
    assert_close(dup, dy * value, np.float32)
    want, _ = telu_and_slope(x + bias)
    assert_close(backend.call(ga.bias_act, x, bias, activation=telu), want, np.float32)
    assert_close(
        backend.call(ga.dense, x, np.eye(33, dtype=np.float32), bias, activation=telu), want, np.float32
    )


def test_is_a_value_that_describes_itself():
    steep = telu.bind(beta=2.0)
    assert (str(telu), str(steep), steep.name, dict(steep.params)) == (
        "telu",
        "telu(beta=2.0)",
        "telu",
        {"beta": 2},
    )
    assert "x·tanh(exp(beta·x))" in inspect.getdoc(telu)
    assert inspect.signature(steep).parameters["beta"].default == 2
    assert {steep, telu.bind(beta=2), pickle.loads(pickle.dumps(steep))} == {steep}
    assert "telu" not in ga.activations


def test_a_zero_factor_beats_an_infinite_one(backend):
    assert_equal(
        backend.call(telu.backward, np.float32([100, 1e30, nan]), np.ones(3, np.float32)), [1, 1, nan]
    )


def test_the_branch_not_taken_leaks_no_nan(backend):
    @ga.activation
    def root(x):
        return np.where(x > 0, np.sqrt(x), 2 * x)

    x = np.float32([-4, 0, 4])
    assert_equal(backend.call(root.backward, x, np.ones_like(x)), [2, 2, 0.25])


def test_a_given_derivative_replaces_the_derived_one(backend):
    @ga.activation
    def step(x, *, width=1.0):
        return np.where(x > 0, 1.0, 0.0)

    @step.derivative
    def straight_through(x, *, width=1.0):
        return np.where(abs(x) < width, 1 / width, 0.0)

    x, dy = np.float32([-3, -1, 1]), np.float32([8, 8, 8])
    assert_equal(backend.call(straight_through, x), [0, 0, 1])
    assert_equal(backend.call(straight_through.backward, x, dy, width=2.0), [0, 4, 4])
    assert_equal(backend.call(step.backward, x, dy), 0)
    assert straight_through != step


def test_a_string_parameter_picks_a_formula():
    @ga.activation
    def either(x, *, kind="double"):
        return 2 * x if kind == "double" else x * x

    assert [either(3.0), either(3.0, kind="square"), either(3.0)] == [6, 9, 6]


def test_redefining_takes_effect_at_once(backend):
    def define(source, **constants):
        """As in a notebook: each definition has the same name, file and line."""
        exec(f"@ga.activation\ndef mine(x): return {source}", cell := {"ga": ga, **constants})
        return cell["mine"]

    def closing_over(factor):
        return ga.activation(lambda x: factor * x)

    ops = [define("x * k", k=2), define("x * k", k=3), define("x + k", k=3), closing_over(2), closing_over(3)]
    assert [backend.call(op, np.float32([10])).item() for op in ops] == [20, 30, 13, 20, 30]
    assert len(set(ops[:3])) == 3


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        pytest.param(lambda x: x if x > 0 else 0, "where", id="if"),
        pytest.param(lambda x: max(x, 0), "where|maximum", id="max"),
        pytest.param(lambda x: np.where(0 < x < 1, x, 0), "&|where", id="chained comparison"),
        pytest.param(lambda x: math.exp(x), r"np\.|NumPy", id="math"),
        pytest.param(lambda x: np.arccos(x), "arccos", id="another ufunc"),
        pytest.param(lambda x: x - np.mean(x), "mean", id="reduction"),
        pytest.param(lambda x: x - x.max(), "max", id="method"),
        pytest.param(lambda x: x[0], "exp", id="indexing"),
        pytest.param(lambda x: x * np.ones(3), "array", id="array constant"),
        pytest.param(lambda x: ga.softmax(x), "softmax", id="softmax"),
        pytest.param(lambda x: ga.softmax(x, scale=x), "scale; it may only call elementwise", id="its scale"),
        pytest.param(lambda x: None, "result", id="no result"),
        pytest.param(lambda x, beta=1.0: beta * x, "keyword", id="positional parameter"),
    ],
)
def test_anything_else_says_what_to_write(formula, advice):
    with pytest.raises(TypeError, match=advice):
        ga.activation(formula)(normal(3))


def test_a_tiny_partial_derivative_survives_a_huge_one(backend):
    softplus = ga.activation(lambda x: np.log1p(np.exp(x)))
    sigmoid = ga.activation(lambda x: 1 / (1 + np.exp(-x)))
    one = np.float32([1])
    np.testing.assert_allclose(backend.call(softplus.backward, np.float32([88.5]), one), 1, rtol=1e-6)
    np.testing.assert_allclose(backend.call(sigmoid.backward, np.float32([-50]), one), np.exp(-50), rtol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [lambda x: x % 3, lambda x: x % -0.1, lambda x: x // 0.1, lambda x: x * ((x > 1) + (x > 0))],
    ids=["remainder", "negative modulus", "floor", "sum of conditions"],
)
def test_exact_operations_match_numpy(backend, formula):
    x = np.float32([-7.5, 0, 1, 2, 7, 1e5])
    np.testing.assert_array_equal(backend.call(ga.activation(formula), x), formula(x))


def test_a_remainder_is_exact_for_huge_numbers():
    x = np.float32([1e8, 1e15, -1e30])
    np.testing.assert_array_equal(ga.activation(lambda x: x % 3)(x), x % 3)


@pytest.mark.parametrize("n", [2, 3, -1, 0, 2.5, 5000001, inf])
def test_a_run_time_power_matches_numpy(backend, n):
    power = ga.activation(lambda x, *, n=2: x**n)
    x = np.float32([-inf, -3, -1, 0, 1e-12, 1, 10, 1000, 1e12, inf, nan])
    with np.errstate(all="ignore"):
        want = np.float32(wide(x) ** n)
    np.testing.assert_allclose(backend.call(power, x, n=n), want, rtol=3e-7)


def scaled_by(constant):
    return ga.activation(lambda x: constant[0] * x)


def test_a_pullback_keeps_the_constants_of_its_forward_call():
    constant = [2.0]
    op = scaled_by(constant)
    _, alone = op.vjp([1.0])
    _, fused = ga.gated.vjp([1.0], [1.0], activation=op)
    constant[0] = 5.0
    assert (alone([1.0]), fused([1.0])[0], op([1.0])) == (2, 2, 5)


def test_formulas_that_agree_for_now_are_not_confused():
    constant = [1.0]
    first, second = (ga.gated.bind(activation=scaled_by(c)) for c in ([1.0], constant))
    constant[0] = 5.0
    assert (first([1.0], [1.0]), second([1.0], [1.0])) == (1, 5)


def test_dense_writes_nothing_if_the_formula_is_refused():
    out = np.full((1, 1), 7.0)
    with pytest.raises(TypeError, match="needs k"):
        ga.dense([[2.0]], [[1.0]], activation=ga.activation(lambda x, *, k: k * x), out=out)
    assert out == 7
