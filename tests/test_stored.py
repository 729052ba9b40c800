"""Stored ops outlive the code behind them."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import assert_identical, normal
from tests.op_table import PUBLIC_OPS
from tests.processes import run_python
from tests.stored import make_formulas

OLD_OPS = Path(__file__).with_name("stored") / "ops-0.1.0.pickle"


def test_old_ops_open_in_a_process_that_has_imported_only_pickle():
    script = f"""if True:
        import pickle
        with open({str(OLD_OPS)!r}, "rb") as file:
            ops = pickle.load(file)
        import gpuact as ga
        for expression, op in ops.items():
            now = eval(expression)
            assert (op, type(op), repr(op), hash(op)) == (now, type(now), repr(now), hash(now)), expression
        print(len(ops), ops["ga.relu.bind(max_value=6.0, negative_slope=0.1)"]([-10.0, 9.0]))
    """
    assert run_python("-c", script) == "39 [-1.  6.]"


@pytest.mark.skipif(not make_formulas.PATH.exists(), reason="no formulas were stored with this Python")
def test_old_formulas_open_and_compute_as_if_defined_now():
    old, new = pickle.loads(make_formulas.PATH.read_bytes()), make_formulas.define()
    assert old["plain"].bind(beta=2.0, kind="root") == old["bound"]
    assert old.pop("incomplete").bind(width=2.0) == old["derivative"]
    for name, op in old.items():
        inputs = [normal(20)] * len(op.inputs)
        assert repr(op) == repr(new[name])
        assert pickle.loads(pickle.dumps(op)) == op
        assert_identical(op(*inputs), new[name](*inputs))
        assert_identical(op.backward(*inputs, normal(20)), new[name].backward(*inputs, normal(20)))


def test_new_pickles_name_only_public_things(monkeypatch):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if (module, name) == ("pkgutil", "resolve_name"):
                return lambda name: self.find_class(*name.split(":"))
            named.add(f"{module}:{name}")
            return super().find_class(module, name)

    def loads(pickled):
        return Noting(io.BytesIO(pickled)).load()

    monkeypatch.setattr("cloudpickle.loads", loads)
    pair = ga.activation(lambda x, a, *, k=1.0: k * a * np.tanh(x))
    ops = [
        *map(ga.get, [*PUBLIC_OPS, "gelu_10", "gelu_new"]),
        *pickle.loads(OLD_OPS.read_bytes()).values(),
        *make_formulas.define().values(),
        ga.grad(ga.grad(ga.silu.bind(beta=2.0))).bind(beta=3.0),
        ga.grad(pair, wrt=1).bind(k=2.0),
        ga.glu.bind(activation=ga.grad("mish")),
    ]
    for op in ops:
        restored = loads(pickle.dumps(op))
        assert (restored, type(restored), repr(restored)) == (op, type(op), repr(op))
    assert {name for name in named if "gpuact" in name} == {
        "gpuact:get",
        "gpuact:grad",
        "gpuact.stored:formula",
    }


def test_a_copy_keeps_the_constants_that_it_was_stored_with():
    """As in a worker that is sent an op again after a constant has changed."""
    constant, x = [1.0], np.ones(1)
    op = ga.activation(lambda x: constant[0] * x)
    for constant[0] in (1.0, 3.0, 5.0):
        copy = pickle.loads(pickle.dumps(op))
        results = copy(x), ga.bias_act(x, 0 * x, activation=copy), ga.gated(x, x, activation=copy)
        assert [y.item() for y in (*results, ga.grad(copy)(x))] == constant * 4
