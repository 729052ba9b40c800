"""From the shapes and strides of some arrays to the loops that cover them, on either backend."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .math import forms
from .spec import Access, Operand, Recipe, Spec, compute_type

Shape = tuple[int, ...]
Layout = tuple[np.dtype, Shape, Shape]
"""An array's dtype, shape and strides."""

Launch = Callable[[np.ndarray, tuple[Any, ...]], None]
"""Runs one loop, given the run-time parameters and the arrays."""

_LONG_RUN = 32


class Loop(NamedTuple):
    """Two or more axes, innermost first: along a row, from row to row, then the rest."""

    spec: Spec
    shape: Shape
    strides: tuple[Shape, ...]
    """By operand, then axis. Along the folded axis, a total's stride leads from group to group."""

    @property
    def fold(self) -> int | None:
        """The axis along which the totals are taken."""
        return next((int(total.access is Access.COLUMN_TOTAL) for total in self.spec.totals.values()), None)

    @property
    def elementwise(self) -> dict[int, tuple[Operand, Shape]]:
        """The operands that are not totals, by position, with their strides. Totals are always packed."""
        pairs = enumerate(zip(self.spec.operands, self.strides, strict=True))
        return {position: pair for position, pair in pairs if position not in self.spec.totals}

    def along(self, axis: int, steps: int = 1, totals: int = 1) -> Shape:
        """Each operand's distance for `steps` elements or, where `axis` folds it, for `totals` groups."""
        folded = self.spec.totals if axis == self.fold else ()
        return tuple(s[axis] * (totals if k in folded else steps) for k, s in enumerate(self.strides))


class Launcher(Protocol):
    """What a backend decides for itself."""

    @property
    def shortest_row(self) -> int:
        """Below this length, a longer axis makes a better row even if it is strided."""

    def groups(self, loop: Loop) -> int:
        """How many partial totals one pass leaves along the folded axis."""

    def holds_row(self, loop: Loop) -> bool:
        """Whether one kernel can take these rows through all of the recipe's stages."""

    def prepare(self, loop: Loop) -> Launch: ...

    def __hash__(self) -> int: ...


class Plan(NamedTuple):
    passes: list[tuple[Launch, Callable[[list[Any]], tuple[Any, ...]]]]
    """Each with a function that picks its arrays from the inputs, the outputs and the scratch arrays."""
    scratch: list[tuple[int, np.dtype]]


@functools.lru_cache(maxsize=512)
def plan(launcher: Launcher, recipe: Recipe, inputs: int, axis: int | None, *layouts: Layout) -> Plan:
    """Plan `recipe` over the first layout's shape, with its stages along `axis`.

    Where another operand has length 1, an input is broadcast and an output is reduced.
    """
    views = [
        _View(slot, dtype, tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)))
        for slot, (dtype, shape, strides) in enumerate(layouts)
    ]
    planner = _Planner(launcher, len(views))
    if axis is None:
        planner.add_map(recipe, layouts[0][1], views[:inputs], views[inputs:])
    else:
        planner.add_stages(recipe, layouts[0][1], views[:inputs], views[inputs:], axis)
    return planner.plan


@functools.lru_cache(maxsize=512)
def memory_order(shape: Shape, strides: Shape) -> Shape:
    """Axes from innermost to outermost. Those that take no steps keep their place in C order."""
    backwards = range(len(shape))[::-1]
    stepping = [axis for axis in backwards if shape[axis] > 1 and strides[axis]]
    ranked = iter(sorted(stepping, key=lambda axis: abs(strides[axis])))
    return tuple(next(ranked) if axis in stepping else axis for axis in backwards)


def dense_strides(shape: Shape, order: Sequence[int], itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in order:
        strides[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(strides)


class _View(NamedTuple):
    slot: int
    dtype: np.dtype
    strides: Shape

    def flat_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, n in enumerate(shape) if n > 1 and self.strides[axis] == 0]


class _Planner:
    def __init__(self, launcher: Launcher, arrays: int) -> None:
        self.launcher, self.arrays, self.plan = launcher, arrays, Plan([], [])

    def add_stages(
        self, recipe: Recipe, shape: Shape, inputs: list[_View], outputs: list[_View], axis: int
    ) -> None:
        order = memory_order(shape, outputs[0].strides)
        others = _merge(shape, inputs + outputs, [other for other in order if other != axis])
        loop = _loop(recipe, inputs, outputs, [_Axis.of(shape, inputs + outputs, axis), *others])
        is_dense = shape[axis] == 1 or loop.along(0) == tuple(v.dtype.itemsize for v in inputs + outputs)
        if is_dense and self.launcher.holds_row(loop):
            self._emit(loop, inputs + outputs)
            return
        kept = (*shape[:axis], 1, *shape[axis + 1 :])
        for stage in recipe.stages:
            totals = [self._scratch(kept, order, loop.spec.compute) for _ in range(stage.totals)]
            self.add_map(recipe.of_stage(stage), shape, inputs, totals)
            inputs = inputs + totals
        self.add_map(recipe._replace(stages=()), shape, inputs, outputs)

    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[_View], outputs: list[_View]) -> None:
        totals = [output for output in outputs if output.flat_axes(shape)]
        lead = next((output for output in outputs if output not in totals), inputs[0])
        axes = _merge(shape, inputs + outputs, memory_order(shape, lead.strides))
        if axes and axes[0].length < self.launcher.shortest_row * (2 if totals else 1):
            axes.insert(0, axes.pop(next((k for k, axis in enumerate(axes) if axis.length >= _LONG_RUN), 0)))
        if totals:
            self._add_reduction(recipe, inputs, outputs, axes, (inputs + outputs).index(totals[0]))
        else:
            self._emit(_loop(recipe, inputs, outputs, axes), inputs + outputs)

    def _add_reduction(
        self, recipe: Recipe, inputs: list[_View], outputs: list[_View], axes: list[_Axis], total: int
    ) -> None:
        """Fold one axis into short partial totals, then reduce those the same way.

        The tree keeps rounding errors small, and its shape does not depend on the thread count.
        """
        reduced = [k for k, axis in enumerate(axes) if axis.strides[total] == 0]
        is_row_long = reduced[0] == 0 and axes[0].length >= _LONG_RUN
        fold = 0 if is_row_long else max(reduced, key=lambda k: axes[k].length)
        if fold:
            axes.insert(1, axes.pop(fold))
            fold = 1
        loop = _loop(recipe, inputs, outputs, axes, fold)
        shape = (*loop.shape[:fold], self.launcher.groups(loop), *loop.shape[fold + 1 :])
        views = [
            v._replace(strides=strides) for v, strides in zip(inputs + outputs, loop.strides, strict=True)
        ]
        remaining = []
        for position in loop.spec.totals:
            final = views[position]
            if (final.dtype, final.strides) != (loop.spec.compute, _packed(shape, loop.spec.compute)):
                views[position] = self._scratch(shape, range(len(shape)), loop.spec.compute)
                remaining.append(([views[position]], [final]))
        self._emit(loop._replace(strides=tuple(view.strides for view in views)), views)
        for partial, result in remaining:
            self.add_map(Recipe(forms.copy, combine=recipe.combine), shape, partial, result)

    def _scratch(self, shape: Shape, order: Sequence[int], dtype: np.dtype) -> _View:
        self.plan.scratch.append((math.prod(shape), dtype))
        return _View(self.arrays + len(self.plan.scratch) - 1, dtype, _packed(shape, dtype, order))

    def _emit(self, loop: Loop, views: list[_View]) -> None:
        self.plan.passes.append(
            (self.launcher.prepare(loop), operator.itemgetter(*(view.slot for view in views)))
        )


def _packed(shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Shape:
    strides = dense_strides(shape, range(len(shape)) if order is None else order, dtype.itemsize)
    return tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))


class _Axis(NamedTuple):
    length: int
    strides: Shape

    @classmethod
    def of(cls, shape: Shape, views: list[_View], axis: int) -> _Axis:
        if shape[axis] == 1:
            return cls(1, tuple(view.dtype.itemsize for view in views))
        return cls(shape[axis], tuple(view.strides[axis] for view in views))


def _merge(shape: Shape, views: list[_View], order: Sequence[int]) -> list[_Axis]:
    """The axes in `order`, with neighbours joined wherever every operand allows it."""
    axes: list[_Axis] = []
    for axis in (_Axis.of(shape, views, axis) for axis in order if shape[axis] > 1):
        if axes and axis.strides == tuple(axes[-1].length * stride for stride in axes[-1].strides):
            axes[-1] = axes[-1]._replace(length=axes[-1].length * axis.length)
        else:
            axes.append(axis)
    return axes


def _loop(
    recipe: Recipe, inputs: list[_View], outputs: list[_View], axes: list[_Axis], fold: int | None = None
) -> Loop:
    views = inputs + outputs
    padding = [_Axis.of((1,), views, 0), _Axis(1, (0,) * len(views))]
    axes = axes + padding[len(axes) :]
    strides = tuple(zip(*(axis.strides for axis in axes), strict=True))

    def read(view: _View, strides: Shape) -> Operand:
        return Operand(view.dtype, Access.EACH if strides[0] else Access.SAME)

    def written(view: _View, strides: Shape) -> Operand:
        if fold is None or strides[fold]:
            return Operand(view.dtype)
        return Operand(compute_type(view.dtype), Access.COLUMN_TOTAL if fold else Access.ROW_TOTAL)

    spec = Spec(
        recipe, tuple(map(read, inputs, strides)), tuple(map(written, outputs, strides[len(inputs) :]))
    )
    return Loop(spec, tuple(axis.length for axis in axes), strides)
