"""Cross-entropy with integer labels: one small pass over the labels, then a row program over the logits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpuact.kernels.graph.rows import split
from gpuact.kernels.graph.values import INTEGER, REAL, Builder, Value, trace
from gpuact.kernels.math import loss as formulas
from gpuact.kernels.math.instructions import to_real
from gpuact.kernels.plan import COPY
from gpuact.kernels.specs import INDEX, Recipe, compute_type
from gpuact.kernels.views import View, address_of, index, integer
from gpuact.ops import parameters
from gpuact.ops.declaration import Defined, Definition
from gpuact.ops.op import Loss
from gpuact.ops.parameters import AXIS, Parameter
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Layout, Plan
from gpuact.runtime.rule import Dtypes, Input, Kept, Rule, along, require_axis

T = TypeVar("T")

_Formula = Callable[..., list[Value]]
"""A method of `formulas.Loss`."""


class _Options(NamedTuple, Generic[T]):
    """Something for each run-time number, in their order."""

    smoothing: T
    softcap: T
    z_loss: T


class _Targets(NamedTuple, Generic[T]):
    """What is worked out from the labels and weights alone. `formulas.Loss` describes each."""

    label: T
    importance: T
    divisor: T
    spread: T


def _numbers(builder: Builder) -> _Options[Value]:
    return _Options(*map(builder.given, range(len(_Options._fields))))


@functools.cache
def _label_recipe(is_weighted: bool, counts_invalid: bool) -> Recipe:
    def read(label: Value, classes: Value, ignore_index: Value, weights: Value | None = None) -> list[Value]:
        *targets, is_invalid = formulas.read_label(label, classes, ignore_index, weights)
        return [*targets, is_invalid] if counts_invalid else targets

    return Recipe(trace(read, [INTEGER] * (3 + is_weighted)))


@functools.cache
def _spread_recipe(is_weighted: bool) -> Recipe:
    def spread(classes: Value, weight: Value | float = 1.0) -> list[Value]:
        return [_numbers(classes.builder).smoothing / to_real(classes) * weight]

    return Recipe(trace(spread, [INTEGER] + [REAL] * is_weighted))


@functools.lru_cache(maxsize=256)
def _row_recipe(formula: _Formula, options: _Options[bool], is_mean: bool, arguments: int) -> Recipe:
    """Its inputs are three that vary along a row, the row's targets, and the formula's own arguments."""
    builder, kinds = Builder(), [REAL, INTEGER, REAL, INTEGER, REAL, REAL] + [REAL] * arguments
    logit, column, spread, label, importance, divisor, *rest = map(builder.input, range(len(kinds)), kinds)
    loss = formulas.Loss(
        logit,
        column,
        label,
        importance,
        divisor if is_mean else None,
        spread if options.smoothing else None,
        *(number if is_used else None for number, is_used in zip(_numbers(builder), options, strict=True)),
    )
    rows, map_graph = split(builder.graph(*formula(loss, *rest)).pruned(), len(kinds), range(3, len(kinds)))
    return Recipe(map_graph, may_flush=True, rows=rows)


_MEAN = Recipe(trace(lambda loss, divisor: [formulas.divided(loss, divisor)], [REAL] * 2))


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Rule):
    axis: int
    reduction: str
    ignore_index: int
    options: _Options[bool]
    """Which of the run-time numbers are in use."""

    inputs = (
        Input("logits"),
        Input("labels", Dtypes.INTEGER, has_gradient=False),
        Input("weight", Dtypes.SAME_OR_FLOAT32, has_gradient=False, is_optional=True, follows="ignore_index"),
    )
    takes_number_as_dy = True

    def result(self, *inputs: View) -> Layout:
        logits, labels, weight = inputs
        rows = self._per_row(logits)
        if labels.shape != rows.shape:
            raise ValueError(
                f"labels has shape {labels.shape} but logits has {logits.shape}; "
                f"without axis {self.axis}, which holds the classes, that is {rows.shape}"
            )
        if weight:
            along("weight", weight, logits, self.axis, "logits")
        if not logits.shape[self.axis] and labels.size:
            raise ValueError(f"logits has shape {logits.shape}, with no classes along axis {self.axis}")
        return rows if self.reduction == "none" else Layout(rows.dtype, (), ())

    def forward(self, plan: Plan, y: View, *inputs: View) -> None:
        logits, targets = inputs[0], self._new_targets(plan, *inputs)
        self._run(plan, formulas.Loss.forward, logits, targets, y=y)

    def backward(self, plan: Plan, gradients: Sequence[View], *inputs_and_dy: View) -> None:
        logits, labels, weight, dy = inputs_and_dy
        targets = self._new_targets(plan, logits, labels, weight)
        self._run(plan, formulas.Loss.backward, logits, targets, arguments=[dy], gradients=gradients)

    def value_and_grad(self, plan: Plan, y: View, gradient: View, *inputs: View) -> None:
        logits, targets = inputs[0], self._new_targets(plan, *inputs)
        self._run(plan, formulas.Loss.value_and_grad, logits, targets, gradients=[gradient], y=y)

    def keeps(self, backend: Backend, *inputs: View) -> Sequence[Kept]:
        """The logits, the targets, and each row's `formulas.Totals`."""
        logits, _, weight = inputs
        totals = len(formulas.Totals._fields) - (not self.options.smoothing)
        return 0, *self._target_layouts(logits, weight), *[self._per_row(logits)] * totals

    def forward_keeping(self, plan: Plan, y: View, kept: Sequence[View], *inputs: View) -> None:
        logits, targets, totals = _parts_of(kept)
        self._fill_targets(plan, targets, *inputs)
        self._run(plan, formulas.Loss.forward_keeping, logits, targets, y=y, totals=totals)

    def pullback(self, plan: Plan, gradients: Sequence[View], *kept_and_dy: View) -> None:
        *kept, dy = kept_and_dy
        logits, targets, totals = _parts_of(kept)
        self._run(plan, formulas.Loss.pullback, logits, targets, arguments=[dy, *totals], gradients=gradients)

    def _per_row(self, logits: View) -> Layout:
        like = Layout.like(logits)._replace(dtype=compute_type(logits.dtype))
        return like.without(require_axis(self.axis, logits, "logits"))

    def _target_layouts(self, logits: View, weight: View | None) -> _Targets[Layout]:
        rows, classes = self._per_row(logits), logits.shape[self.axis]
        return _Targets(
            label=rows._replace(dtype=np.dtype(np.int32 if integer(classes).dtype is INDEX else np.int64)),
            importance=rows,
            divisor=Layout(rows.dtype, (), ()),
            spread=Layout.in_c_order(rows.dtype, (classes,) if weight and self.options.smoothing else ()),
        )

    def _new_targets(self, plan: Plan, logits: View, labels: View, weight: View | None) -> _Targets[View]:
        targets = _Targets(*map(plan.new, self._target_layouts(logits, weight)))
        self._fill_targets(plan, targets, logits, labels, weight)
        return targets

    def _fill_targets(
        self, plan: Plan, targets: _Targets[View], logits: View, labels: View, weight: View | None
    ) -> None:
        classes, compute = logits.shape[self.axis], compute_type(logits.dtype)
        weights = [plan.copy(weight, Layout.in_c_order(compute, weight.shape))] if weight else []
        # A GPU call never waits for an answer, so there a bad label can only make its row NaN.
        invalid = [plan.new(Layout(compute, (), ()))] if plan.backend.is_host else []
        plan.run(
            _label_recipe(bool(weight), bool(invalid)),
            labels.shape,
            [labels, integer(classes), integer(self.ignore_index), *map(address_of, weights)],
            [targets.label, targets.importance, targets.divisor, *invalid],
        )
        if invalid:
            plan.call(functools.partial(_require_valid, classes, self.ignore_index), *invalid, labels)
        if self.options.smoothing:
            spread = targets.spread
            plan.run(_spread_recipe(bool(weight)), spread.shape, [integer(classes), *weights], [spread])

    def _run(
        self,
        plan: Plan,
        formula: _Formula,
        logits: View,
        targets: _Targets[View],
        *,
        arguments: Sequence[View] = (),
        gradients: Sequence[View] = (),
        y: View | None = None,
        totals: Sequence[View] = (),
    ) -> None:
        """Give `formula` its arguments, and put its results in `gradients`, y and `totals`."""
        axis, is_mean = self.axis % logits.ndim, self.reduction == "mean"

        def per_class(*views: View) -> list[View]:
            return [view.along(axis, logits.ndim) if view.ndim else view for view in views]

        def per_row(*views: View) -> list[View]:
            return [view.with_axis(axis) if view.ndim else view for view in views]

        losses = [y if self.reduction == "none" else plan.new(self._per_row(logits))] if y else []
        inputs = [
            logits,
            *per_class(index(logits.shape[axis]), targets.spread),
            *per_row(targets.label, targets.importance, targets.divisor, *arguments),
        ]
        recipe = _row_recipe(formula, self.options, is_mean, len(arguments))
        plan.run(recipe, logits.shape, inputs, [*gradients, *per_row(*losses, *totals)], axis)
        if y and is_mean:
            plan.run(_MEAN, targets.label.shape, [*losses, targets.divisor], [y])
        elif y and self.reduction == "sum":
            plan.run(COPY, targets.label.shape, losses, [y])


def _parts_of(kept: Sequence[View]) -> tuple[View, _Targets[View], Sequence[View]]:
    logits, label, importance, divisor, spread, *totals = kept
    return logits, _Targets(label, importance, divisor, spread), totals


def _require_valid(classes: int, ignore_index: int, invalid: Any, labels: Any) -> None:
    if invalid:
        given = np.asarray(labels)
        label = given[((given < 0) | (given >= classes)) & (given != ignore_index)][0]
        raise ValueError(
            f"labels holds {label}, but logits has {classes} classes; "
            f"a label must be from 0 to {classes - 1}, or be ignore_index ({ignore_index})"
        )


def _define(
    axis: int, reduction: str, ignore_index: int, label_smoothing: float, softcap: float | None, z_loss: float
) -> Definition:
    numbers = _Options(label_smoothing, softcap or 0.0, z_loss)
    return CrossEntropy(axis, reduction, ignore_index, _Options(*map(bool, numbers))), numbers


cross_entropy = Loss(
    Defined(
        "cross_entropy",
        """−log softmax(logits)[label] for each row, reduced. It is float32, or float64 for float64 logits.

        `weight` has one number for each class. `softcap=c` replaces each logit z by c·tanh(z/c), and
        `z_loss=k` adds k·logsumexp². A row whose label is `ignore_index` gives nothing, and the mean over
        no rows is 0.

        >>> ga.cross_entropy([[0.0, 0.0], [0.0, -50.0]], [0, 0], reduction="none")
        array([6.93147181e-01, 1.92874985e-22])
        """,
        CrossEntropy.inputs,
        {
            "axis": AXIS,
            "reduction": Parameter(parameters.choice("mean", "sum", "none"), "mean"),
            "ignore_index": Parameter(parameters.integer, -100),
            "label_smoothing": Parameter(parameters.within(0, 1, "from 0 to 1"), 0.0),
            "softcap": Parameter(parameters.optional(parameters.positive), None),
            "z_loss": Parameter(parameters.within(0, np.inf, "that is not negative"), 0.0),
        },
        _define,
    )
)
