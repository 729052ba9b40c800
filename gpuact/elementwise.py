"""Elementwise activations as ops."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gpuact import parameters
from gpuact.backend import Array
from gpuact.call import Call, require_shape
from gpuact.engine import Mask, Memo, Task
from gpuact.kernels.cpu.entry import DONE
from gpuact.kernels.math import forms
from gpuact.kernels.math.formula import BuiltIn, Rule
from gpuact.kernels.spec import Formula, Recipe
from gpuact.op import ShapePreservingOp
from gpuact.tracing import Traced

_empty_like = np.empty_like.__wrapped__  # type: ignore[attr-defined]  # without the search for overrides


class Tasks(Memo):
    """For a formula and its arguments, a `Task` for each of `forms`, and the shortcuts of two."""

    __slots__ = ("backward", "forward")

    def __init__(self, formula: Formula, arguments: dict[str, Any], may_flush: bool) -> None:
        numbers = {name: value for name, value in arguments.items() if isinstance(value, float)}
        choices = tuple((name, value) for name, value in arguments.items() if name not in numbers)
        recipe = Recipe(forms.forward, formula, choices, tuple(numbers), may_flush=may_flush)
        super().__init__(lambda form: Task(recipe._replace(form=form), list(numbers.values())))
        self.forward, self.backward = self[forms.forward].shortcuts(1), self[forms.backward].shortcuts(2)


class Activation(ShapePreservingOp):
    """A function of each element."""

    _tasks: Tasks

    # Contiguous NumPy arrays take a shortcut. A call to any helper would add a fifth to its time.

    def __call__(self, x: Array, *, out: Array | None = None, **params: Any) -> Array:
        op = self.bind(**params) if params else self
        if type(x) is ndarray:
            y = _empty_like(x) if out is None else out
            if op._tasks.forward[x.dtype]((x, y)) == DONE:
                return y
            del y
        return op._dispatch("__call__", (x,), out)

    def backward(self, x: Array, dy: Array, *, out: Array | None = None, **params: Any) -> Array:
        """dy times the derivative at x."""
        op = self.bind(**params) if params else self
        if type(x) is ndarray:
            dx = _empty_like(x) if out is None else out
            if op._tasks.backward[x.dtype]((x, dy, dx)) == DONE:
                return dx
            del dx
        return op._dispatch("backward", (x, dy), out)

    @property
    def _masks(self) -> int:
        """How many bits for each element hold the derivative; 0 if it takes a number."""
        return 0

    def _compute(self, call: Call, y: Array, x: Array) -> None:
        call.run(self._tasks[forms.forward], [x], [y])

    def _compute_gradients(self, call: Call, gradients: Sequence[Array], x: Array, dy: Array) -> None:
        call.run(self._tasks[forms.backward], [x, dy], gradients)

    def _compute_and_keep(
        self, call: Call, y: Array, x: Array
    ) -> tuple[Sequence[Array], Callable[..., None]]:
        if self._masks:
            return self._compute_and_mask(call, forms.forward_masks, [x], y)
        return super()._compute_and_keep(call, y, x)

    def _compute_and_mask(
        self, call: Call, form: Callable[..., Any], inputs: Sequence[Array], y: Array
    ) -> tuple[Sequence[Array], Callable[..., None]]:
        """As `_compute_and_keep`, keeping only masks. A second gradient is the sum of the first."""
        masks = [Mask.like(call.backend, y) for _ in range(self._masks)]
        call.run(self._tasks[form], inputs, [y, *masks])
        shape, strides = masks[0].shape, masks[0].strides

        def compute_gradients(call: Call, gradients: Sequence[Array], *words_and_dy: Array) -> None:
            *words, dy = words_and_dy
            call.run(
                self._tasks[forms.masks_backward], [dy, *(Mask(w, shape, strides) for w in words)], gradients
            )

        return [mask.words for mask in masks], compute_gradients


class BuiltInActivation(Activation):
    _formula: BuiltIn

    def __init__(self, formula: BuiltIn) -> None:
        vars(self)["_formula"] = formula
        super().__init__(
            formula.function.__name__, formula.function.__doc__, formula.function.__kwdefaults__ or {}
        )

    def _definition(self) -> object:
        return self._formula

    def _checked_value(self, name: str, value: Any) -> Any:
        kind = self._formula.function.__annotations__[name]
        if kind.startswith("Literal"):
            return parameters.choice(
                name, value, typing.get_args(typing.get_type_hints(self._formula.function)[name])
            )
        if value is None and kind.endswith("None"):
            return None
        return parameters.number(name, value, may_be_infinite=kind.startswith("Limit"))

    def _checked(self, params: dict[str, Any]) -> dict[str, Any]:
        params = super()._checked(params)
        if not any(isinstance(value, Traced) for value in params.values()):
            _require(self._formula.requires, params, self.name)
        return params

    def _formula_and_arguments(self) -> tuple[Formula, dict[str, Any]]:
        constants = self._formula.constants
        return self._formula, self._params | (constants(**self._params) if constants else {})

    @functools.cached_property
    def _tasks(self) -> Tasks:  # type: ignore[override]
        return Tasks(*self._formula_and_arguments(), may_flush=not self._formula.piecewise)

    @property
    def _masks(self) -> int:
        is_capped_and_leaky = self._params.get("max_value") is not None and self._params.get("negative_slope")
        return (2 if is_capped_and_leaky else 1) if self._formula.masked else 0

    def _backward_from_output(self, call: Call, y: Array, dy: Array) -> None:
        if not self._formula.slope_from_output:
            super()._backward_from_output(call, y, dy)
        _require(
            self._formula.output_requires,
            self._params,
            f"for y to fix the gradient, {self.name}.backward_from_output",
        )
        require_shape("dy", dy, "y", y.shape)
        call.run(self._tasks[forms.backward_from_output], [y, dy], [call.result(y)])


def _require(rule: Rule | None, params: dict[str, Any], subject: str) -> None:
    if rule and not rule.holds(**params):
        given = ", ".join(f"{name}={value}" for name, value in params.items() if name in rule.text)
        raise ValueError(f"{subject} needs {rule.text}, but has {given}")
