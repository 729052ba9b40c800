"""Looking ops up by name."""

import pytest

import gpuact as ga
from tests.op_table import PUBLIC_OPS

TANH_GELU = ga.gelu.bind(approximate="tanh")
SIGMOID_GELU = ga.gelu.bind(approximate="sigmoid")

HUGGING_FACE = {
    "gelu_new": TANH_GELU,
    "gelu_fast": TANH_GELU,
    "gelu_pytorch_tanh": TANH_GELU,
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
