"""What a type checker sees."""

import re

import pytest

import gpuact as ga
from tests.processes import ROOT
from tools import write_stub

SAMPLE = """
from typing import assert_type
import gpuact as ga

class Tensor:
    shape: tuple[int, ...]

@ga.activation
def telu(x: float, *, beta: float = 1.0) -> float: return x

@ga.activation
def snake(x: float, alpha: float) -> float: return x

t = Tensor()
assert_type(snake.backward(t, 0.5, t), tuple[Tensor, ...])
assert_type(ga.gelu(t, approximate="tanh", out=t), Tensor)
assert_type(ga.elu.bind(alpha=2).backward(t, t), Tensor)
assert_type(ga.relu.inplace(t), Tensor)
assert_type(ga.softmax.backward_inplace(t, t, where=t), Tensor)
assert_type(ga.tanh.backward_from_output(t, t), Tensor)
assert_type(ga.swiglu.backward(t, t, t, beta=2.0), tuple[Tensor, Tensor])
assert_type(ga.prelu.vjp(t, weight=t)[1](t), tuple[Tensor, Tensor])
assert_type(ga.dense(t, t, activation=telu, beta=2.0), Tensor)
assert_type(ga.cross_entropy.value_and_grad(t, [1], softcap=30), tuple[Tensor, Tensor])
assert_type(ga.grad(telu)(t, beta=2.0), Tensor)
ga.check(ga.grad(ga.silu))
ga.relu([1.0]).astype("f4")
ga.relu([1.0]).cuda()  # wrong
ga.gelu(t, aproximate="tanh")  # wrong
ga.gelu(t, approximate="erf")  # wrong
ga.grad(ga.silu).bind(bta=2.0)  # wrong
ga.softmax.vjp(t, dim=0)  # wrong
ga.softmax(t, -1)  # wrong
ga.geglu(t, t, beta=2.0)  # wrong
ga.glu.inplace(t)  # wrong
"""


def test_the_stub_is_current_and_complete():
    stub = write_stub.PATH.read_text()
    assert stub == write_stub.stub(), "run python -m tools.write_stub"
    assert [name for name in ga.__all__ if not re.search(rf"(def | as |\n){name}\b", stub)] == []


def test_mypy_knows_the_results_and_the_parameters(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api", reason="needs mypy")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    (sample := tmp_path / "sample.py").write_text(SAMPLE)
    report, *_ = api.run(
        [str(sample), "--config-file", str(ROOT / "pyproject.toml"), "--follow-imports=silent"]
    )
    wrong = {n for n, line in enumerate(SAMPLE.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(n) for n in re.findall(r"sample.py:(\d+): error", report)} == wrong, report
