"""What a backend needs in order to run recipes on a GPU, whichever library owns the memory.

A launch's buffers are the address of each slot, and last of all the handle of the stream.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..plan import Allocate, Axis, Launch, Planner, loop_order, merged_axes
from ..specs import BIT, Operand, Recipe
from ..views import Shape, View
from . import driver
from .planning import maps, rows, sums
from .planning.operands import Operands
from .planning.schedule import Schedule


class CudaPlanner(Planner):
    """For the GPU of that index. `residues` are the slots' addresses modulo 16; later slots are aligned."""

    def __init__(
        self, allocate: Allocate, launch: Callable[[Launch], None], device: int, residues: Sequence[int]
    ) -> None:
        super().__init__(allocate, launch)
        self._schedule = Schedule(driver.device(device), allocate, launch)
        self._residues = residues

    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View]) -> None:
        views, masks = inputs + outputs, [view for view in outputs if view.dtype is BIT]
        axes = merged_axes(shape, views, loop_order(shape, masks + outputs + inputs))
        # A lone element runs on the kernel for packed arrays. An integer, though, must not vary by lane.
        axes = axes or [Axis(1, tuple([0 if Operand(v.dtype).is_index else v.dtype.itemsize for v in views]))]
        operands = Operands.of(recipe, inputs, outputs, axes, self._residues)
        if any(output.shape != shape for output in outputs):
            sums.add(self._schedule, operands, axes)
        elif not maps.add(self._schedule, operands, axes):
            # The masks go first, in case the other output takes an input's place.
            for chosen in (slice(-len(masks), None), slice(-len(masks))):
                graph = recipe.map._replace(results=recipe.map.results[chosen]).pruned()
                self.add(recipe._replace(map=graph), shape, inputs, outputs[chosen])

    def add_rows(
        self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View], axis: int
    ) -> None:
        views = inputs + outputs
        others = merged_axes(shape, views, [j for j in loop_order(shape, views) if j != axis])
        row = Axis(shape[axis], tuple([view.strides[axis] for view in views]))
        axes = [row, *(others or [Axis(1, (0,) * len(views))])]
        rows.add(self._schedule, Operands.of(recipe, inputs, outputs, axes, self._residues), axes)
