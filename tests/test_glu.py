"""glu with any activation, and with either half as the gate."""

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import assert_close, normal


@pytest.mark.parametrize("gate", ["first", "second"])
@pytest.mark.parametrize(
    ("axis", "params"), [(-1, {"activation": "silu", "beta": 1.5}), (0, {"activation": ga.relu})]
)
def test_a_packed_gate_is_the_gated_op_on_its_halves(backend, gate, axis, params):
    x, order = normal((6, 142)), slice(None, None, 1 if gate == "first" else -1)
    halves = np.split(x, 2, axis)[order]
    dy = normal(halves[0].shape, seed=1)
    y, dx = ga.gated(*halves, **params), np.concatenate(ga.gated.backward(*halves, dy, **params)[order], axis)
    op = ga.glu.bind(axis=axis, gate=gate, **params)
    got, pullback = op.vjp(backend.put(x))
    assert_close(backend.get(got), y, np.float32)
    assert_close(backend.get(pullback(backend.put(dy))), dx, np.float32)
    x = backend.put(x)
    assert_close(backend.get(op.backward(x, backend.put(dy), out=x)), dx, np.float32)


def test_a_packed_gate_takes_a_users_formula():
    x = normal((6, 142))
    got = ga.glu(x, activation=ga.activation(lambda x: x * x + 1), gate="first")
    assert_close(got, (x[:, :71] ** 2 + 1) * x[:, 71:], np.float32)
    with pytest.raises(ValueError, match="gate"):
        ga.glu(x, gate="left")
