"""Ops that normalise along an axis: softmax, log_softmax and logsumexp."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuact.kernels.graph.rows import split
from gpuact.kernels.graph.values import CONDITION, INTEGER, REAL, Builder, Value, trace, where
from gpuact.kernels.math import softmax as formulas
from gpuact.kernels.plan import filling
from gpuact.kernels.specs import Recipe
from gpuact.kernels.views import View, index, replaced
from gpuact.ops import parameters
from gpuact.ops.declaration import Defined, Definition
from gpuact.ops.op import InPlaceOp, Op
from gpuact.ops.parameters import AXIS, Parameter
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Layout, Plan
from gpuact.runtime.rule import RESULT, Dtypes, Input, Kept, Rule, require_axis, require_shape

_WHERE = Input("where", Dtypes.BOOLEAN, has_gradient=False, is_optional=True, follows="scale")


@functools.lru_cache(maxsize=256)
def _recipe(
    formula: Callable[..., Value], left_out: tuple[float, ...], masked: bool, causal: bool, scaled: bool
) -> Recipe:
    """`left_out` is what stands for an entry that is left out: in each array, and then in the result.

    The arrays are followed by the mask if there is one, then by the column and the last column kept.
    """
    builder = Builder()
    *fills, result_fill = left_out
    kinds = [REAL] * len(fills) + [CONDITION] * masked + [INTEGER] * 2 * causal
    values = [builder.input(k, kind) for k, kind in enumerate(kinds)]
    conditions = values[len(fills) :][:masked] + ([values[-2] <= values[-1]] if causal else [])

    def kept(value: Value, otherwise: float) -> Value:
        return where(functools.reduce(operator.and_, conditions), value, otherwise) if conditions else value

    result = formula(*map(kept, values, fills), builder.given(0, is_regular=True) if scaled else 1.0)
    rows, map_graph = split(builder.graph(kept(result, result_fill)).pruned(), len(kinds))
    return Recipe(map_graph, may_flush=True, rows=rows)


@dataclasses.dataclass(frozen=True)
class Softmax(Rule):
    is_log: bool
    axis: int
    causal: bool
    is_scaled: bool

    inputs = Input("x"), _WHERE

    def result(self, x: View, mask: View | None) -> Layout:  # type: ignore[override]
        axis = require_axis(self.axis, x)
        if self.causal and (axis != x.ndim - 1 or x.ndim < 2):
            raise ValueError(
                f"causal needs the last of two or more axes, but axis is {self.axis} and x has shape {x.shape}"
            )
        if mask and (
            mask.ndim > x.ndim
            or any(m not in (1, n) for m, n in zip(mask.shape[::-1], x.shape[::-1], strict=False))
        ):
            raise ValueError(f"where has shape {mask.shape}, which does not broadcast to x's shape {x.shape}")
        return Layout.like(x)

    @property
    def _nothing(self) -> float:
        """The output for an entry that is left out."""
        return -math.inf if self.is_log else 0.0

    def _run(
        self,
        plan: Plan,
        formula: Any,
        left_out: tuple[float, ...],
        arrays: list[View],
        mask: View | None,
        result: View,
    ) -> None:
        shape, inputs = result.shape, [*arrays, *[mask] * bool(mask)]
        if self.causal:
            queries, keys = shape[-2:]
            inputs += index(keys), index(queries, keys - queries).with_axis(1)
        recipe = _recipe(formula, left_out, bool(mask), self.causal, self.is_scaled)
        plan.run(recipe, shape, inputs, [result], self.axis % len(shape))  # type: ignore[arg-type]

    def forward(self, plan: Plan, y: View, x: View, mask: View) -> None:  # type: ignore[override]
        formula = formulas.log_softmax if self.is_log else formulas.softmax
        self._run(plan, formula, (-math.inf, self._nothing), [x], mask, y)

    def backward(self, plan: Plan, gradients: Sequence[View], x: View, mask: View, dy: View) -> None:  # type: ignore[override]
        formula = formulas.log_softmax_backward if self.is_log else formulas.softmax_backward
        self._run(plan, formula, (-math.inf, 0.0, 0.0), [x, dy], mask, gradients[0])

    def keeps(self, backend: Backend, *inputs: View) -> Sequence[Kept]:
        return RESULT, 1

    def pullback(self, plan: Plan, gradients: Sequence[View], y: View, mask: View, dy: View) -> None:  # type: ignore[override]
        formula = formulas.log_softmax_from_output if self.is_log else formulas.softmax_from_output
        self._run(plan, formula, (self._nothing, 0.0, 0.0), [y, dy], mask, gradients[0])


@dataclasses.dataclass(frozen=True)
class FromOutput(Rule):
    softmax: Softmax

    inputs = Input("y"), Input("dy"), _WHERE

    def result(self, y: View, dy: View, mask: View) -> Layout:  # type: ignore[override]
        require_shape("dy", dy, "y", y.shape)
        return self.softmax.result(y, mask)

    def forward(self, plan: Plan, dx: View, y: View, dy: View, mask: View) -> None:  # type: ignore[override]
        self.softmax.pullback(plan, [dx], y, mask, dy)


def _declare(name: str, doc: str, is_log: bool) -> InPlaceOp:
    def define(axis: int, scale: float, causal: bool) -> Definition:
        return Softmax(is_log, axis, causal, scale != 1), [scale]

    def from_output(**params: Any) -> Definition:
        rule, numbers = define(**params)
        return FromOutput(rule), numbers  # type: ignore[arg-type]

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

    def result(self, x: View) -> Layout:  # type: ignore[override]
        axis, like = require_axis(self.axis, x), Layout.like(x)
        return like._replace(shape=replaced(x.shape, axis, 1)) if self.keepdims else like.without(axis)

    def _per_row(self, view: View, x: View) -> View:
        return view if self.keepdims else view.with_axis(self.axis % x.ndim)

    def forward(self, plan: Plan, y: View, x: View) -> None:  # type: ignore[override]
        if not x.size:
            return plan.run(filling(-np.inf), y.shape, [], [y])
        plan.run(
            _logsumexp_recipe(formulas.logsumexp, 1), x.shape, [x], [self._per_row(y, x)], self.axis % x.ndim
        )

    def backward(self, plan: Plan, gradients: Sequence[View], x: View, dy: View) -> None:  # type: ignore[override]
        recipe = _logsumexp_recipe(formulas.logsumexp_backward, 2)
        plan.run(recipe, x.shape, [x, self._per_row(dy, x)], gradients, self.axis % x.ndim)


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
