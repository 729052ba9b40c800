"""Dask arrays go in and come out lazily."""

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import as_tuple, assert_close, assert_identical, each_dtype, normal, normals
from tests.processes import run_script

da = pytest.importorskip("dask.array", reason="needs Dask")
dask = pytest.importorskip("dask", reason="needs Dask")

SHAPE = (12, 35)


@ga.activation
def affine(x, scale, shift):
    return np.tanh(scale * x) + shift


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(array, seed=0):
    return da.from_array(array, chunks=(2, 5 + seed, 16 - seed)[3 - array.ndim :])


def lazily(function, *arrays, **params):
    """Each argument has its own chunks, and nothing may be computed until the result is asked for."""
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed too early")):
        results = as_tuple(function(*(chunked(array, k) for k, array in enumerate(arrays)), **params))
    assert all(isinstance(result, da.Array) for result in results)
    computed = tuple(map(np.asarray, dask.compute(*results)))
    assert [(y.dtype, y.shape) for y in results] == [(y.dtype, y.shape) for y in computed]
    return computed


def assert_as_eager(function, *arrays, **params):
    pairs = zip(lazily(function, *arrays, **params), as_tuple(function(*arrays, **params)), strict=True)
    for got, want in pairs:
        assert_close(got, want, want.dtype)


def assert_both_ways_as_eager(op, *arrays, **params):
    y = op(*arrays, **params)
    assert_as_eager(op, *arrays, **params)
    assert_as_eager(op.backward, *arrays, np.asarray(normal(y.shape, y.dtype, seed=9)), **params)


@pytest.mark.parametrize(
    ("function", "count", "params"),
    [
        pytest.param(ga.gelu, 1, {"approximate": "tanh"}, id="forward"),
        pytest.param(ga.elu.bind(alpha=0.3).backward, 2, {}, id="backward"),
        pytest.param(ga.swiglu, 2, {"beta": 2.0}, id="gated"),
        pytest.param(ga.gated.backward, 3, {"activation": "silu"}, id="gated backward"),
        pytest.param(ga.sigmoid.backward_from_output, 2, {}, id="from the output"),
        pytest.param(ga.grad(ga.silu).backward, 2, {}, id="grad"),
    ],
)
def test_elementwise(function, count, params):
    arrays = normals(*[SHAPE] * count)
    assert_identical(lazily(function, *arrays, **params), function(*arrays, **params))


@each_dtype
def test_every_dtype(dtype):
    assert_identical(lazily(ga.gelu, normal(SHAPE, dtype)), ga.gelu(normal(SHAPE, dtype)))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("op", [ga.softmax, ga.log_softmax], ids=str)
def test_softmax_along_an_axis_that_is_split(op, axis):
    x, dy = normals(SHAPE, SHAPE)
    x[0], x[1, :20], x[2, [3, 30]] = -np.inf, -np.inf, np.inf
    assert_close(*lazily(op, x, axis=axis), op(x, axis=axis), np.float32)
    assert_close(*lazily(op.backward, x, dy, axis=axis), op.backward(x, dy, axis=axis), np.float32)


@pytest.mark.parametrize(
    "shapes",
    [(SHAPE, (35,), ()), ((12, 1), (3, 1, 35), (1, 1)), ((), SHAPE, SHAPE), ((0, 35), (35,), ())],
    ids=str,
)
def test_a_formula_broadcasts_and_its_gradients_are_summed_over_chunks(shapes):
    assert_both_ways_as_eager(affine, *normals(*shapes))


def test_shares_of_a_sum_are_not_rounded_to_16_bits():
    dy = da.from_array(np.float16([60000, 60000, 1, 0, -60000, -60000]), chunks=2)
    dx, _, dshift = dask.compute(*affine.backward(0 * dy, 1.0, np.float16(0), dy))
    assert (dx.dtype, dshift.dtype, dshift) == (np.float16, np.float16, 1)


@pytest.mark.parametrize(
    "op",
    [
        ga.log_softmax.bind(causal=True, scale=0.5),
        ga.logsumexp,
        ga.logsumexp.bind(axis=0, keepdims=True),
        ga.glu.bind(axis=1, activation="silu", gate="first"),
    ],
    ids=str,
)
def test_row_ops(op):
    assert_both_ways_as_eager(op, normal((3, *SHAPE)))


@pytest.mark.parametrize("convert", [np.asarray, chunked, np.ndarray.tolist])
def test_a_mask_that_broadcasts(convert):
    x, dy, keep = normal(SHAPE), normal(SHAPE, seed=1), normal(35) > 0
    y = ga.softmax(x, where=keep)
    assert_close(*lazily(ga.softmax, x, where=convert(keep)), y, np.float32)
    for function, first in (ga.softmax.backward, x), (ga.softmax.backward_from_output, y):
        assert_close(
            *lazily(function, first, dy, where=convert(keep)), function(first, dy, where=keep), y.dtype
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("axis", "weight"), [(-1, None), (0, abs(normal(12)))], ids=["plain", "weighted"])
def test_the_loss_is_reduced_over_all_chunks(reduction, axis, weight):
    logits, loss = normal(SHAPE), ga.cross_entropy.bind(axis=axis, reduction=reduction)
    labels = np.arange(SHAPE[axis + 1]) % 12
    labels[:7] = -100
    assert_both_ways_as_eager(loss, logits, labels, weight=weight)
    assert_as_eager(loss.value_and_grad, logits, labels, weight=weight)
    assert_as_eager(lambda logits: loss.backward(logits, labels.tolist(), 2.0, weight=weight), logits)


def test_the_mean_over_no_rows_is_zero_and_a_bad_label_is_an_error():
    assert_both_ways_as_eager(ga.cross_entropy, normal(SHAPE), np.full(12, -100))
    with pytest.raises(ValueError, match="labels holds 35"):
        lazily(ga.cross_entropy, normal(SHAPE), np.full(12, 35), weight=normal(35))


def test_a_numpy_array_beside_a_dask_array():
    x, dy = normals(SHAPE, SHAPE)
    assert_identical(lazily(lambda x: ga.gelu.backward(x, dy), x), ga.gelu.backward(x, dy))


def test_chunks_of_unknown_size():
    x = normal(50)
    lazy = da.from_array(x, chunks=16)
    assert_identical(ga.gelu(lazy[lazy > 1]).compute(), ga.gelu(x[x > 1]))


def test_a_split_axis_beside_unknown_row_counts():
    x, scale, keep = normal(SHAPE), normal(35), normal(12) > -2
    rows, labels = (
        chunked(x)[da.from_array(keep, chunks=5)],
        da.arange(12, chunks=5)[da.from_array(keep, chunks=5)],
    )
    for call in (
        lambda x, labels: ga.softmax(x),
        lambda x, labels: ga.log_softmax.backward(x, x, axis=0),
        lambda x, labels: ga.logsumexp(x, axis=0, keepdims=True),
        lambda x, labels: ga.cross_entropy(x, labels),
        lambda x, labels: affine.backward(x, scale, 1.0, x)[1],
    ):
        assert_close(np.asarray(call(rows, labels).compute()), call(x[keep], np.arange(12)[keep]), np.float32)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        affine(rows, x[keep], 1.0)


def test_joining_rows_keeps_chunks_about_as_large_as_they_were():
    y = ga.softmax(da.zeros((4096, 4096), chunks=(1024, 512)))
    assert y.chunksize[1] == 4096
    assert np.prod(y.chunksize) <= 1024 * 512


def test_with_query_planning():
    script = """
    import dask.array as da
    assert da.array_expr_enabled()
    x, labels = np.arange(24.0).reshape(4, 6) / 7, np.arange(4)
    scaled = ga.activation(lambda x, a: a * x)
    for call in (
        lambda x: ga.softmax.backward(x, x),
        lambda x: ga.cross_entropy(x, labels),
        lambda x: ga.cross_entropy.backward(x, labels, 1.0),
        lambda x: scaled.backward(x, np.ones(6), x)[1],
    ):
        np.testing.assert_allclose(call(da.from_array(x, chunks=2)).compute(), call(x), rtol=1e-13)
    """
    run_script(script, DASK_ARRAY__QUERY_PLANNING=True)


def test_different_ops_get_different_tasks():
    def scaling(factor):
        return ga.activation(lambda x: factor * x)

    ops = [
        ga.leaky_relu.bind(negative_slope=4.0),
        ga.leaky_relu.bind(negative_slope=5.0),
        scaling(2),
        scaling(3),
    ]
    x = da.from_array(np.float32([-1]))
    assert [y.item() for y in dask.compute(*(op(x) for op in ops))] == [-4, -5, -2, -3]


def test_cuda_chunks(cuda):
    x = normal(SHAPE)
    chunk = cuda.put(x)
    lazy = da.from_delayed(dask.delayed(chunk, name="chunk"), SHAPE, meta=chunk[:0, :0])
    assert_identical(cuda.get(ga.gelu(lazy).to_delayed().item().compute()), cuda.call(ga.gelu, x))


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x: ga.gelu.inplace(x), id="inplace"),
        pytest.param(lambda x: ga.gelu.backward_inplace(x, x), id="backward_inplace"),
        pytest.param(lambda x: ga.gelu(x, out=x), id="out"),
        pytest.param(lambda x: ga.gelu(normal((4, 4)), out=x), id="only out"),
        pytest.param(lambda x: ga.relu.vjp(x), id="vjp"),
        pytest.param(lambda x: ga.bias_act(x, x[0], activation=ga.relu), id="bias_act"),
        pytest.param(lambda x: ga.prelu(x, x[0]), id="prelu"),
        pytest.param(lambda x: ga.relu_layer(x, x), id="dense"),
    ],
)
def test_what_cannot_be_lazy_is_refused(call):
    with pytest.raises(TypeError, match="Dask"):
        call(da.from_array(normal((4, 4)), chunks=2))


def test_bad_arguments_are_refused_before_anything_is_computed():
    x = da.from_array(normal((4, 4)), chunks=2)
    with pytest.raises(TypeError, match="int32"):
        ga.gelu(x.astype(np.int32))
    with pytest.raises(TypeError, match="float64"):
        ga.gelu.backward(x, x.astype(np.float64))
    with pytest.raises(ValueError, match="shape"):
        ga.gelu.backward(x, x[:1])
    with pytest.raises(ValueError, match="axis"):
        ga.softmax(x, axis=2)


def test_an_activation_from_a_notebook_reaches_the_workers_of_a_cluster():
    pytest.importorskip("distributed", reason="needs dask.distributed")
    script = """
    import dask.array as da
    from distributed import Client, LocalCluster

    factor = 3.0

    @ga.activation
    def mine(x, *, shift=0.0):
        return factor * ga.relu(x) + shift

    x = da.arange(-2, 2, chunks=1, dtype=np.float32)
    options = dict(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1)
    with LocalCluster(silence_logs="ERROR", **options) as cluster, Client(cluster):
        print(mine(x, shift=1.0).compute(), ga.softmax(0 * x).compute())
    """
    assert run_script(script) == "[1. 1. 1. 4.] [0.25 0.25 0.25 0.25]"


def test_a_lazy_result_keeps_the_constants_of_its_call():
    constant, x = [1.0], da.ones(4, chunks=2)
    op = ga.activation(lambda x: constant[0] * x)
    first = op(x)
    constant[0] = 2.0
    assert [y.tolist() for y in dask.compute(first, op(x))] == [[1] * 4, [2] * 4]


def test_a_list_beside_a_dask_array_is_checked():
    with pytest.raises(TypeError, match="up"):
        ga.swiglu(da.ones(2), ["1", "2"])
