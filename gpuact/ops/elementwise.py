"""Ops that are a formula of one element of each input: the rule that plans them, and their declaration."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuact.kernels.graph.values import Builder, Value, refuse
from gpuact.kernels.math.formula import Mask
from gpuact.kernels.math.gradients import Formula
from gpuact.kernels.specs import BIT, Recipe
from gpuact.kernels.views import Shape, View, c_order
from gpuact.ops.declaration import Declaration, Definition, Params
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Layout, Plan
from gpuact.runtime.rule import Input, Kept, Rule, along, require_axis, require_shape

Names = Sequence[str]


def _broadcast_shape(views: Sequence[View]) -> Any:
    """None if there is none. Lengths may be a tracer's symbols, which NumPy would turn into numbers."""
    shape: Shape = ()
    for column in itertools.zip_longest(*(view.shape[::-1] for view in views), fillvalue=1):
        length, *others = [n for n in column if not (isinstance(n, int) and n == 1)] or [1]
        if any(n != length for n in others):
            return None
        shape = length, *shape
    return shape


# An arrangement turns an op's inputs, or their gradients, into operands that broadcast together.


@dataclasses.dataclass(frozen=True)
class Broadcast:
    """NumPy's rule."""

    def __call__(self, names: Names, *views: View) -> Sequence[View]:
        if _broadcast_shape(views) is None:
            shapes = ", ".join(
                f"{name} has shape {view.shape}" for name, view in zip(names, views, strict=True)
            )
            raise ValueError(f"{shapes}; they must broadcast together")
        return views


@dataclasses.dataclass(frozen=True)
class EqualShapes:
    def __call__(self, names: Names, *views: View) -> Sequence[View]:
        for name, view in zip(names[1:], views[1:], strict=True):
            require_shape(name, view, names[0], views[0].shape)
        return views


@dataclasses.dataclass(frozen=True)
class Vector:
    """The second input lies along an axis of the first."""

    axis: int

    def __call__(self, names: Names, x: View, vector: View) -> Sequence[View]:
        return x, along(names[1], vector, x, self.axis)


@dataclasses.dataclass(frozen=True)
class Weights(Vector):
    """Or else it has one element, or the shape of the first."""

    def __call__(self, names: Names, x: View, weights: View) -> Sequence[View]:
        if x.ndim or self.axis != -1:
            require_axis(self.axis, x)
        if weights.ndim == x.ndim and weights.shape == x.shape:
            return x, weights
        return (
            (x, weights._replace(shape=(), strides=()))
            if weights.size == 1
            else super().__call__(names, x, weights)
        )


@dataclasses.dataclass(frozen=True)
class Halves:
    """The one input is cut in two along an axis, and the gate is the first operand."""

    axis: int
    gate: str

    def __call__(self, names: Names, x: View) -> Sequence[View]:
        axis = require_axis(self.axis, x)
        half = x.shape[axis] // 2
        if x.shape[axis] % 2:
            raise ValueError(
                f"x has shape {x.shape}; axis {axis} must have an even length, to be split in halves"
            )
        return [x.sliced(axis, start, half) for start in ((0, half) if self.gate == "first" else (half, 0))]


Arrangement = Callable[..., Sequence[View]]


@functools.lru_cache(maxsize=512)
def _recipe(formula: Formula, method: str) -> Recipe:
    return Recipe(
        formula.graph.pruned() if method == "forward" else getattr(formula, method)(), formula.may_flush
    )


@dataclasses.dataclass(frozen=True)
class Elementwise(Rule):
    inputs: tuple[Input, ...]
    formula: Formula
    arrangement: Arrangement

    def operands(self, *views: View) -> tuple[Shape, Sequence[View]]:
        """The result's shape, and the views that the formula takes its elements from."""
        operands = self.arrangement([spec.name for spec in self.inputs], *views)
        return _broadcast_shape(operands), operands

    def result(self, *inputs: View) -> Layout:
        shape, operands = self.operands(*inputs)
        whole = (view for view in operands if view.ndim == len(shape) and view.shape == shape)
        order = next((view.order for view in whole), c_order(len(shape)))
        return Layout(Layout.like(inputs[0]).dtype, shape, order)

    def forward(self, plan: Plan, y: View, *inputs: View) -> None:
        plan.run(_recipe(self.formula, "forward"), *self.operands(*inputs), [y])

    def backward(self, plan: Plan, gradients: Sequence[View], *inputs_and_dy: View) -> None:
        *inputs, dy = inputs_and_dy
        shape, operands = self.operands(*inputs)
        plan.run(_recipe(self.formula, "backward"), shape, [*operands, dy], self.operands(*gradients)[1])

    def keeps(self, backend: Backend, *inputs: View) -> Sequence[Kept]:
        masks = [self.result(*inputs)._replace(dtype=BIT)] * self.formula.masks
        return masks or super().keeps(backend, *inputs)

    def forward_keeping(self, plan: Plan, y: View, kept: Sequence[View], *inputs: View) -> None:
        if not self.formula.masks:
            return self.forward(plan, y, *inputs)
        plan.run(_recipe(self.formula, "forward_with_masks"), *self.operands(*inputs), [y, *kept])

    def pullback(self, plan: Plan, gradients: Sequence[View], *kept_and_dy: View) -> None:
        if not self.formula.masks:
            return self.backward(plan, gradients, *kept_and_dy)
        *masks, dy = kept_and_dy
        plan.run(
            _recipe(self.formula, "backward_from_masks"), dy.shape, [dy, *masks], self.operands(*gradients)[1]
        )

    def flat(self, method: str) -> Recipe | None:
        is_flat = isinstance(self.arrangement, (Broadcast, EqualShapes)) and method in ("forward", "backward")
        return _recipe(self.formula, method) if is_flat else None


class Traits(NamedTuple):
    """See `Formula`."""

    guarded: bool = True
    may_flush: bool = False
    mask: Mask | None = None


class ElementwiseDeclaration(Declaration):
    def trace(self, values: Sequence[Value], params: Params) -> Value:
        """The formula, of one element of each operand."""
        raise NotImplementedError

    def step(self, values: Sequence[Value], params: Params) -> Value:
        if len(values) != self.operands:
            return super().step(values, params)
        if isinstance(arrangement := self.arrangement(params), Vector) and arrangement.axis != -1:
            refuse(
                f"{self.name} with axis={arrangement.axis}",
                "its arrays broadcast as in NumPy, so leave axis out and reshape the vector before the call",
            )
        return self.trace(values, params)

    @property
    def operands(self) -> int:
        """How many values the formula takes."""
        return len(self.inputs)

    def traits(self, params: Params) -> Traits:
        return Traits()

    def arrangement(self, params: Params) -> Arrangement:
        return Broadcast()

    def define(self, params: Params) -> Definition:
        numbers: list[float] = []
        builder, (guarded, may_flush, mask) = Builder(numbers=numbers), self.traits(params)
        graph = builder.graph(self.trace([builder.input(k) for k in range(self.operands)], params))
        formula = Formula(graph, self.operands, guarded, may_flush)
        if mask:
            formula = formula._replace(masks=mask.bits, leak=None if mask.leak is None else len(numbers))
            numbers.append(mask.leak or 0.0)
        return Elementwise(self.inputs, formula, self.arrangement(params)), numbers
