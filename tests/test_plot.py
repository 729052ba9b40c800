"""`ga.plot` draws what the ops compute."""

import io

import numpy as np
import pytest

import gpuact as ga

pyplot = pytest.importorskip("matplotlib.pyplot", reason="needs Matplotlib")


@ga.activation
def snake(x):
    return x + np.sin(x) ** 2


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def is_drawn(axes, function):
    curves = (line.get_xydata().T for line in axes.lines)
    return any(len(x) > 50 and np.allclose(y, function(x), atol=1e-5) for x, y in curves)


def test_draws_the_value_and_the_derivative_of_each_op():
    ops = ga.gelu, ga.elu.bind(alpha=0.3), snake, ga.grad(ga.gelu)
    figure = ga.plot(*ops)
    values, derivatives = figure.axes
    for op in ops:
        assert is_drawn(values, op)
        assert is_drawn(derivatives, lambda x, op=op: op.backward(x, np.ones_like(x)))
    assert {str(op) for op in ops} <= {text.get_text() for text in figure.findobj(pyplot.Text)}
    figure.savefig(io.BytesIO(), format="png")


def test_only_elementwise_ops_can_be_drawn():
    with pytest.raises((TypeError, ValueError), match="elementwise"):
        ga.plot(ga.softmax)
