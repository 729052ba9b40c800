"""Cross-entropy with integer labels: one small pass over the labels, then a row program over the logits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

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

_SMOOTHING, _SOFTCAP, _Z_LOSS = range(3)
"""The places of the run-time numbers."""


class _Targets(NamedTuple):
    """What is worked out from the labels and weights alone, in the type of the computation."""

    label: Any
    importance: Any
    divisor: Any
    """Of the mean."""
    spread: Any
    """Each class's weight times its share of the smoothing, or one number if there are no weights."""


@functools.cache
def _label_recipe(is_weighted: bool, counts_invalid: bool) -> Recipe:
    def read(label: Value, classes: Value, ignore_index: Value, weights: Value | None = None) -> list[Value]:
        return formulas.read_label(label, classes, ignore_index, weights)[: 3 + counts_invalid]

    return Recipe(trace(read, [INTEGER] * (3 + is_weighted)))


@functools.cache
def _spread_recipe(is_weighted: bool) -> Recipe:
    def spread(classes: Value, weight: Value | float = 1.0) -> list[Value]:
        return [classes.builder.given(_SMOOTHING) / to_real(classes) * weight]

    return Recipe(trace(spread, [INTEGER] + [REAL] * is_weighted))


_MEAN = Recipe(trace(lambda loss, divisor: [formulas.divided(loss, divisor)], [REAL] * 2))


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Rule):
    axis: int
    reduction: str
    ignore_index: int
    options: tuple[bool, bool, bool]
    """Which of the run-time numbers are in use."""

    inputs = (
        Input("logits"),
        Input("labels", Dtypes.INTEGER, has_gradient=False),
        Input("weight", Dtypes.SAME_OR_FLOAT32, has_gradient=False, is_optional=True, follows="ignore_index"),
    )
    takes_number_as_dy = True

    def _per_row(self, logits: View) -> Layout:
        like = Layout.like(logits)._replace(dtype=compute_type(logits.dtype))
        return like.without(require_axis(self.axis, logits, "logits"))

    def result(self, logits: View, labels: View, weight: View | None) -> Layout:  # type: ignore[override]
        rows = self._per_row(logits)
        if labels.shape != rows.shape:
            raise ValueError(
                f"labels has shape {labels.shape} but logits has {logits.shape}; "
                f"without axis {self.axis}, which holds the classes, that is {rows.shape}"
            )
        if weight:
            along("weight", weight, logits, self.axis, "logits")
        if labels.size and not logits.size:
            raise ValueError(f"logits has shape {logits.shape}, with no classes along axis {self.axis}")
        return rows if self.reduction == "none" else Layout(rows.dtype, (), ())

    def forward(self, plan: Plan, y: View, *inputs: View) -> None:
        self._run(plan, inputs[0], self._read_labels(plan, *inputs), y=y)

    def backward(self, plan: Plan, gradients: Sequence[View], *inputs_and_dy: View) -> None:
        *inputs, dy = inputs_and_dy
        self._run(plan, inputs[0], self._read_labels(plan, *inputs), dlogits=gradients[0], dy=dy)

    def value_and_grad(self, plan: Plan, y: View, gradient: View, *inputs: View) -> None:
        self._run(plan, inputs[0], self._read_labels(plan, *inputs), y=y, dlogits=gradient)

    def keeps(self, backend: Backend, logits: View, labels: View, weight: View) -> Sequence[Kept]:  # type: ignore[override]
        return (
            0,
            *self._target_layouts(logits, weight),
            *[self._per_row(logits)] * (3 + self.options[_SMOOTHING]),
        )

    def forward_keeping(self, plan: Plan, y: View, kept: Sequence[View], *inputs: View) -> None:
        targets, totals = _Targets(*kept[1:5]), kept[5:]
        self._run(plan, inputs[0], self._read_labels(plan, *inputs, targets), y=y, totals=totals)

    def pullback(self, plan: Plan, gradients: Sequence[View], logits: View, *kept_and_dy: View) -> None:  # type: ignore[override]
        *kept, dy = kept_and_dy
        self._run(plan, logits, _Targets(*kept[:4]), dlogits=gradients[0], dy=dy, totals=kept[4:])

    def _target_layouts(self, logits: View, weight: View | None) -> _Targets:
        rows, classes = self._per_row(logits), logits.shape[self.axis]
        label_type = np.dtype(np.int32 if integer(classes).dtype is INDEX else np.int64)
        spread = Layout.in_c_order(rows.dtype, (classes,) if weight and self.options[_SMOOTHING] else ())
        return _Targets(rows._replace(dtype=label_type), rows, Layout(rows.dtype, (), ()), spread)

    def _read_labels(
        self, plan: Plan, logits: View, labels: View, weight: View | None, targets: _Targets | None = None
    ) -> _Targets:
        layouts, classes = self._target_layouts(logits, weight), integer(logits.shape[self.axis])
        targets = targets or _Targets(*map(plan.new, layouts))
        weights = (
            [plan.copy(weight, Layout.in_c_order(layouts.divisor.dtype, weight.shape))] if weight else []
        )
        # A GPU call never waits for an answer, so there a bad label can only make its row NaN.
        invalid = [plan.new(layouts.divisor)] if plan.backend.is_host else []
        inputs = [labels, classes, integer(self.ignore_index), *map(address_of, weights)]
        plan.run(_label_recipe(bool(weight), bool(invalid)), labels.shape, inputs, [*targets[:3], *invalid])
        if invalid:
            plan.call(functools.partial(_require_valid, classes.offset, self.ignore_index), *invalid, labels)
        if self.options[_SMOOTHING]:
            plan.run(
                _spread_recipe(bool(weight)), targets.spread.shape, [classes, *weights], [targets.spread]
            )
        return targets

    def _run(
        self,
        plan: Plan,
        logits: View,
        targets: _Targets,
        y: View | None = None,
        dlogits: View | None = None,
        dy: View | None = None,
        totals: Sequence[View] = (),
    ) -> None:
        """Fill y, dlogits or both. Beside y, `totals` are filled too; without it they are given."""
        axis, rows = self.axis % logits.ndim, self._per_row(logits)

        def per_row(*views: View | None) -> list[View]:
            return [view.with_axis(axis) if view.ndim else view for view in views if view]

        losses = y and (y if self.reduction == "none" else plan.new(rows))
        spread = targets.spread.along(axis, logits.ndim) if targets.spread.ndim else targets.spread
        inputs = [logits, index(logits.shape[axis]).along(axis, logits.ndim), spread]
        inputs += per_row(targets.label, targets.importance, targets.divisor, dy, *(() if y else totals))
        outputs = [dlogits] * bool(dlogits) + per_row(losses, *(totals if y else ()))
        recipe = _recipe(
            self.options, self.reduction == "mean" and bool(dlogits), bool(y), bool(dlogits), len(totals)
        )
        plan.run(recipe, logits.shape, inputs, outputs, axis)  # type: ignore[arg-type]
        if y and losses and self.reduction != "none":
            is_mean = self.reduction == "mean"
            plan.run(_MEAN if is_mean else COPY, rows.shape, [losses, *[targets.divisor] * is_mean], [y])


@functools.lru_cache(maxsize=256)
def _recipe(
    options: tuple[bool, ...], is_mean: bool, has_loss: bool, has_gradient: bool, totals: int
) -> Recipe:
    """For the operands of `CrossEntropy._run`."""
    builder = Builder()
    kinds = [REAL, INTEGER, REAL, INTEGER, REAL, REAL] + ([] if has_loss else [REAL] * (1 + totals))
    logit, column, spread, label, importance, divisor, *given = map(builder.input, range(len(kinds)), kinds)
    numbers = [builder.given(k) if is_used else None for k, is_used in enumerate(options)]
    loss = formulas.Loss(logit, column, label, importance, spread if options[_SMOOTHING] else None, *numbers)
    value, found, weight = loss.forward()
    results: list[Any] = [value, *found[:totals]] if has_loss else []
    if has_gradient:
        dy, *known = given or [1.0]
        dy = formulas.divided(dy, divisor) if is_mean else dy
        results.insert(
            0, loss.gradient(formulas.Totals(*known), dy) if known else loss.gradient(found, dy, weight)
        )  # type: ignore[arg-type]
    rows, map_graph = split(builder.graph(*results).pruned(), len(kinds), per_row=range(3, len(kinds)))
    return Recipe(map_graph, may_flush=True, rows=rows)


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
    numbers = label_smoothing, softcap or 0.0, z_loss
    return CrossEntropy(axis, reduction, ignore_index, tuple(map(bool, numbers))), numbers  # type: ignore[arg-type]


cross_entropy = Loss(
    Defined(
        "cross_entropy",
        """−log softmax(logits)[label] for each row, reduced. The loss is float32, or float64 for float64 logits.

        `weight` has one number for each class. `softcap=c` replaces each logit z by c·tanh(z/c), and `z_loss=k`
        adds k·logsumexp². A row whose label is `ignore_index` gives nothing, and the mean over no rows is 0.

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
