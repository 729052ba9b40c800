"""Looking ops up by name."""

import numpy as np
import pytest
from numpy import inf, nan

import gpuact as ga
from tests.accuracy import Exact, sweep
from tests.arrays import assert_equal, wide
from tests.definitions import gelu, normal_cdf, softplus
from tests.op_table import PUBLIC_OPS

TANH_GELU = ga.gelu.bind(approximate="tanh")
SIGMOID_GELU = ga.gelu.bind(approximate="sigmoid")

HUGGING_FACE = {
    "gelu_new": TANH_GELU,
    "gelu_fast": TANH_GELU,
    "gelu_pytorch_tanh": TANH_GELU,
    "gelu_accurate": TANH_GELU,
    "gelu_python_tanh": TANH_GELU,
    "gelu_python": ga.gelu,
    "quick_gelu": SIGMOID_GELU,
    "swish": ga.silu,
    "relu2": ga.squared_relu,
    "linear": ga.identity,
}
ND4J = {
    "CUBE": ga.cube,
    "ELU": ga.elu,
    "GELU": SIGMOID_GELU,
    "HARDSIGMOID": ga.hardsigmoid.bind(slope=0.2),
    "HARDTANH": ga.hardtanh,
    "IDENTITY": ga.identity,
    "LEAKYRELU": ga.leaky_relu,
    "MISH": ga.mish,
    "RATIONALTANH": ga.rational_tanh,
    "RECTIFIEDTANH": ga.rectified_tanh,
    "RELU": ga.relu,
    "RELU6": ga.relu6,
    "RRELU": ga.leaky_relu.bind(negative_slope=11 / 48),
    "SELU": ga.selu,
    "SIGMOID": ga.sigmoid,
    "SOFTMAX": ga.softmax,
    "SOFTPLUS": ga.softplus,
    "SOFTSIGN": ga.softsign,
    "SWISH": ga.silu,
    "TANH": ga.tanh,
    "THRESHOLDEDRELU": ga.thresholded_relu.bind(cutoff=1.0),
}


@pytest.mark.parametrize("name", PUBLIC_OPS)
def test_our_names(name):
    assert ga.get(name) == ga.get(name.upper()) == getattr(ga, name)


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face_names(name):
    assert ga.get(name) == ga.get(name.title()) == HUGGING_FACE[name]


@pytest.mark.parametrize(
    ("name", "definition", "limits"),
    [
        ("gelu_10", lambda x: np.minimum(gelu(x)[0], 10), (0, 10)),
        ("laplace", lambda x: normal_cdf((x - 0.707107) / 0.282095), (0, 1)),
        ("sqrtsoftplus", lambda x: np.sqrt(softplus(x)[0]), (0, inf)),
    ],
)
@np.errstate(all="ignore")
def test_hugging_face_formulas(backend, name, definition, limits):
    x, op = sweep(np.float32, 1 << 13), ga.get(name)
    x = x[np.isfinite(x)]
    want, step = definition(wide(x)), 2.0**-30
    sensitivity = 2.0**-24 * (definition(wide(x) * (1 + step)) - want) / step
    assert Exact.split(want, sensitivity).units(backend.call(op, x)).max() <= 4
    x = np.float32([-inf, inf, nan])
    assert_equal(backend.call(op, x), [*limits, nan])
    assert_equal(backend.call(op.backward, x, np.ones_like(x)), [0, 0, nan])


def test_every_name_without_weights_agrees_with_transformers():
    modules = pytest.importorskip("transformers.activations", reason="needs Transformers").ACT2FN
    torch = pytest.importorskip("torch")
    x = torch.linspace(-12, 12, 200, dtype=torch.float64, requires_grad=True)
    for name in modules.keys() - {"prelu", "xielu"}:
        y, op, array = modules[name](x), ga.get(name), x.detach().numpy()
        (slope,) = torch.autograd.grad(y.sum(), x)
        got = op(array), op.backward(array, np.ones_like(array))
        np.testing.assert_allclose(got, [y.detach().numpy(), slope.numpy()], atol=1e-7, err_msg=name)


@pytest.mark.parametrize("name", ND4J)
def test_nd4j_names(name):
    assert ga.get(name, dialect="nd4j") == ga.get(name.lower(), dialect="nd4j") == ND4J[name]


@pytest.mark.parametrize(
    ("name", "options", "nearest"),
    [
        ("sigmod", {}, "sigmoid"),
        ("gelu_nev", {}, "gelu_new"),
        ("LEAKY_RELU", {"dialect": "nd4j"}, "leakyrelu"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(name, options, nearest):
    with pytest.raises(ValueError, match=f"(?i){nearest}"):
        ga.get(name, **options)


def test_an_unknown_dialect_is_refused():
    with pytest.raises(ValueError, match="dialect"):
        ga.get("relu", dialect="caffe")


def test_activations_is_a_read_only_mapping_by_name():
    assert all(op == getattr(ga, name) and op.name == name for name, op in ga.activations.items())
    with pytest.raises(TypeError):
        ga.activations["mine"] = ga.relu
