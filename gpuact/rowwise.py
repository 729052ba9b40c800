"""Ops that normalise along an axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gpuact.backend import Array
from gpuact.call import Call, Like, require_axis, require_shape
from gpuact.engine import Task
from gpuact.kernels.math.softmax import RowRecipes
from gpuact.op import ShapePreservingOp


class Softmax(ShapePreservingOp):
    _recipes: RowRecipes

    def __init__(self, name: str, doc: str, recipes: RowRecipes) -> None:
        vars(self)["_recipes"] = recipes
        super().__init__(name, doc, {"axis": -1})

    @functools.cached_property
    def _tasks(self) -> dict[str, Task]:
        return {name: Task(recipe) for name, recipe in self._recipes._asdict().items()}

    def _definition(self) -> object:
        return self._recipes

    def _axis(self, x: Array) -> int:
        return require_axis(self._params["axis"], x)

    def _result(self, x: Array) -> Like:
        self._axis(x)
        return x

    def _compute(self, call: Call, y: Array, x: Array) -> None:
        call.run(self._tasks["forward"], [x], [y], self._axis(x))

    def _compute_gradients(self, call: Call, gradients: Sequence[Array], x: Array, dy: Array) -> None:
        call.run(self._tasks["backward"], [x, dy], gradients, self._axis(x))

    def _compute_from_output(self, call: Call, gradients: Sequence[Array], y: Array, dy: Array) -> None:
        call.run(self._tasks["backward_from_output"], [y, dy], gradients, self._axis(y))

    def _compute_and_keep(
        self, call: Call, y: Array, x: Array
    ) -> tuple[Sequence[Array], Callable[..., None]]:
        self._compute(call, y, x)
        return [y], self._compute_from_output

    def _backward_from_output(self, call: Call, y: Array, dy: Array) -> None:
        require_shape("dy", dy, "y", y.shape)
        self._compute_from_output(call, [call.result(self._result(y))], y, dy)
