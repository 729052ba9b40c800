"""Dask arrays go in and come out lazily."""

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import as_tuple, assert_close, assert_identical, each_dtype, normal, normals
from tests.processes import run_script

da = pytest.importorskip("dask.array", reason="needs Dask")
dask = pytest.importorskip("dask", reason="needs Dask")

SHAPE = (12, 35)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def lazily(function, *arrays, **params):
    """Each argument has its own chunks, and nothing may be computed until the result is asked for."""
    chunked = [da.from_array(array, chunks=(5 + index, 16 - index)) for index, array in enumerate(arrays)]
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed too early")):
        results = as_tuple(function(*chunked, **params))
    assert all(isinstance(result, da.Array) and result.dtype == arrays[0].dtype for result in results)
    return dask.compute(*results)


@pytest.mark.parametrize(
    ("function", "count", "params"),
    [
        pytest.param(ga.gelu, 1, {"approximate": "tanh"}, id="forward"),
        pytest.param(ga.elu.bind(alpha=0.3).backward, 2, {}, id="backward"),
        pytest.param(ga.swiglu, 2, {"beta": 2.0}, id="gated"),
        pytest.param(ga.gated.backward, 3, {"activation": "silu"}, id="gated backward"),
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


def test_a_numpy_array_beside_a_dask_array():
    x, dy = normals(SHAPE, SHAPE)
    assert_identical(lazily(lambda x: ga.gelu.backward(x, dy), x), ga.gelu.backward(x, dy))


def test_chunks_of_unknown_size():
    x = normal(50)
    lazy = da.from_array(x, chunks=16)
    assert_identical(ga.gelu(lazy[lazy > 1]).compute(), ga.gelu(x[x > 1]))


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
        pytest.param(lambda x: ga.glu(x), id="glu"),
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
