"""Ops are immutable values that describe themselves."""

import copy
import doctest
import inspect
import pickle
import pydoc

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import assert_identical, normal, normals
from tests.op_table import PUBLIC_OPS, each_row

SIGNATURES = {
    "softmax": "x, *, axis=-1, scale=1.0, where=None, causal=False",
    "log_softmax": "x, *, axis=-1, scale=1.0, where=None, causal=False",
    "logsumexp": "x, *, axis=-1, keepdims=False",
    "cross_entropy": "logits, labels, *, axis=-1, reduction='mean', ignore_index=-100, weight=None, "
    "label_smoothing=0.0, softcap=None, z_loss=0.0",
    "prelu": "x, weight, *, axis=-1",
    "bias_act": "x, bias, *, activation, axis=-1",
    "gated": "gate, up, *, activation",
    "glu": "x, *, axis=-1, activation='sigmoid', gate='second'",
    "dense": "x, w, b=None, *, activation",
}
BOUND_FORMS = {
    "swiglu": ga.gated.bind(activation=ga.silu),
    "geglu": ga.gated.bind(activation=ga.gelu),
    "reglu": ga.gated.bind(activation=ga.relu),
    "relu_layer": ga.dense.bind(activation=ga.relu),
}
each_name = pytest.mark.parametrize("name", PUBLIC_OPS)


def named_parameters(op):
    """The parameters other than `out` and `**params`, without annotations."""
    parameters = inspect.signature(op).parameters.values()
    return [p.replace(annotation=p.empty) for p in parameters if p.name != "out" and p.kind != p.VAR_KEYWORD]


def test_every_public_op_is_listed():
    assert set(PUBLIC_OPS) == {*ga.activations, *SIGNATURES, *BOUND_FORMS}


@each_row
def test_name_params_and_signature(row):
    x, *keywords = named_parameters(row.op)
    assert (row.op.name, dict(row.op.params), x.name) == (row.name, row.params, "x")
    assert {p.name: p.default for p in keywords if p.kind == p.KEYWORD_ONLY} == row.params
    assert inspect.signature(row.op).parameters["out"].default is None


@pytest.mark.parametrize(("name", "signature"), SIGNATURES.items())
def test_signatures_of_the_other_ops(name, signature):
    assert str(inspect.Signature(named_parameters(getattr(ga, name)))) == f"({signature})"


@pytest.mark.parametrize(("name", "op"), BOUND_FORMS.items(), ids=BOUND_FORMS)
def test_named_forms_are_bound_ops(name, op):
    assert getattr(ga, name) == op


@each_name
def test_help_shows_the_signature_and_the_docstring(name):
    op = getattr(ga, name)
    page = pydoc.render_doc(op, renderer=pydoc.plaintext)
    assert inspect.getdoc(op).splitlines()[0] in page
    assert f"({named_parameters(op)[0].name}" in page


@each_name
def test_docstring_example_runs(name):
    docstring = inspect.getdoc(getattr(ga, name))
    example = doctest.DocTestParser().get_doctest(docstring, {"ga": ga, "np": np}, name, None, 0)
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.attempted
    assert not result.failed
    assert name in "".join(line.source for line in example.examples)


@each_name
def test_is_public_and_survives_pickling(name):
    op = getattr(ga, name)
    assert name in ga.__all__
    assert {op, pickle.loads(pickle.dumps(op)), copy.deepcopy(op)} == {op}


@each_name
def test_only_ops_that_keep_the_shape_of_their_one_input_work_in_place(name):
    expected = name in ga.activations or name.endswith("softmax")
    assert hasattr(getattr(ga, name), "inplace") == hasattr(getattr(ga, name), "backward_inplace") == expected


@pytest.mark.parametrize(
    ("op", "text"),
    [
        (ga.relu, "relu"),
        (ga.relu.bind(max_value=6.0), "relu(max_value=6.0)"),
        (ga.relu.bind(threshold=0.0), "relu"),
        (ga.relu.bind(negative_slope=0.5, max_value=6), "relu(max_value=6.0, negative_slope=0.5)"),
        (ga.gelu.bind(approximate="tanh"), "gelu(approximate='tanh')"),
        (ga.softmax.bind(axis=0), "softmax(axis=0)"),
    ],
)
def test_str(op, text):
    assert str(op) == text


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (ga.relu.bind(), ga.relu),
        (ga.relu.bind(max_value=6), ga.relu.bind(max_value=np.float32(6))),
        (ga.relu.bind(max_value=6.0).bind(threshold=1.0), ga.relu.bind(threshold=1.0, max_value=6.0)),
        (ga.relu.bind(max_value=6.0).bind(max_value=None), ga.relu),
        (ga.gated.bind(activation="silu"), ga.swiglu),
        (ga.geglu.bind(approximate="tanh"), ga.gated.bind(activation="gelu_new")),
    ],
    ids=str,
)
def test_equal_ops_hash_and_pickle_alike(one, other):
    assert {one, other, pickle.loads(pickle.dumps(one))} == {one}


def test_different_ops_differ():
    ops = [ga.elu, ga.celu, ga.elu.bind(alpha=2.0), ga.swiglu, ga.geglu, ga.gated, ga.softmax, "elu"]
    assert [[one == other for other in ops] for one in ops] == np.eye(len(ops), dtype=bool).tolist()


def test_ops_are_immutable():
    op = ga.elu.bind(alpha=2.0)
    for attribute in ("name", "params", "anything"):
        with pytest.raises(AttributeError):
            setattr(op, attribute, None)
    with pytest.raises(AttributeError):
        del op.name
    with pytest.raises(TypeError):
        op.params["alpha"] = 3.0
    assert ga.elu.params["alpha"] == 1


def test_binding_an_unknown_parameter_is_refused():
    with pytest.raises(TypeError, match="slope"):
        ga.relu.bind(slope=0.1)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda op, x, dy, **params: op(x, **params), id="forward"),
        pytest.param(lambda op, x, dy, **params: op.inplace(x, **params), id="inplace"),
        pytest.param(lambda op, x, dy, **params: op.backward(x, dy, **params), id="backward"),
        pytest.param(lambda op, x, dy, **params: op.backward_inplace(x, dy, **params), id="backward_inplace"),
        pytest.param(lambda op, y, dy, **params: op.backward_from_output(y, dy, **params), id="from_output"),
        pytest.param(lambda op, x, dy, **params: op.vjp(x, **params)[1](dy), id="vjp"),
    ],
)
def test_every_method_takes_parameters_which_override_bound_ones(call):
    want = call(ga.elu.bind(alpha=2.0), *normals(50, 50))
    assert_identical(call(ga.elu.bind(alpha=3.0), *normals(50, 50), alpha=2.0), want)
    assert not np.array_equal(call(ga.elu, *normals(50, 50)), want)


def test_an_unpickled_op_runs():
    op = ga.geglu.bind(approximate="tanh")
    assert_identical(pickle.loads(pickle.dumps(op))(normal(9), normal(9)), op(normal(9), normal(9)))
