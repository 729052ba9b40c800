"""Ops that normalise along an axis: softmax, log_softmax and logsumexp."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuact.kernels.graph.rows import split
from gpuact.kernels.graph.values import CONDITION, INTEGER, REAL, Builder, Value, trace, where
from gpuact.kernels.math import softmax as formulas
from gpuact.kernels.plan import filling
from gpuact.kernels.specs import Recipe
from gpuact.kernels.views import Shape, View, index, replaced
from gpuact.ops import parameters
from gpuact.ops.declaration import Defined, Definition
from gpuact.ops.op import InPlaceOp, Op
from gpuact.ops.parameters import AXIS, Parameter
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Layout, Plan
from gpuact.runtime.rule import RESULT, Dtypes, Input, Kept, Rule, require_axis, require_shape

_WHERE = Input("where", Dtypes.BOOLEAN, has_gradient=False, is_optional=True, follows="scale")


class _Pass(NamedTuple):
    """A formula, and what stands for an entry that is left out."""

    formula: Callable[..., Value]
    operands: tuple[float, ...]
    result: float


class _Passes(NamedTuple):
    forward: _Pass
    backward: _Pass
    from_output: _Pass


_PLAIN = _Passes(
    _Pass(formulas.softmax, operands=(-math.inf,), result=0.0),
    _Pass(formulas.softmax_backward, operands=(-math.inf, 0.0), result=0.0),
    _Pass(formulas.softmax_from_output, operands=(0.0, 0.0), result=0.0),
)
_LOG = _Passes(
    _Pass(formulas.log_softmax, operands=(-math.inf,), result=-math.inf),
    _Pass(formulas.log_softmax_backward, operands=(-math.inf, 0.0), result=0.0),
    _Pass(formulas.log_softmax_from_output, operands=(-math.inf, 0.0), result=0.0),
)


@functools.lru_cache(maxsize=256)
def _recipe(work: _Pass, is_masked: bool, is_causal: bool, is_scaled: bool) -> Recipe:
    """Its inputs are the operands, then the mask if there is one, then the column and the last one kept."""
    builder, inputs = Builder(), []

    def next_input(kind: str) -> Value:
        inputs.append(kind)
        return builder.input(len(inputs) - 1, kind)

    operands = [next_input(REAL) for _ in work.operands]
    conditions = [next_input(CONDITION)] if is_masked else []
    if is_causal:
        column, last_kept = next_input(INTEGER), next_input(INTEGER)
        conditions.append(column <= last_kept)

    def kept(value: Value, otherwise: float) -> Value:
        return where(functools.reduce(operator.and_, conditions), value, otherwise) if conditions else value

    scale = builder.given(0, is_regular=True) if is_scaled else 1.0
    result = kept(work.formula(*map(kept, operands, work.operands), scale), work.result)
    rows, map_graph = split(builder.graph(result).pruned(), len(inputs))
    return Recipe(map_graph, may_flush=True, rows=rows)


@dataclasses.dataclass(frozen=True)
class Softmax(Rule):
    is_log: bool
    axis: int
    causal: bool
    is_scaled: bool

    inputs = Input("x"), _WHERE

    def result(self, *inputs: View) -> Layout:
        x, mask = inputs
        axis = require_axis(self.axis, x)
        if self.causal and (axis != x.ndim - 1 or x.ndim < 2):
            raise ValueError(
                f"causal needs the last of two or more axes, "
                f"but axis is {self.axis} and x has shape {x.shape}"
            )
        if mask and not _broadcasts(mask.shape, x.shape):
            raise ValueError(f"where has shape {mask.shape}, which does not broadcast to x's shape {x.shape}")
        return Layout.like(x)

    def forward(self, plan: Plan, y: View, *inputs: View) -> None:
        x, mask = inputs
        self._run(plan, self._passes.forward, [x], mask, y)

    def backward(self, plan: Plan, gradients: Sequence[View], *inputs_and_dy: View) -> None:
        x, mask, dy = inputs_and_dy
        self._run(plan, self._passes.backward, [x, dy], mask, *gradients)

    def keeps(self, backend: Backend, *inputs: View) -> Sequence[Kept]:
        return (RESULT, self.inputs.index(_WHERE)) if self.is_log else (RESULT,)

    def pullback(self, plan: Plan, gradients: Sequence[View], *kept_and_dy: View) -> None:
        if self.is_log:
            self.from_output(plan, *gradients, *kept_and_dy)
        else:  # a masked entry has probability 0, which hides its dy as well as any mask
            y, dy = kept_and_dy
            dataclasses.replace(self, causal=False).from_output(plan, gradients[0], y, None, dy)

    def from_output(self, plan: Plan, dx: View, y: View, mask: View | None, dy: View) -> None:
        self._run(plan, self._passes.from_output, [y, dy], mask, dx)

    @property
    def _passes(self) -> _Passes:
        return _LOG if self.is_log else _PLAIN

    def _run(self, plan: Plan, work: _Pass, operands: list[View], mask: View | None, result: View) -> None:
        inputs = [*operands, mask] if mask else operands
        if self.causal:
            queries, keys = result.shape[-2:]
            inputs = [*inputs, index(keys), index(queries, start=keys - queries).with_axis(1)]
        recipe = _recipe(work, bool(mask), self.causal, self.is_scaled)
        plan.run(recipe, result.shape, inputs, [result], self.axis % result.ndim)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(m in (1, n) for m, n in zip(shape[::-1], to[::-1], strict=False))


@dataclasses.dataclass(frozen=True)
class FromOutput(Rule):
    softmax: Softmax

    inputs = Input("y"), Input("dy"), _WHERE

    def result(self, *inputs: View) -> Layout:
        y, dy, mask = inputs
        require_shape("dy", dy, "y", y.shape)
        return self.softmax.result(y, mask)

    def forward(self, plan: Plan, dx: View, *inputs: View) -> None:
        y, dy, mask = inputs
        self.softmax.from_output(plan, dx, y, mask, dy)


def _declare(name: str, doc: str, is_log: bool) -> InPlaceOp:
    def define(axis: int, scale: float, causal: bool) -> tuple[Softmax, list[float]]:
        return Softmax(is_log, axis, causal, is_scaled=scale != 1), [scale]

    def from_output(**params: Any) -> Definition:
        rule, numbers = define(**params)
        return FromOutput(rule), numbers

    options = {
        "axis": AXIS,
        "scale": Parameter(parameters.positive, 1.0),
        "causal": Parameter(parameters.flag, False),
    }
    return InPlaceOp(Defined(name, doc, Softmax.inputs, options, define, from_output))


softmax = _declare(
    "softmax",
    """exp(scale·x) / sum(exp(scale·x)) along an axis, over the entries that `where` and `causal` keep.

    A row of all −inf gives zeros, entries at +inf share the whole mass, and a NaN makes its row NaN.

    >>> ga.softmax([0.0, 9.0, 0.0], where=[True, False, True])
    array([0.5, 0. , 0.5])
    """,
    is_log=False,
)

log_softmax = _declare(
    "log_softmax",
    """The logarithm of `softmax`. A confident winner keeps its small log-probability.

    >>> ga.log_softmax([0.0, -50.0])
    array([-1.92874985e-22, -5.00000000e+01])
    """,
    is_log=True,
)


@functools.cache
def _logsumexp_recipe(formula: Callable[..., Value], inputs: int) -> Recipe:
    rows, map_graph = split(trace(lambda *values: [formula(*values)], [REAL] * inputs), inputs, per_row=[1])
    return Recipe(map_graph, may_flush=True, rows=rows)


@dataclasses.dataclass(frozen=True)
class LogSumExp(Rule):
    axis: int
    keepdims: bool

    inputs = (Input("x"),)

    def result(self, *inputs: View) -> Layout:
        (x,) = inputs
        axis, like = require_axis(self.axis, x), Layout.like(x)
        return like._replace(shape=replaced(x.shape, axis, 1)) if self.keepdims else like.without(axis)

    def forward(self, plan: Plan, y: View, *inputs: View) -> None:
        (x,) = inputs
        if x.size:
            recipe = _logsumexp_recipe(formulas.logsumexp, inputs=1)
            plan.run(recipe, x.shape, [x], [self._per_row(y, x)], self.axis % x.ndim)
        else:
            plan.run(filling(-math.inf), y.shape, [], [y])

    def backward(self, plan: Plan, gradients: Sequence[View], *inputs_and_dy: View) -> None:
        x, dy = inputs_and_dy
        recipe = _logsumexp_recipe(formulas.logsumexp_backward, inputs=2)
        plan.run(recipe, x.shape, [x, self._per_row(dy, x)], gradients, self.axis % x.ndim)

    def _per_row(self, view: View, x: View) -> View:
        return view if self.keepdims else view.with_axis(self.axis % x.ndim)


logsumexp = Op(
    Defined(
        "logsumexp",
        """log(sum(exp(x))) along an axis. An empty or all −inf row gives −inf, with gradient 0.

        >>> ga.logsumexp([[0.0, 0.0], [1000.0, 0.0]])
        array([6.93147181e-01, 1.00000000e+03])
        """,
        LogSumExp.inputs,
        {"axis": AXIS, "keepdims": Parameter(parameters.flag, False)},
        lambda axis, keepdims: (LogSumExp(axis, keepdims), ()),
    )
)
