"""However `out` overlaps an input, the result is as if the inputs were read first."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuact as ga
from tests.arrays import as_tuple, assert_close, assert_identical, normal, normals

SIDE = 300  # large enough for several threads
OVERLAPS = {
    "same": (lambda a: a, lambda a: a),
    "one ahead": (lambda a: a.reshape(-1)[:-1], lambda a: a.reshape(-1)[1:]),
    "one behind": (lambda a: a.reshape(-1)[1:], lambda a: a.reshape(-1)[:-1]),
    "a row ahead": (lambda a: a[:-1], lambda a: a[1:]),
    "reversed": (lambda a: a, lambda a: a[::-1, ::-1]),
    "transposed": (lambda a: a, lambda a: a.T),
    "spread out": (lambda a: a[:, : SIDE // 2], lambda a: a[:, ::2]),
    "interleaved": (lambda a: a[:, ::2], lambda a: a[:, 1::2]),
}


@pytest.mark.parametrize(("read", "write"), OVERLAPS.values(), ids=OVERLAPS)
@pytest.mark.parametrize("op", [ga.gelu, ga.softmax], ids=str)
def test_out_overlaps_the_input(backend, op, read, write):
    base = normal((SIDE, SIDE))
    shared = backend.put(base)
    write(base)[...] = backend.get(op(read(shared)))
    op(read(shared), out=write(shared))
    assert_close(backend.get(shared), base, np.float32, scale=np.abs(base))


@given(st.integers(1, 100), st.data())
def test_any_slices_of_one_array(backend, length, data):
    def draw_slice():
        start, step = data.draw(st.integers(0, 20)), data.draw(st.sampled_from([1, 2, -1, -2]))
        return lambda a: a[start :: abs(step)][:length][:: step // abs(step)]

    x, dy, out = draw_slice(), draw_slice(), draw_slice()
    base = normal(220)
    shared = backend.put(base)
    ga.gelu.backward(x(shared), dy(shared), out=out(shared))
    out(base)[...] = backend.call(ga.gelu.backward, x(base), dy(base))
    assert_identical(backend.get(shared), base)


MATRIX = (40, 40)
BIASED_GELU = ga.bias_act.bind(activation=ga.gelu)


@pytest.mark.parametrize(
    ("function", "shapes", "overwritten"),
    [
        pytest.param(ga.gelu.backward, [MATRIX] * 2, [0], id="dx is x"),
        pytest.param(ga.softmax.backward, [MATRIX] * 2, [0], id="softmax dx is x"),
        pytest.param(ga.softmax.backward, [MATRIX] * 2, [1], id="softmax dx is dy"),
        pytest.param(ga.swiglu, [MATRIX] * 2, [1], id="y is up"),
        pytest.param(ga.swiglu.backward, [MATRIX] * 3, [1, 0], id="dgate is up, dup is gate"),
        pytest.param(ga.swiglu.backward, [MATRIX] * 3, [2, 1], id="dgate is dy, dup is up"),
        pytest.param(ga.glu.backward, [MATRIX, (40, 20)], [0], id="glu dx is x"),
        pytest.param(BIASED_GELU.backward, [MATRIX, 40, MATRIX], [2, 1], id="dx is dy, dbias is bias"),
        pytest.param(ga.prelu.backward, [MATRIX, 40, MATRIX], [0, 1], id="dx is x, dweight is weight"),
        pytest.param(ga.relu_layer, [MATRIX, MATRIX, 40], [0], id="dense y is x"),
        pytest.param(ga.relu_layer.backward, [MATRIX, MATRIX, 40, MATRIX], [0, 1, 2], id="dx is x, dw is w"),
        pytest.param(ga.relu_layer.backward, [MATRIX, MATRIX, 40, MATRIX], [1, 0, 2], id="dx is w, dw is x"),
    ],
)
def test_outputs_are_inputs(backend, function, shapes, overwritten):
    arrays = normals(*shapes)
    want = as_tuple(backend.call(function, *arrays))
    inputs = tuple(map(backend.put, arrays))
    outs = tuple(inputs[index] for index in overwritten)
    results = as_tuple(function(*inputs, out=outs if len(outs) > 1 else outs[0]))
    for index, result, expected in zip(overwritten, results, want, strict=True):
        assert result is inputs[index]
        arrays[index] = expected
    assert_identical(backend.get(inputs), tuple(arrays))


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        pytest.param(BIASED_GELU, lambda a, other: (a, a[0]), id="bias is a row of x"),
        pytest.param(ga.prelu, lambda a, other: (a, a[0, :1]), id="weight is an element of x"),
        pytest.param(ga.relu_layer, lambda a, other: (other, other, a[0]), id="b is a row of out"),
    ],
)
def test_out_covers_a_vector_that_every_row_needs(backend, function, inputs):
    shared, other = map(backend.put, normals(MATRIX, MATRIX))
    want = backend.get(function(*inputs(shared, other)))
    assert_identical(backend.get(function(*inputs(shared, other), out=shared)), want)


def test_glu_may_overwrite_either_half(backend):
    x = normal(MATRIX)
    for start in (0, 10, 20):
        shared = backend.put(x)
        y = ga.glu(shared, out=shared[:, start : start + 20])
        assert_identical(backend.get(y), backend.call(ga.glu, x))


def test_identity_returns_a_new_array(backend):
    x = backend.put(normal(10))
    ga.relu.inplace(ga.identity(x))
    assert_identical(backend.get(x), normal(10))
