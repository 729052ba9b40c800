"""A call, written down for one set of layouts: its allocations, its launches and its results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuact.kernels.plan import COPY
from gpuact.kernels.specs import BIT, NATIVE_FLOATS, Dtype, Recipe, is_float
from gpuact.kernels.views import Shape, View, c_order, dense_strides
from gpuact.runtime import overlap
from gpuact.runtime.backend import Array, Backend

_WORD = np.dtype(np.int32)


class Layout(NamedTuple):
    """A packed array that is yet to be made."""

    dtype: Dtype
    shape: Shape
    order: Shape
    """Its axes, from the innermost."""

    @classmethod
    def like(cls, view: View) -> Layout:
        return cls(
            NATIVE_FLOATS[view.dtype.type] if is_float(view.dtype) else view.dtype, view.shape, view.order
        )

    @classmethod
    def in_c_order(cls, dtype: Dtype, shape: Shape) -> Layout:
        return cls(dtype, shape, c_order(len(shape)))

    def without(self, axis: int) -> Layout:
        order = tuple(other - (other > axis) for other in self.order if other != axis)
        return Layout(self.dtype, self.shape[:axis] + self.shape[axis + 1 :], order)

    @property
    def stored(self) -> Layout:
        """The array that holds it. For a mask, that is a vector of words."""
        return Layout(_WORD, (-(-math.prod(self.shape) // 32),), (0,)) if self.dtype is BIT else self

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.stored.dtype.itemsize

    def at(self, slot: int | None) -> View:
        return View(self.dtype, self.shape, dense_strides(self.shape, self.order, self.dtype.itemsize), slot)


class Program(NamedTuple):
    """Slots count the given arrays, then the allocations."""

    backend: Backend
    allocations: list[Callable[[], Array]]
    steps: list[tuple[Callable[..., Any], bool]]
    """Each with whether it is a launch. Any other takes the arrays."""
    results: list[int | None]

    def run(self, numbers: np.ndarray, given: tuple[Array, ...]) -> list[Array]:
        arrays = (*given, *map(operator.call, self.allocations))
        buffers = self.backend.buffers(arrays)
        for step, is_launch in self.steps:
            if is_launch:
                step(numbers, buffers)
            else:
                step(arrays)
        results = []
        for slot in self.results:  # a comprehension would be one more call
            results.append(None if slot is None else arrays[slot])
        return results


class Plan:
    """A program in the making. Nothing runs until it is complete, so a refusal writes nothing."""

    def __init__(
        self,
        backend: Backend,
        misalignments: Shape,
        outs: Sequence[View],
        distances: Mapping[tuple[int, int], int],
    ) -> None:
        """`distances` lead from a given array's slot to that of an `out`, wherever their extents meet."""
        self.backend, self._misalignments, self._outs, self._distances = (
            backend,
            misalignments,
            outs,
            distances,
        )
        self.program = Program(backend, [], [], [])
        self._planner = backend.planner(
            lambda dtype, shape, order: self.new(Layout(dtype, shape, tuple(order))),
            lambda launch: self.program.steps.append((launch, True)),
            misalignments,
        )

    def new(self, layout: Layout) -> View:
        self.program.allocations.append(self.backend.allocator(*layout.stored))
        return layout.at(len(self._misalignments) + len(self.program.allocations) - 1)

    def misalignment(self, view: View) -> int:
        """Of the array that holds `view`. Our own are aligned."""
        return dict(enumerate(self._misalignments)).get(view.slot, 0)

    def run(
        self,
        recipe: Recipe,
        shape: Shape,
        inputs: Sequence[View],
        outputs: Sequence[View],
        axis: int | None = None,
    ) -> None:
        """As `Planner.add`, with the result as if all inputs were read first."""
        if self._distances:
            inputs = [self._apart(view, outputs, shape) for view in inputs]
        self._planner.add(recipe, shape, inputs, outputs, axis)

    def call(self, function: Callable[..., Any], *views: View) -> None:
        """Have Python call `function` with the whole arrays that hold these views."""
        slots: list[Any] = [view.slot for view in views]
        self.program.steps.append((lambda arrays: function(*[arrays[slot] for slot in slots]), False))

    def copy(self, view: View, layout: Layout | None = None) -> View:
        """A packed copy. `layout` may have another dtype with the same type of computation."""
        if not is_float(view.dtype):
            raise ValueError(f"out overlaps an array of {view.dtype}; give it memory of its own")
        result = self.new(layout or Layout.like(view))
        self._planner.add(COPY, view.shape, [view], [result])
        return result

    def preserved(self, view: View) -> View:
        """`view`, or a copy if this call's results will overwrite any of it."""
        is_at_risk = view is not None and any(self.overlaps(view, out) for out in self._outs)
        return self.copy(view) if is_at_risk else view

    def overlaps(self, view: View, output: View) -> bool:
        return (distance := self._distance(view, output)) is not None and overlap.overlaps(
            view, output, distance
        )

    def _distance(self, view: View, output: View) -> int | None:
        distance = self._distances.get((view.slot, output.slot))
        return None if distance is None else distance + output.offset - view.offset

    def _apart(self, view: View, outputs: Sequence[View], shape: Shape) -> View:
        for output in outputs:
            if self.overlaps(view, output):
                distance = self._distance(view, output)
                if not (output.shape == shape and overlap.coincide(view, output, distance)):  # type: ignore[arg-type]
                    return self.copy(view)
        return view
