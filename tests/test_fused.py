"""bias_act, prelu, gated, glu and dense."""

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests import fused_table as table
from tests.arrays import (
    HALF_DTYPES,
    as_tuple,
    assert_close,
    assert_equal,
    assert_identical,
    cast,
    each_dtype,
    each_half_dtype,
    epsilon,
    normal,
    normals,
    peak_bytes,
    wide,
)
from tests.fused_table import case

WITH_A_VECTOR = [
    case(table.bias_act, (37, 771), (771,), activation=ga.gelu),
    case(table.prelu, (37, 771), (771,)),
]


def assert_matches_reference(backend, case, inputs):
    """Forward, backward and vjp. Each gradient has the dtype of its input, and no input changes."""
    want_y, want_pullback = case.reference(*map(wide, inputs), **case.params)
    dy = normal(np.shape(want_y), inputs[0].dtype, seed=9)
    arguments = tuple(map(backend.put, (*inputs, dy)))
    vjp_y, pullback = case.op.vjp(*arguments[:-1])
    for y, gradients in [
        (case.op(*arguments[:-1]), case.op.backward(*arguments)),
        (vjp_y, pullback(arguments[-1])),
    ]:
        assert_close(backend.get(y), want_y, dy.dtype)
        for got, want, source in zip(as_tuple(gradients), want_pullback(wide(dy)), inputs, strict=True):
            assert_close(backend.get(got), want, source.dtype)
    assert_identical(backend.get(arguments), (*inputs, dy))


@pytest.mark.parametrize("case", table.CASES, ids=str)
def test_awkward_shapes(backend, case):
    assert_matches_reference(backend, case, case.inputs(np.float32))


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, np.float64])
@pytest.mark.parametrize("case", [*WITH_A_VECTOR, case(table.gated, 771, 771, activation=ga.silu)], ids=str)
def test_other_dtypes(backend, case, dtype):
    assert_matches_reference(backend, case, case.inputs(dtype))


@pytest.mark.parametrize(("case", "dtype"), list(zip(WITH_A_VECTOR, HALF_DTYPES, strict=True)), ids=str)
def test_float32_vector_beside_16_bit_x(backend, case, dtype):
    x, vector = case.inputs(np.float32)
    assert_matches_reference(backend, case, [cast(x, dtype), vector])


@each_dtype
def test_dense_in_every_dtype(backend, dtype):
    """Small integers make the matmul exact, so that its rounding does not hide a fault."""
    layer = case(table.dense, (6, 40), (40, 5), (5,), activation=ga.relu)
    x, w, b, dy = (np.sign(array) for array in normals(*layer.shapes, (6, 5), dtype=dtype))
    y, pullback = table.dense(wide(x), wide(w), wide(b), activation=ga.relu)
    got = backend.call(layer.op, x, w, b), *backend.call(layer.op.backward, x, w, b, dy)
    for result, want in zip(got, (y, *pullback(wide(dy))), strict=True):
        assert_close(result, want, dtype, scale=0)


def test_dense_without_a_bias(backend):
    x, w, dy = normals((5, 3), (3, 4), (5, 4))
    zero = np.zeros(4, np.float32)
    assert_equal(backend.call(ga.relu_layer, x, w), backend.call(ga.relu_layer, x, w, zero))
    want = backend.call(ga.relu_layer.backward, x, w, zero, dy)
    _, pullback = ga.relu_layer.vjp(backend.put(x), backend.put(w))
    for dx, dw, db in (
        backend.call(ga.relu_layer.backward, x, w, None, dy),
        backend.get(pullback(backend.put(dy))),
    ):
        assert_identical((dx, dw), want[:2])
        assert db is None


def test_dense_overflows_without_a_warning():
    assert_equal(ga.relu_layer(np.float16([[6e4, 6e4]]), np.float16([[2, -2], [2, -2]])), [[inf, 0]])


@each_half_dtype
def test_rounds_to_16_bits_once(backend, dtype):
    big = 2 / epsilon(dtype)  # big + 1 has no 16-bit form
    shrink = ga.bias_act.bind(activation=ga.softshrink, lambd=big)
    assert_equal(backend.call(shrink, cast([big], dtype), cast([1], dtype)), [1])

    gate, up = normals(1000, 1000, dtype=dtype)
    want = np.maximum(cast(gate, np.float32), 0) ** 2 * cast(up, np.float32)
    assert_equal(backend.call(ga.gated, gate, up, activation=ga.squared_relu), cast(want, dtype))


def test_ways_to_name_the_activation(backend):
    gate, up = normals(50, 50)
    want = backend.call(ga.gated, gate, up, activation=ga.gelu.bind(approximate="tanh"))
    assert_identical(backend.call(ga.geglu, gate, up, approximate="tanh"), want)
    assert_identical(backend.call(ga.gated, gate, up, activation="gelu_new"), want)
    assert_identical(backend.call(ga.gated, gate, up, activation="gelu", approximate="tanh"), want)


@pytest.mark.parametrize("width", [1, 3, 64, 771])
def test_packed_halves(backend, width):
    def halves(packed):
        return packed[..., :width], packed[..., width:]

    h, dy = normals((2, 5, 2 * width), (2, 5, width))
    packed, dh = backend.put(h), backend.put(h)
    assert_identical(backend.get(ga.swiglu(*halves(packed))), backend.call(ga.swiglu, *halves(h)))
    ga.swiglu.backward(*halves(packed), backend.put(dy), out=halves(dh))
    assert_identical(halves(backend.get(dh)), backend.call(ga.swiglu.backward, *halves(h), dy))


def test_prelu_at_zero_and_nan(backend):
    x, weight = np.float32([0, -0.0, nan, inf]), np.float32([0.25] * 4)
    assert_equal(backend.call(ga.prelu, x, weight), [0, 0, nan, inf])
    assert_equal(
        backend.call(ga.prelu.backward, x, weight, np.ones_like(x)), [[0.25, 0.25, nan, 1], [0, 0, nan, 0]]
    )


def test_a_dead_relu_stops_an_infinite_gradient(backend):
    x, bias, dy = np.float32([[-2], [2]]), np.float32([1]), np.float32([[inf], [5]])
    dx, dbias = backend.call(ga.bias_act.backward, x, bias, dy, activation=ga.relu)
    assert (dx.tolist(), dbias.tolist()) == ([[0], [5]], [5])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x, y, v, h: ga.bias_act(x, v, activation=ga.gelu, out=y), id="bias_act"),
        pytest.param(
            lambda x, y, v, h: ga.bias_act.backward(x, v, y, activation=ga.gelu, out=(y, v)), id="dbias"
        ),
        pytest.param(lambda x, y, v, h: ga.prelu(x, v, out=y), id="prelu"),
        pytest.param(lambda x, y, v, h: ga.prelu.backward(x, v, y, out=(y, v)), id="dweight"),
        pytest.param(lambda x, y, v, h: ga.swiglu(*np.hsplit(h, 2), out=y), id="packed halves"),
        pytest.param(
            lambda x, y, v, h: ga.swiglu.backward(*np.hsplit(h, 2), y, out=tuple(np.hsplit(h, 2))),
            id="packed halves backward in place",
        ),
    ],
)
def test_no_temporary_of_the_size_of_the_input(call, dtype):
    x, y, vector, packed = (np.zeros(s, dtype) for s in [(4096, 256), (4096, 256), 256, (4096, 512)])
    assert peak_bytes(lambda: call(x, y, vector, packed)) < x.nbytes / 4
