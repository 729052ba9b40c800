"""`ga.grad` gives derivatives of any order, as ops."""

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests.accuracy import Exact, inputs, sweep
from tests.arrays import assert_close, assert_equal, assert_identical, cast, normal, normals, wide
from tests.backends import CPU
from tests.definitions import mp
from tests.op_table import ROWS, each_row, row_of

BOUND = 64

# By name, at −inf and inf. All others tend to 0.
LIMITS = {"squared_relu": (0, 2), "cube": (-inf, inf), "celu-alpha=-2.0": (-inf, 0)}

# By name and kink. At all others it is 0.
AT_KINKS = {
    "elu": {0: 1},
    "elu-alpha=0.3": {0: 0.3},
    "celu": {0: 1},
    "celu-alpha=0.3": {0: 1 / 0.3},
    "celu-alpha=-2.0": {0: -0.5},
    "selu": {0: 1.7580993408473766},
}


def second(op):
    return ga.grad(ga.grad(op))


def exact_derivatives(row, x, count):
    """f″ and those that follow, from differences of the slope, with enough bits for all that cancels."""
    with mp.workprec(300 + 100 * count):
        points = np.frompyfunc(mp.mpf, 1, 1)(wide(x))
        step = points * mp.mpf(2) ** -70
        slopes = np.array([row.evaluate(points + k * step, x.dtype)[1] + 0 * step for k in range(count + 1)])
        return [np.diff(slopes, n, axis=0)[0] / step**n for n in range(1, count + 1)]


@np.errstate(all="ignore")
def assert_within_bound(got, x, value, next_derivative):
    units = Exact.split(value, 2.0**-24 * wide(x) * next_derivative).units(got)
    assert units.max() <= BOUND, f"{units.max():.3g} units at {x[units.argmax()]!r}"


def assert_second_derivative_is_accurate(backend, row):
    x = sweep(np.float32, 128)
    x = x[np.isfinite(x) & (x != 0) & ~np.isin(x, cast(list(row.kinks), np.float32))]
    assert_within_bound(backend.call(second(row.op), x), x, *exact_derivatives(row, x, 2))


@each_row
def test_second_derivative_against_mpmath(row):
    assert_second_derivative_is_accurate(CPU, row)


@pytest.mark.parametrize("op", [ga.gelu, ga.silu, ga.mish, ga.rational_tanh, ga.softplus], ids=str)
def test_second_derivative_on_the_gpu(cuda, op):
    assert_second_derivative_is_accurate(cuda, row_of(op))


@each_row
def test_second_derivative_in_float64_keeps_tails_that_float32_loses(row):
    x = np.outer([-1, 1], [1e-9, 0.7, 13, 17, 90, 400, 1.4e6, 1.6e6, 1e9, 1e20]).ravel()
    (want,) = wide(exact_derivatives(row, x, 1))
    np.testing.assert_allclose(second(row.op)(x), want, rtol=1e-11, atol=1e-90)


@pytest.mark.parametrize("row", [row for row in ROWS if not row.kinks], ids=str)
@np.errstate(all="ignore")
def test_second_derivative_densely_against_float64(row):
    x, step = inputs(row, np.float32), 2.0**-30
    x, op = x[x != 0], second(row.op)
    in_float64 = op.bind(**{k: float(np.float32(v)) for k, v in op.params.items() if isinstance(v, float)})
    value = in_float64(wide(x))
    assert_within_bound(op(x), x, value, (in_float64(wide(x) * (1 + step)) - value) / (step * wide(x)))


@each_row
def test_second_derivative_at_infinity_kinks_and_nan(row):
    at_kinks = dict.fromkeys(row.kinks, 0) | AT_KINKS.get(str(row), {})
    got = second(row.op)(np.float32([-inf, inf, nan, *at_kinks]))
    np.testing.assert_allclose(got, [*LIMITS.get(str(row), (0, 0)), nan, *at_kinks.values()], rtol=1e-6)


@each_row
def test_the_first_derivative_is_backward_of_ones(row):
    x = np.float32([*sweep(np.float32, 512), *row.kinks, -inf, inf, nan])
    assert_equal(ga.grad(row.op)(x), row.op.backward(x, np.ones_like(x)))


def test_backward_of_a_derivative_is_dy_times_the_next(backend):
    x, dy = normals(50, 50)
    x[0], dy[0] = 22, 1
    dx = backend.call(ga.grad(ga.silu).backward, x, dy)
    assert_close(dx, dy * second(ga.silu)(x), np.float32)
    assert dx[0] == pytest.approx(-5.579e-9, rel=1e-4)


@pytest.mark.parametrize(
    "op", [ga.tanh, ga.gelu, ga.mish, ga.silu.bind(beta=-2.7), ga.rational_tanh], ids=str
)
def test_orders_three_and_four(op):
    x = normal(20, np.float64)
    third = ga.grad(second(op))
    for derivative, want in zip(
        (third, ga.grad(third)), exact_derivatives(row_of(op), x, 3)[1:], strict=True
    ):
        np.testing.assert_allclose(derivative(x), wide(want), rtol=1e-10)
        assert_equal(derivative([-inf, inf, nan]), [0, 0, nan])


def test_softplus_keeps_its_third_derivative_near_zero():
    np.testing.assert_allclose(
        ga.grad(second(ga.softplus))(np.float32([-1e-8, 1e-20])), [1e-8 / 8, -1e-20 / 8], 1e-6
    )


@pytest.mark.parametrize("formula", [abs, np.sign, lambda x: np.copysign(x, -1), lambda x: np.sqrt(abs(x))])
def test_a_flat_kink_has_no_curvature(formula):
    assert second(ga.activation(lambda x: formula(x)))(0.0) == 0


def test_mixed_partial_derivatives_are_not_summed(backend):
    wave, (x, a) = ga.activation(lambda x, a: np.sin(a * x)), normals((4, 9), 9)
    t = wide(x) * a
    assert_close(backend.call(ga.grad(wave, wrt=1), x, a), x * np.cos(t), np.float32, scale=200)
    assert_close(
        backend.call(ga.grad(ga.grad(wave, wrt=1)), x, a), np.cos(t) - t * np.sin(t), np.float32, scale=200
    )


def test_a_derivative_is_an_op_like_any_other():
    op, (x, bias) = ga.grad(ga.elu.bind(alpha=2.0)), normals((3, 5), 5)
    assert (repr(op), dict(op.params)) == ("grad(elu)(alpha=2.0)", {"alpha": 2.0})
    assert {op, ga.grad("elu").bind(alpha=2.0)} == {op} != {ga.grad(op)}
    assert_identical(ga.bias_act(x, bias, activation=op), op.inplace(x + bias))
    assert_close(
        ga.activation(lambda x: x * op(x)).backward(x, 1 + 0 * x), op(x) + x * ga.grad(op)(x), np.float32
    )


def test_higher_orders_follow_a_hand_written_derivative():
    op = ga.activation(lambda x: np.floor(x)).derivative(lambda x: x**3)
    assert [ga.grad(op)(2.0), second(op)(2.0), ga.grad(second(op))(2.0)] == [8, 12, 12]


@pytest.mark.parametrize(
    ("op", "wrt", "error", "words"),
    [
        (ga.softmax, 0, TypeError, "softmax is not an elementwise"),
        (ga.glu, 0, TypeError, "glu"),
        (np.tanh, 0, TypeError, "activation"),
        (ga.relu, 1, ValueError, "wrt is 1"),
        (ga.swiglu, "up", TypeError, "wrt"),
    ],
)
def test_what_has_no_such_derivative_is_refused(op, wrt, error, words):
    with pytest.raises(error, match=words):
        ga.grad(op, wrt=wrt)
