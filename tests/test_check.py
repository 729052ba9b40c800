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


@pytest.mark.parametrize("op", [ga.gelu, ga.relu6, ga.hardsigmoid, ga.cube, half_sigmoid], ids=str)
def test_sound_ops_pass(op):
    report = ga.check(op)
    assert report.ok is True, report


@pytest.mark.parametrize("op", [cancelling_elu, wrong_derivative], ids=["cancels", "wrong derivative"])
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
