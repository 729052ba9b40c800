"""Covers a recipe's operands with loops that fold at most their two inner axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph.graph import NOTHING
from ..plan import COPY, Axis, Planner, loop_order, merged_axes
from ..specs import TOTALS, Access, Operand, Recipe, Spec, compute_type
from ..views import Shape, View, integer, replaced
from .launch import prepare
from .target import processor
from .tiling import Loop, groups

_SHORTEST_ROW, _LONG_RUN = 8, 32
"""Below the first length, an axis of the second makes a better row even if it is strided."""

_TINY_ROW = 16
"""Up to this length, rows go faster side by side even if that means transposing them."""

_SIDE_BY_SIDE = 32
"""The fewest rows for that."""


class CpuPlanner(Planner):
    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View]) -> None:
        views = inputs + outputs
        has_totals = any(output.shape != shape for output in outputs)
        axes = merged_axes(shape, views, loop_order(shape, outputs + inputs))
        if axes and axes[0].length < _SHORTEST_ROW * (2 if has_totals else 1):
            axes.insert(0, axes.pop(next((k for k, axis in enumerate(axes) if axis.length >= _LONG_RUN), 0)))
        if has_totals:
            self._add_sums(recipe, inputs, outputs, axes)
        else:
            self.launch(prepare(_loop(recipe, inputs, outputs, axes, [None] * len(outputs))))

    def _add_sums(self, recipe: Recipe, inputs: list[View], outputs: list[View], axes: list[Axis]) -> None:
        """Fold the two inner axes into short partial totals, then reduce those the same way.

        The tree keeps rounding errors small, and its shape does not depend on the thread count.
        """
        axes, folds = _choose_folds(axes, range(len(inputs), len(inputs) + len(outputs)))
        loop = _loop(recipe, inputs, outputs, axes, folds)
        remaining = []
        # Outputs that are not folded come first, because their layouts may decide the groups.
        for position, fold in sorted(enumerate(folds, len(inputs)), key=lambda pair: pair[1] is not None):
            final, compute = loop.views[position], loop.spec.compute
            shape = loop.shape if fold is None else replaced(loop.shape, fold, groups(loop, fold))
            is_dense = final.dtype == compute and final.strides[0] in (0, compute.itemsize)
            if final.shape != shape or (fold is not None and not is_dense):
                partial = self.allocate(compute, shape, range(len(shape))).over(len(shape))
                loop = loop.writing_to(position, partial)
                remaining.append((partial, final))
        self.launch(prepare(loop))
        for partial, final in remaining:
            self.add(COPY, partial.shape, [partial], [final])

    def add_rows(
        self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View], axis: int
    ) -> None:
        """One kernel if it holds the rows. Else one pass for totals of parts, their merging, and the map."""
        rows, order = recipe.rows, loop_order(shape, inputs + outputs)
        assert rows is not None
        mapped = len(outputs) - rows.results
        loop = self._row_loop(recipe, shape, inputs, outputs, axis, order)
        if groups(loop, loop.spec.axis) == 1:
            self.launch(prepare(loop))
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
        recipe = Recipe(NOTHING, recipe.may_flush, rows := recipe.rows.of_part())
        inputs = [
            view if k in recipe.inputs else integer(0).over(len(shape)) for k, view in enumerate(inputs)
        ]
        loop = self._row_loop(recipe, shape, inputs, [], axis, order)
        parts = groups(loop, loop.spec.axis)
        outer, others = replaced(shape, axis, parts), [other for other in order if other != axis]
        packing = [*others, axis] if loop.spec.axis else [axis, *others]
        partials = [self.allocate(compute, outer, packing).over(len(shape)) for _ in range(rows.results)]
        loop = self._row_loop(recipe, shape, inputs, partials, axis, order, loop.spec.axis)
        assert groups(loop, loop.spec.axis) == parts
        self.launch(prepare(loop))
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
        if axes and row.length <= _TINY_ROW and axes[0].length < _SIDE_BY_SIDE:
            axes.insert(0, axes.pop(max(range(len(axes)), key=lambda k: axes[k].length)))
        if fold is None:
            fold = int(bool(axes) and _runs_across(row, axes[0], views))
        axes.insert(fold, row)
        mapped = len(recipe.map.results)
        folds = [None if k < mapped else fold for k in range(len(outputs))]
        return _loop(recipe, inputs, outputs, axes, folds, fold)


def _runs_across(row: Axis, beside: Axis, views: Sequence[View]) -> bool:
    """Whether a row program should take many rows side by side, with `beside` as its innermost axis."""
    if beside.length < _SIDE_BY_SIDE:
        return False
    pairs = zip(views, row.strides, beside.strides, strict=True)
    along, across = next(((a, b) for v, a, b in pairs if a and b and v.slot is not None), (0, 0))
    return row.length <= (_TINY_ROW if processor().masks(views[0].dtype.itemsize) else 4) or abs(
        across
    ) < abs(along)


def _choose_folds(axes: list[Axis], outputs: Sequence[int]) -> tuple[list[Axis], list[int | None]]:
    """Pick the second axis so that the inner two fold the most outputs, and say which folds each."""
    reduced = {k: [j for j, axis in enumerate(axes) if not axis.strides[k]] for k in outputs}
    along_row = {k for k in outputs if reduced[k] == [0] or (0 in reduced[k] and axes[0].length >= _LONG_RUN)}
    others = [k for k in outputs if reduced[k] and k not in along_row]
    second = 1
    if others:
        second = max(
            range(1, len(axes)), key=lambda j: (sum(j in reduced[k] for k in others), axes[j].length)
        )
    folds = [0 if k in along_row else 1 if second in reduced[k] else None for k in outputs]
    return axes[:1] + axes[second : second + 1] + axes[1:second] + axes[second + 1 :], folds


def _loop(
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
