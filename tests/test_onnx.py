"""ONNX's own node cases, for every op that both have."""

import importlib
import pkgutil

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import as_tuple, compute_type, epsilon, wide

onnx = pytest.importorskip("onnx", reason="needs onnx")
node_cases = importlib.import_module("onnx.backend.test.case.node")


def softmax_cross_entropy(reduction=b"mean", ignore_index=-100):
    def op(logits, labels, weight=None):
        params = {"axis": 1, "reduction": reduction.decode(), "ignore_index": ignore_index}
        loss = ga.cross_entropy(logits, labels, weight=weight, **params)
        return loss, ga.log_softmax(logits, axis=1)

    return op


# Each takes the node's attributes, with ONNX's defaults.
OPS = {
    "Celu": lambda alpha=1.0: ga.celu.bind(alpha=alpha),
    "Elu": lambda alpha=1.0: ga.elu.bind(alpha=alpha),
    "GeGLU": lambda approximate=b"none": ga.geglu.bind(approximate=approximate.decode()),
    "Gelu": lambda approximate=b"none": ga.gelu.bind(approximate=approximate.decode()),
    "HardSigmoid": lambda alpha=0.2, beta=0.5: ga.hardsigmoid.bind(slope=alpha, offset=beta),
    "HardSwish": lambda: ga.hardswish,
    "Identity": lambda: ga.identity,
    "LeakyRelu": lambda alpha=0.01: ga.leaky_relu.bind(negative_slope=alpha),
    "LogSoftmax": lambda axis=-1: ga.log_softmax.bind(axis=axis),
    "Mish": lambda: ga.mish,
    "PRelu": lambda: ga.prelu,
    "Relu": lambda: ga.relu,
    "Selu": lambda alpha=1.67326319, gamma=1.05070102: ga.selu.bind(alpha=alpha, scale=gamma),
    "Shrink": lambda lambd=0.5, bias=0.0: {0: ga.hardshrink, lambd: ga.softshrink}[bias].bind(lambd=lambd),
    "Sigmoid": lambda: ga.sigmoid,
    "Softmax": lambda axis=-1: ga.softmax.bind(axis=axis),
    "SoftmaxCrossEntropyLoss": softmax_cross_entropy,
    "Softplus": lambda: ga.softplus,
    "Softsign": lambda: ga.softsign,
    "SwiGLU": lambda alpha=1.0: ga.swiglu.bind(beta=alpha),
    "Swish": lambda alpha=1.0: ga.silu.bind(beta=alpha),
    "Tanh": lambda: ga.tanh,
    "ThresholdedRelu": lambda alpha=1.0: ga.thresholded_relu.bind(cutoff=alpha),
}


def collect_cases():
    """Importing an op's module builds its cases. The public collector would build those of every op."""
    # Modules are spelt in several ways, and an older onnx lacks the newest ops.
    names = {op_type.lower() for op_type in OPS} | {"softmaxcrossentropy"}
    for module in pkgutil.iter_modules(node_cases.__path__):
        if module.name.replace("_", "") in names:
            importlib.import_module(f"{node_cases.__name__}.{module.name}")
    return [
        case
        for case in node_cases._NodeTestCases
        if "expanded" not in case.name and isinstance(case.data_sets[0][0][0], np.ndarray)
    ]


CASES = collect_cases()


def test_the_cases_are_found():
    assert {case.model.graph.node[0].op_type for case in CASES} >= OPS.keys() - {"GeGLU", "SwiGLU", "Swish"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(backend, case):
    (node,) = case.model.graph.node
    op = OPS[node.op_type](**{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute})
    ((inputs, outputs),) = case.data_sets
    for k, (got, want) in enumerate(zip(as_tuple(backend.call(op, *inputs)), outputs, strict=False)):
        is_loss = k == 0 and node.op_type == "SoftmaxCrossEntropyLoss"
        assert (got.dtype, got.shape) == (compute_type(want.dtype) if is_loss else want.dtype, want.shape)
        rtol = max(case.rtol, epsilon(want.dtype))
        np.testing.assert_allclose(wide(got), wide(want), rtol=rtol, atol=case.atol)
