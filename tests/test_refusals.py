"""Bad arguments get an error that names them, and nothing is written."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy import nan

import gpuact as ga
from tests.arrays import assert_identical, bfloat16, normal

SHAPE = (4, 6)
ARRAYS = {
    **{name: normal(SHAPE, seed=seed) for seed, name in enumerate(["x", "dy", "out", "out2"])},
    "short": normal((3, 6)),
    "row": normal(6),
    "column": normal(4),
    "w": normal((6, 6)),
    "doubles": normal(SHAPE, np.float64),
    "double_row": normal(6, np.float64),
    "halves": normal(SHAPE, np.float16),
    "half_row": normal(6, np.float16),
    "bfloats": normal(SHAPE, bfloat16),
    "integers": np.ones(SHAPE, np.int32),
    "booleans": np.ones(SHAPE, bool),
    "complexes": np.ones(SHAPE, np.complex64),
}
BIASED = ga.bias_act.bind(activation=ga.gelu)


@pytest.fixture
def arrays(backend):
    """Arguments to misuse, with the usual kernels already warm. None may have changed afterwards."""
    a = SimpleNamespace(**{name: backend.put(array) for name, array in ARRAYS.items()})
    ga.gelu(a.x), ga.gelu.backward(a.x, a.dy)
    a.strided = lambda strides: backend.xp.lib.stride_tricks.as_strided(a.out, SHAPE, strides)
    yield a
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(backend.get(getattr(a, name)).tobytes(), array.tobytes(), name)


def refusals(cases):
    return pytest.mark.parametrize(("words", "call"), cases.values(), ids=cases)


def assert_refused(error, words, call):
    """`words` must each be in the message, as whole words."""
    with pytest.raises(error, match="(?s)" + "".join(rf"(?=.*\b{word}\b)" for word in words.split())):
        call()


@refusals(
    {
        "integers": ("x int32", lambda a: ga.gelu(a.integers, out=a.out)),
        "integers in place": ("x int32", lambda a: ga.relu.inplace(a.integers)),
        "booleans": ("x bool", lambda a: ga.gelu(a.booleans)),
        "complex": ("x complex64", lambda a: ga.softmax(a.complexes)),
        "integer dy": ("dy int32", lambda a: ga.gelu.backward(a.x, a.integers, out=a.out)),
        "integer out": ("out int32", lambda a: ga.gelu(a.x, out=a.integers)),
        "mixed dy": ("dy float64", lambda a: ga.gelu.backward_inplace(a.x, a.doubles)),
        "mixed out": ("out float64", lambda a: ga.gelu(a.x, out=a.doubles)),
        "mixed 16-bit types": ("up bfloat16", lambda a: ga.swiglu(a.halves, a.bfloats)),
        "float32 dy with 16-bit x": ("dy float32", lambda a: ga.gelu.backward_inplace(a.halves, a.dy)),
        "wider bias": ("bias float64", lambda a: BIASED(a.x, a.double_row, out=a.out)),
        "narrower weight": ("weight float16", lambda a: ga.prelu(a.x, a.half_row, out=a.out)),
        "mixed w": ("w", lambda a: ga.relu_layer(a.doubles, a.w)),
        "mixed b": ("b float64", lambda a: ga.relu_layer(a.x, a.w, a.double_row, out=a.out)),
        "unknown parameter": ("slope", lambda a: ga.relu(a.x, slope=0.1, out=a.out)),
        "unknown to the activation": ("alpha", lambda a: ga.geglu(a.x, a.dy, alpha=1.0, out=a.out)),
        "positional parameter": ("", lambda a: ga.leaky_relu(a.x, 0.2)),
        "no dy": ("dy", lambda a: ga.gelu.backward(a.x)),
        "no activation": ("activation", lambda a: ga.gated(a.x, a.dy, out=a.out)),
        "out in place": ("out", lambda a: ga.gelu.inplace(a.x, out=a.out)),
    }
)
def test_type_errors(arrays, words, call):
    assert_refused(TypeError, words, lambda: call(arrays))


@refusals(
    {
        "short dy": ("dy shape", lambda a: ga.gelu.backward(a.x, a.short, out=a.out)),
        "dy is never broadcast": ("dy shape", lambda a: ga.gelu.backward(a.x, a.row, out=a.out)),
        "dy of the same size": ("dy shape", lambda a: ga.gelu.backward_inplace(a.x, a.dy.reshape(6, 4))),
        "pullback's dy": ("dy shape", lambda a: ga.relu.vjp(a.x)[1](a.short)),
        "glu's dy": ("dy shape", lambda a: ga.glu.backward(a.x, a.dy, out=a.out)),
        "dense's dy": ("dy shape", lambda a: ga.relu_layer.backward(a.x, a.w, None, a.short)),
        "short out": ("out shape", lambda a: ga.gelu(a.x, out=a.short)),
        "long out": ("out shape", lambda a: ga.softmax(a.short, out=a.out)),
        "short second out": ("out shape", lambda a: ga.swiglu.backward(a.x, a.x, a.dy, out=(a.out, a.short))),
        "short dbias": ("out shape", lambda a: BIASED.backward(a.x, a.row, a.dy, out=(a.out, a.column))),
        "short db": (
            "out shape",
            lambda a: ga.relu_layer.backward(a.x, a.w, a.row, a.dy, out=(a.out, a.w, a.column)),
        ),
        "short up": ("up shape", lambda a: ga.swiglu(a.x, a.short, out=a.out)),
        "bias along another axis": ("bias", lambda a: BIASED(a.x, a.column, out=a.out)),
        "bias is a matrix": ("bias", lambda a: BIASED(a.x, a.dy, out=a.out)),
        "weight along another axis": ("weight", lambda a: ga.prelu(a.x, a.row, axis=0, out=a.out)),
        "w does not fit x": ("w", lambda a: ga.relu_layer(a.x, a.short, out=a.out)),
        "b does not fit w": ("b", lambda a: ga.relu_layer(a.x, a.w, a.column, out=a.out)),
        "glu of an odd length": ("axis", lambda a: ga.glu(a.short, axis=0)),
        "broadcast out": ("out", lambda a: ga.gelu(a.x, out=a.strided((0, 4)))),
        "out overlaps itself": ("out", lambda a: ga.gelu(a.x, out=a.strided((8, 4)))),
        "x overlaps itself in place": ("x", lambda a: ga.gelu.inplace(a.strided((4, 4)))),
        "the same out twice": ("out", lambda a: ga.swiglu.backward(a.x, a.x, a.dy, out=(a.out, a.out))),
        "dbias inside dx": ("out", lambda a: BIASED.backward(a.x, a.row, a.dy, out=(a.out, a.out[1]))),
        "axis too high": ("axis", lambda a: ga.softmax.inplace(a.x, axis=2)),
        "axis too low": ("axis", lambda a: BIASED(a.x, a.row, axis=-3, out=a.out)),
        "NaN parameter": ("negative_slope", lambda a: ga.leaky_relu.inplace(a.x, negative_slope=nan)),
        "NaN in a fused op": ("beta", lambda a: ga.swiglu(a.x, a.dy, beta=nan, out=a.out)),
        "unknown activation": ("rellu", lambda a: ga.gated(a.x, a.dy, activation="rellu", out=a.out)),
    }
)
def test_value_errors(arrays, words, call):
    assert_refused(ValueError, words, lambda: call(arrays))


@refusals(
    {
        "one out for two results": ("out", lambda a: ga.swiglu.backward(a.x, a.x, a.dy, out=a.out)),
        "two outs for one result": ("out", lambda a: ga.gelu(a.x, out=(a.out, a.out2))),
        "activation with an axis": ("activation", lambda a: ga.gated(a.x, a.dy, activation=ga.softmax)),
        "plain function": ("activation", lambda a: ga.gated(a.x, a.dy, activation=np.tanh)),
        "fractional axis": ("axis", lambda a: ga.softmax.inplace(a.x, axis=0.5)),
        "text for a number": ("alpha", lambda a: ga.elu.inplace(a.x, alpha="big")),
        "None for a number": ("alpha", lambda a: ga.elu.inplace(a.x, alpha=None)),
        "array for a number": ("alpha", lambda a: ga.elu.inplace(a.x, alpha=a.row)),
    }
)
def test_other_nonsense(arrays, words, call):
    assert_refused((TypeError, ValueError), words, lambda: call(arrays))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        (ga.gelu, "approximate", "fast"),
        (ga.softplus, "beta", 0.0),
        (ga.celu, "alpha", 0.0),
        (ga.hardtanh, "min_value", 2.0),
        (ga.softshrink, "lambd", -1.0),
        (ga.relu, "max_value", nan),
    ],
    ids=str,
)
def test_senseless_parameters(op, name, value):
    assert_refused(ValueError, name, lambda: op(normal(3), **{name: value}))
    assert_refused(ValueError, name, lambda: op.bind(**{name: value}))


@refusals(
    {
        "objects": ("x object", lambda x: ga.gelu(x.astype(object))),
        "masked x": ("x masked", lambda x: ga.gelu(np.ma.masked_less(x, 0), out=x)),
        "masked out": ("out masked", lambda x: ga.gelu(x, out=np.ma.masked_array(x))),
        "text": ("x", lambda x: ga.gelu("one")),
        "None": ("x", lambda x: ga.gelu(None)),
        "complex number": ("x", lambda x: ga.gelu(1j)),
        "list as out": ("out", lambda x: ga.gelu(x, out=x.tolist())),
        "list in place": ("x", lambda x: ga.gelu.inplace(x.tolist())),
    }
)
def test_host_type_errors(words, call):
    x = normal(5)
    ga.gelu(x)
    assert_refused(TypeError, words, lambda: call(x))
    assert_identical(x, normal(5))


@refusals(
    {
        "out": ("out read-only", lambda x, frozen: ga.gelu(x, out=frozen)),
        "x in place": ("x read-only", lambda x, frozen: ga.gelu.inplace(frozen)),
        "dy in place": ("dy read-only", lambda x, frozen: ga.gelu.backward_inplace(x, frozen)),
        "second out": ("out read-only", lambda x, frozen: ga.swiglu.backward(x, x, x, out=(x, frozen))),
    }
)
def test_read_only_memory(words, call):
    x, frozen = normal(5), normal(5)
    call(x.copy(), x.copy())
    frozen.flags.writeable = False
    assert_refused(ValueError, words, lambda: call(x, frozen))
    assert_identical((x, frozen), (normal(5), normal(5)))


@refusals(
    {
        "host dy": ("dy", lambda host, device: ga.gelu.backward_inplace(device, host)),
        "device dy": ("dy", lambda host, device: ga.gelu.backward_inplace(host, device)),
        "host out": ("out", lambda host, device: ga.gelu(device, out=host)),
        "device out": ("out", lambda host, device: ga.gelu(host, out=device)),
        "host bias": ("bias", lambda host, device: BIASED(device, host, out=device)),
    }
)
def test_host_mixed_with_cuda_arrays(cuda, words, call):
    host, device = normal(5), cuda.put(normal(5))
    assert_refused(TypeError, words, lambda: call(host, device))
    assert_identical((host, cuda.get(device)), (normal(5), normal(5)))
