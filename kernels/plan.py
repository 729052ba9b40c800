"""From a recipe and the views of its operands to the loops that cover them, on either backend."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .graph.graph import NOTHING
from .graph.values import REAL, Builder, trace
from .specs import TOTALS, Access, Dtype, Operand, Recipe, Spec, compute_type
from .views import Shape, View, integer, memory_order, replaced

Launch = Callable[[np.ndarray, Sequence[Any]], None]
"""Runs one loop, given the run-time numbers and the call's buffers as the backend presents them."""

Allocate = Callable[[Dtype, Shape, Sequence[int]], View]
"""A packed scratch array of that shape, with its axes in that order from the innermost."""

COPY = Recipe(trace(lambda x: [x], [REAL]))

LONG_RUN = 32


def filling(value: float) -> Recipe:
    return Recipe(Builder().graph(value))


class Axis(NamedTuple):
    length: int
    strides: Shape
    """By operand."""


class Loop(NamedTuple):
    """Two or more axes, innermost first: along a row, from row to row, then the rest."""

    spec: Spec
    shape: Shape
    views: tuple[View, ...]
    """By operand, with strides along those axes. Along its folded axis, a total's leads from group to group."""

    def along(self, axis: int, steps: int = 1, totals: int = 1) -> Shape:
        """Each operand's distance for `steps` elements or, where `axis` folds it, for `totals` groups."""
        pairs = zip(self.spec.operands, self.views, strict=True)
        return tuple([v.strides[axis] * (totals if operand.fold == axis else steps) for operand, v in pairs])

    def writing_to(self, position: int, view: View) -> Loop:
        """The loop with another place for one output."""
        outputs, views = list(self.spec.outputs), list(self.views)
        k = position - len(self.spec.inputs)
        outputs[k], views[position] = outputs[k]._replace(dtype=view.dtype), view
        return Loop(self.spec._replace(outputs=tuple(outputs)), self.shape, tuple(views))


class Planner(abc.ABC):
    """Turns work into launches. A subclass knows its backend's kernels."""

    def __init__(self, allocate: Allocate, launch: Callable[[Launch], None]) -> None:
        self.allocate, self.launch = allocate, launch

    def add(
        self,
        recipe: Recipe,
        shape: Shape,
        inputs: Sequence[View],
        outputs: Sequence[View],
        axis: int | None = None,
    ) -> None:
        """Plan `recipe` over `shape`, with its row program along `axis`.

        Where an operand has length 1, an input is broadcast and an output is reduced.
        """
        used = recipe.inputs
        inputs = [(view if k in used else integer(0)).over(len(shape)) for k, view in enumerate(inputs)]
        outputs = [view.over(len(shape)) for view in outputs]
        if 0 in shape:
            for total in outputs:
                if total.size:
                    self.add(filling(0.0), total.shape, [], [total])
        elif recipe.rows is not None:
            assert axis is not None
            self.add_rows(recipe, shape, inputs, outputs, axis)
        else:
            self.add_map(recipe, shape, inputs, outputs)

    @abc.abstractmethod
    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View]) -> None: ...

    @abc.abstractmethod
    def add_rows(
        self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View], axis: int
    ) -> None: ...


class LoopPlanner(Planner):
    """Builds everything from loops that fold at most their two inner axes."""

    shortest_row: int
    """Below this length, a longer axis makes a better row even if it is strided."""

    @abc.abstractmethod
    def prepare(self, loop: Loop) -> Launch: ...

    @abc.abstractmethod
    def groups(self, loop: Loop, axis: int) -> int:
        """How many partial totals one pass leaves along that axis. A row program's 1 means that it is held."""

    @abc.abstractmethod
    def runs_across(self, row: Axis, beside: Axis, views: Sequence[View]) -> bool:
        """Whether a row program should take many rows side by side, with `beside` as its innermost axis."""

    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View]) -> None:
        views = inputs + outputs
        has_totals = any(output.shape != shape for output in outputs)
        axes = merged_axes(shape, views, loop_order(shape, outputs + inputs))
        if axes and axes[0].length < self.shortest_row * (2 if has_totals else 1):
            axes.insert(0, axes.pop(next((k for k, axis in enumerate(axes) if axis.length >= LONG_RUN), 0)))
        if has_totals:
            self.add_sums(recipe, inputs, outputs, axes)
        else:
            self.launch(self.prepare(make_loop(recipe, inputs, outputs, axes, [None] * len(outputs))))

    def add_sums(self, recipe: Recipe, inputs: list[View], outputs: list[View], axes: list[Axis]) -> None:
        """Fold the two inner axes into short partial totals, then reduce those the same way.

        The tree keeps rounding errors small, and its shape does not depend on the thread count.
        """
        axes, folds = choose_folds(axes, range(len(inputs), len(inputs) + len(outputs)))
        loop = make_loop(recipe, inputs, outputs, axes, folds)
        remaining = []
        # Outputs that are not folded come first, because their layouts may decide the groups.
        for position, fold in sorted(enumerate(folds, len(inputs)), key=lambda pair: pair[1] is not None):
            final, compute = loop.views[position], loop.spec.compute
            shape = loop.shape if fold is None else replaced(loop.shape, fold, self.groups(loop, fold))
            is_dense = final.dtype == compute and final.strides[0] in (0, compute.itemsize)
            if final.shape != shape or (fold is not None and not is_dense):
                partial = self.allocate(compute, shape, range(len(shape))).over(len(shape))
                loop = loop.writing_to(position, partial)
                remaining.append((partial, final))
        self.launch(self.prepare(loop))
        for partial, final in remaining:
            self.add(COPY, partial.shape, [partial], [final])

    def add_rows(
        self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View], axis: int
    ) -> None:
        """One kernel if it holds the rows. Else totals of parts in one pass, their merging, and then the map."""
        rows, order = recipe.rows, loop_order(shape, inputs + outputs)
        assert rows is not None
        mapped = len(outputs) - rows.results
        loop = self._row_loop(recipe, shape, inputs, outputs, axis, order)
        if rows.stages and self.groups(loop, loop.spec.axis) == 1:
            self.launch(self.prepare(loop))
            return
        compute, per_row = loop.spec.compute, replaced(shape, axis, 1)
        handed_on = [self.allocate(compute, per_row, order) for _ in rows.summary.results[rows.results :]]
        summary = outputs[mapped:] + handed_on
        if rows.stages:
            partials = self._add_parts(recipe, shape, inputs, axis, order, compute)
            merging = Recipe(NOTHING, recipe.may_flush, rows.of_parts())
            self.add(merging, partials[0].shape, inputs + partials, summary, axis)
        else:
            self.add(Recipe(rows.summary, recipe.may_flush), per_row, inputs, summary)
        if mapped:
            self.add(recipe._replace(rows=None), shape, inputs + summary, outputs[:mapped])

    def _add_parts(
        self, recipe: Recipe, shape: Shape, inputs: list[View], axis: int, order: Shape, compute: np.dtype
    ) -> list[View]:
        assert recipe.rows is not None
        recipe = Recipe(NOTHING, recipe.may_flush, recipe.rows.of_part())
        inputs = [
            view if k in recipe.inputs else integer(0).over(len(shape)) for k, view in enumerate(inputs)
        ]
        loop = self._row_loop(recipe, shape, inputs, [], axis, order)
        groups = self.groups(loop, loop.spec.axis)
        outer, others = replaced(shape, axis, groups), [other for other in order if other != axis]
        packing = [*others, axis] if loop.spec.axis else [axis, *others]
        partials = [
            self.allocate(compute, outer, packing).over(len(shape)) for _ in range(recipe.rows.results)
        ]  # type: ignore[union-attr]
        self.launch(
            self.prepare(self._row_loop(recipe, shape, inputs, partials, axis, order, loop.spec.axis))
        )
        return partials

    def _row_loop(
        self,
        recipe: Recipe,
        shape: Shape,
        inputs: list[View],
        outputs: list[View],
        axis: int,
        order: Shape,
        fold: int | None = None,
    ) -> Loop:
        views = inputs + outputs
        row = Axis(shape[axis], tuple([view.strides[axis] for view in views]))
        axes = merged_axes(shape, views, [other for other in order if other != axis])
        if fold is None:
            fold = int(bool(axes) and self.runs_across(row, axes[0], views))
        axes.insert(fold, row)
        mapped = len(recipe.map.results)
        folds = [None if k < mapped else fold for k in range(len(outputs))]
        return make_loop(recipe, inputs, outputs, axes, folds, fold)


def loop_order(shape: Shape, views: Sequence[View]) -> Shape:
    """The memory order of the first operand that spans the loop."""
    lead = next((view for view in views if view.shape == shape), views[0])
    return memory_order(shape, lead.strides)


def merged_axes(shape: Shape, views: Sequence[View], order: Sequence[int]) -> list[Axis]:
    """The axes in `order`, with neighbours joined wherever every operand allows it."""
    axes: list[Axis] = []
    for axis in order:
        if shape[axis] == 1:
            continue
        strides = tuple([view.strides[axis] for view in views])
        if axes and strides == tuple([axes[-1].length * stride for stride in axes[-1].strides]):
            axes[-1] = Axis(axes[-1].length * shape[axis], axes[-1].strides)
        else:
            axes.append(Axis(shape[axis], strides))
    return axes


def choose_folds(axes: list[Axis], outputs: Sequence[int]) -> tuple[list[Axis], list[int | None]]:
    """Pick the second axis so that the two inner ones fold as many outputs as can be, and say which folds each."""
    reduced = {k: [j for j, axis in enumerate(axes) if not axis.strides[k]] for k in outputs}
    along_row = {k for k in outputs if reduced[k] == [0] or (0 in reduced[k] and axes[0].length >= LONG_RUN)}
    others = [k for k in outputs if reduced[k] and k not in along_row]
    second = 1
    if others:
        second = max(
            range(1, len(axes)), key=lambda j: (sum(j in reduced[k] for k in others), axes[j].length)
        )
    folds = [0 if k in along_row else 1 if second in reduced[k] else None for k in outputs]
    return axes[:1] + axes[second : second + 1] + axes[1:second] + axes[second + 1 :], folds


def make_loop(
    recipe: Recipe,
    inputs: Sequence[View],
    outputs: Sequence[View],
    axes: Sequence[Axis],
    folds: Sequence[int | None],
    axis: int = 0,
) -> Loop:
    axes = [*axes, *[Axis(1, (0,) * (len(inputs) + len(outputs)))] * (2 - len(axes))]
    shape, views = tuple([axis.length for axis in axes]), []
    for view, strides in zip(
        (*inputs, *outputs), zip(*(axis.strides for axis in axes), strict=True), strict=True
    ):
        lengths = tuple([n if stride else 1 for n, stride in zip(shape, strides, strict=True)])
        views.append(View(view.dtype, lengths, strides, view.slot, view.offset))
    read = [
        Operand(v.dtype, Access.EACH if v.strides[0] or shape[0] == 1 else Access.SAME)
        for v in views[: len(inputs)]
    ]
    written = [
        Operand(view.dtype)
        if fold is None
        else Operand(view.dtype if recipe.rows else compute_type(view.dtype), TOTALS[fold])
        for view, fold in zip(outputs, folds, strict=True)
    ]
    return Loop(Spec(recipe, tuple(read), tuple(written), axis), shape, tuple(views))
