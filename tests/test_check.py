"""`ga.check` tells a sound activation from an unsound one."""

import numpy as np
import pytest

import gpuact as ga


@ga.activation
def half_sigmoid(x):
    return ga.sigmoid(x) / 2


@ga.activation
def overflowing_softplus(x):
    return np.log1p(np.exp(x))


@ga.activation
def cancelling_elu(x):
    return np.where(x > 0, x, np.exp(x) - 1)


@ga.activation
def undefined_below_zero(x):
    return np.sqrt(x)


@half_sigmoid.derivative
def wrong_derivative(x):
    return ga.sigmoid(x) * ga.sigmoid(-x)


@ga.activation
def snake(x):
    return x + np.sin(x) ** 2


@ga.activation
def naive_softplus(x):
    return np.log(1 + np.exp(np.minimum(x, 80)))


@pytest.mark.parametrize(
    "op", [ga.gelu, ga.grad(ga.gelu), ga.hardsigmoid, ga.cube, half_sigmoid, snake], ids=str
)
def test_sound_ops_pass(op):
    report = ga.check(op)
    assert report.ok is True, report


def test_an_overflow_that_no_network_reaches_is_listed_but_passes():
    report = ga.check(ga.activation(lambda x: 0.9 * ga.relu(x) ** 2))
    assert report.ok
    assert "[1.845e+19, " in str(report)


def test_a_derivative_is_held_to_the_bounds_of_its_order():
    assert [m.bound for m in ga.check(ga.grad(ga.gelu)).measurements[:2]] == [8, 64]


def test_several_arrays_are_refused_with_advice():
    with pytest.raises(TypeError, match=r"takes x, a; .*lambda x"):
        ga.check(ga.activation(lambda x, a: a * x))


@pytest.mark.parametrize(
    "op",
    [cancelling_elu, naive_softplus, wrong_derivative, ga.grad(wrong_derivative)],
    ids=["cancels at 0", "cancels in a tail", "wrong derivative", "its grad"],
)
def test_inaccurate_ops_fail(op):
    assert ga.check(op).ok is False


@pytest.mark.parametrize(
    ("op", "symptom"), [(overflowing_softplus, "inf"), (undefined_below_zero, "nan")], ids=str
)
def test_nan_and_inf_are_reported(op, symptom):
    report = ga.check(op)
    assert not report.ok
    assert symptom in str(report).lower()


def test_the_report_is_a_table_in_a_terminal_and_a_notebook():
    report = ga.check(ga.gelu)
    assert "<table" in report._repr_html_()
    for text in (str(report), repr(report), report._repr_html_()):
        assert all(word in text.lower() for word in ("gelu", "forward", "backward"))
