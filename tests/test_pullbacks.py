"""vjp: what a pullback returns, and what it keeps."""

import weakref

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests.arrays import assert_close, assert_equal, assert_identical, cast, each_dtype, normal, normals
from tests.op_table import each_row

BITS_KEPT = {
    ga.relu: 1,
    ga.leaky_relu: 1,
    ga.relu6: 1,
    ga.thresholded_relu.bind(cutoff=1.0): 1,
    ga.relu.bind(threshold=-1.5, negative_slope=0.3): 1,
    ga.relu.bind(max_value=2.0, negative_slope=0.25): 2,
}
each_masked_op = pytest.mark.parametrize("op", BITS_KEPT, ids=str)


def assert_agrees_with_backward(backend, op, x, dy):
    y, pullback = op.vjp(x)
    assert_equal(backend.get(y), backend.get(op(x)))
    for _ in range(2):
        assert_equal(backend.get(pullback(dy)), backend.get(op.backward(x, dy)))


@each_row
def test_agrees_with_forward_and_backward(backend, row):
    x = cast([*normal(100), *row.kinks, -0.0, inf, -inf], np.float32)
    assert_agrees_with_backward(backend, row.op, backend.put(x), backend.put(normal(x.shape, seed=1)))


@each_dtype
def test_masks_of_every_length(backend, dtype):
    for shape in [(), 0, 1, 7, 8, 9, 31, 33, 64, 65, 771, (3, 5), 200_003]:
        assert_agrees_with_backward(backend, ga.relu, *map(backend.put, normals(shape, shape, dtype=dtype)))


LAYOUTS = {
    "plain": lambda a: a.reshape(-1)[: 35 * 35].reshape(35, 35),
    "transposed": lambda a: LAYOUTS["plain"](a).T,
    "stepped": lambda a: a[::2, ::-2],
}


@pytest.mark.parametrize("dy_layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("x_layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("op", [ga.relu, ga.relu.bind(max_value=2.0, negative_slope=0.25)], ids=str)
def test_a_mask_fits_a_dy_of_another_layout(backend, op, x_layout, dy_layout):
    x, dy = map(backend.put, normals((70, 70), (70, 70)))
    assert_agrees_with_backward(backend, op, x_layout(x), dy_layout(dy))


@each_masked_op
def test_a_mask_is_all_that_is_kept(backend, op):
    x = backend.put(normal((128, 512)))
    y, pullback = op.vjp(x)
    assert pullback.nbytes == BITS_KEPT[op] * x.size // 8
    references = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("activation", [ga.relu, ga.relu.bind(max_value=2.0, negative_slope=0.25)], ids=str)
def test_fused_ops_keep_a_mask_of_the_pre_activation(backend, activation):
    x, w, bias = map(backend.put, normals((128, 512), (512, 512), 512))
    for _, pullback in (
        ga.bias_act.vjp(x, bias, activation=activation),
        ga.dense.vjp(x, w, bias, activation=activation),
    ):
        assert pullback.nbytes == BITS_KEPT[activation] * x.size // 8


@each_masked_op
def test_a_mask_passes_dy_on_at_a_nan(backend, op):
    y, pullback = op.vjp(backend.put(np.float32([nan, -nan])))
    assert_equal(backend.get((y, pullback(backend.put(np.float32([3, 4]))))), [[nan, nan], [3, 4]])


def test_a_mask_stops_an_infinite_gradient(backend):
    _, pullback = ga.relu6.vjp(backend.put(np.float32([-1, 7, 1])))
    assert_equal(backend.get(pullback(backend.put(np.float32([inf, inf, inf])))), [0, 0, inf])


def test_other_pullbacks_keep_only_what_they_must(backend):
    x, up = map(backend.put, normals((8, 64), (8, 64)))
    assert ga.gelu.vjp(x)[1].nbytes == ga.swiglu.vjp(x, up)[1].nbytes == 0
    assert ga.softmax.vjp(x)[1].nbytes == x.nbytes
    assert ga.swiglu.vjp(x, up, out=up)[1].nbytes == up.nbytes


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ga.relu, [(9, 9)]),
        (ga.gelu, [(9, 9)]),
        (ga.softmax, [(9, 9)]),
        (ga.swiglu, [(9, 9), (9, 9)]),
        (ga.prelu, [(9, 9), 9]),
        (ga.bias_act.bind(activation=ga.relu), [(9, 9), 9]),
        (ga.bias_act.bind(activation=ga.gelu), [(9, 9), 9]),
        (ga.dense.bind(activation=ga.relu), [(9, 9), (9, 9), 9]),
        (ga.dense.bind(activation=ga.gelu), [(9, 9), (9, 9), 9]),
    ],
    ids=str,
)
@pytest.mark.parametrize("step", [1, -1], ids=["same", "reversed"])
def test_out_may_overwrite_the_input(backend, op, shapes, step):
    *inputs, dy = map(backend.put, normals(*shapes, (9, 9)))
    y, pullback = op.vjp(*inputs)
    want = backend.get(y), backend.get(pullback(dy))
    out = inputs[0][::step]
    y, pullback = op.vjp(*inputs, out=out)
    assert y is out
    assert_close(backend.get(y), want[0], np.float32)
    assert_identical(backend.get(pullback(dy)), want[1])


@pytest.mark.parametrize("op", [ga.relu, ga.gelu], ids=str)
def test_a_pullback_takes_out(backend, op):
    x, dy = map(backend.put, normals(100, 100))
    want = backend.get(op.backward(x, dy))
    assert op.vjp(x)[1](dy, out=dy) is dy
    assert_equal(backend.get(dy), want)


@pytest.mark.parametrize("activation", [ga.relu, ga.gelu], ids=str)
def test_dense_never_repeats_its_forward_matmul(activation):
    """A repeat would see the changed x, and dx would change with it."""
    x, w, b, dy = normals((5, 3), (3, 4), 4, (5, 4))
    _, pullback = ga.dense.vjp(x, w, b, activation=activation)
    dx, _, _ = pullback(dy)
    x *= -1
    assert_identical(pullback(dy)[0], dx)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x: setattr(x, "shape", (20, 4)), id="reshaped"),
        pytest.param(lambda x: x.resize((1000, 8), refcheck=False), id="grown"),
        pytest.param(lambda x: x.resize((1, 8), refcheck=False), id="shrunk"),
        pytest.param(lambda x: setattr(x, "dtype", np.int32), id="reinterpreted"),
    ],
)
@pytest.mark.parametrize("op", [ga.gelu, ga.softmax], ids=str)
def test_a_kept_array_that_has_changed_is_refused(op, change):
    x, dy, room = *normals((10, 8), (10, 8)), np.zeros((2000, 8), np.float32)
    y, pullback = op.vjp(x)
    pullback(dy, out=np.empty_like(dy))
    change(y if op == ga.softmax else x)
    with pytest.raises(ValueError, match="unchanged"):
        pullback(dy, out=room[:10])
    assert not room.any()
