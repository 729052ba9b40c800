"""The tasks that the adapter makes out of an op's own, each by a step that a recorded graph can name."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

from gpuact.kernels.graph.values import REAL, trace
from gpuact.kernels.math.gradients import Formula
from gpuact.ops.elementwise import Broadcast, Elementwise
from gpuact.runtime.rule import Dtypes, Input, Rule
from gpuact.runtime.task import Task


def _over_operands(formula: Formula) -> Elementwise:
    inputs = (Input(f"operand {k}", Dtypes.SAME_OR_FLOAT32) for k in range(formula.inputs))
    return Elementwise(tuple(inputs), formula, Broadcast())


def _term(rule: Elementwise, wrt: int) -> Elementwise:
    """From the operands and a factor, to the factor times one partial derivative."""
    formula, count = rule.formula, rule.formula.inputs + 1
    graph = trace(lambda *xs: [formula.term(wrt, xs[:-1], xs[-1], formula.guarded)], [REAL] * count)
    return _over_operands(Formula(graph, count, formula.guarded, formula.may_flush))


_STEPS: dict[str, Callable[..., Rule]] = {
    "over operands": lambda rule: _over_operands(rule.formula),
    "term": _term,
    "batched": lambda rule: dataclasses.replace(rule, axis=rule.axis + (rule.axis >= 0)),
    "after matmul": lambda rule, has_bias: rule.biased if has_bias else rule.plain,
}


@functools.lru_cache(maxsize=512)
def _derived_rule(rule: Rule, name: str, *arguments: Any) -> Rule:
    return _STEPS[name](rule, *arguments)


class Derived(Task):
    __slots__ = ("base", "step")

    def __init__(self, base: Task, *step: Any) -> None:
        super().__init__(base.name, _derived_rule(base.rule, *step), base.numbers)  # type: ignore[arg-type]
        self.base, self.step = base, step


derived = functools.lru_cache(maxsize=512)(Derived)


COMPILED_OPS = types.SimpleNamespace()
"""The ops that compiled code refers to, by their handles."""


class Live(Task):
    """Compiled code looks it up again on every call, so that a formula's constants are never stale."""

    __slots__ = ("handle",)

    def __init__(self, task: Task, handle: str) -> None:
        super().__init__(task.name, task.rule, task.numbers)  # type: ignore[arg-type]
        self.handle = handle
