"""What the runtime must know of an op: its inputs, its result, what it keeps, and how to plan each."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from gpuact.kernels.specs import Recipe
from gpuact.kernels.views import Shape, View
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Layout, Plan


class Dtypes(enum.Enum):
    """Which dtypes an input may have."""

    SAME = enum.auto()
    """That of the first input, which is a float type."""
    SAME_OR_FLOAT32 = enum.auto()
    """Or float32, beside a 16-bit first input."""
    RESULT = enum.auto()
    INTEGER = enum.auto()
    BOOLEAN = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python


class Input(NamedTuple):
    name: str
    dtypes: Dtypes = Dtypes.SAME
    has_gradient: bool = True
    is_optional: bool = False
    follows: str | None = None
    """If it is given by keyword: the parameter that it follows in the signature."""

    @property
    def is_keyword(self) -> bool:
        return self.follows is not None


DY = Input("dy", Dtypes.RESULT, has_gradient=False)

RESULT = -1

Kept: TypeAlias = int | Layout
"""The position of an input, `RESULT`, or a further array that the forward pass fills."""


class Rule(abc.ABC):
    """An op with its choices made, whatever its run-time numbers. Equal rules share their programs.

    Inputs come as views, or None where an optional one is absent. Their dtypes have been checked.
    """

    inputs: tuple[Input, ...]

    takes_number_as_dy: ClassVar[bool] = False
    """Whether one Python number may stand for every element of dy."""

    @abc.abstractmethod
    def result(self, *inputs: Any, **_: Any) -> Layout:
        """Describe the forward result, and refuse inputs whose shapes do not fit."""

    @abc.abstractmethod
    def forward(self, plan: Plan, y: View, *inputs: Any, **_: Any) -> None: ...

    def backward(self, plan: Plan, gradients: Sequence[View], *inputs_and_dy: Any, **_: Any) -> None:
        """Fill a gradient for each input that has one."""
        raise NotImplementedError("this result cannot be differentiated; differentiate the op's own call")

    def value_and_grad(self, plan: Plan, y: View, gradient: View, *inputs: Any, **_: Any) -> None:
        """For a loss: the result, and the gradient of its sum for the first input."""
        raise NotImplementedError

    def keeps(self, backend: Backend, *inputs: Any, **_: Any) -> Sequence[Kept]:
        return range(len(inputs))

    def forward_keeping(self, plan: Plan, y: View, kept: Sequence[View], *inputs: Any, **_: Any) -> None:
        self.forward(plan, y, *inputs)

    def pullback(self, plan: Plan, gradients: Sequence[View], *kept_and_dy: Any, **_: Any) -> None:
        self.backward(plan, gradients, *kept_and_dy)

    def flat(self, method: str) -> Recipe | None:
        """The recipe that is all of that method on arrays of one shape and dtype, if there is one."""
        return None


def require_shape(name: str, view: View, other: str, shape: Shape) -> None:
    if view.shape != shape:
        raise ValueError(f"{name} has shape {view.shape} but {other} has {shape}; they must be equal")


def require_axis(axis: int, view: View, name: str = "x") -> int:
    """`axis`, counted from the front."""
    if not -view.ndim <= axis < view.ndim:
        raise ValueError(
            f"axis is {axis} but {name} has shape {view.shape}; pick one of its {view.ndim} axes"
        )
    return axis % view.ndim


def along(name: str, vector: View, x: View, axis: int, x_name: str = "x") -> View:
    """`vector`, laid along that axis of x."""
    axis = require_axis(axis, x, x_name)
    if vector.shape != (x.shape[axis],):
        raise ValueError(
            f"{name} has shape {vector.shape} but {x_name} has shape {x.shape}; "
            f"pass a vector of {x.shape[axis]} for axis {axis}"
        )
    return vector.along(axis, x.ndim)
