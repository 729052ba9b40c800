"""How a built-in activation is declared, and how its derivatives of every order follow from that."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

from ..graph.derivative import derivative, partials_of
from ..graph.graph import Graph
from ..graph.values import REAL, Function, Real, Value, trace, where

Curve = tuple[Value, Value]
"""An activation's value and derivative. A kernel keeps only the work that it uses."""

Number: TypeAlias = Any
"""A parameter that is finite in float32: a float to the caller, a `Value` inside the formula."""

MAY_BE_INFINITE = "may be infinite"
Limit: TypeAlias = Annotated[Any, MAY_BE_INFINITE]

Detail = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]
"""Of a step: the names of the parameters that follow x as operands, and the other parameters."""


class Requirement(NamedTuple):
    """A condition on parameter values, with the words for it."""

    text: str
    holds: Callable[..., bool]


class Mask(NamedTuple):
    """A derivative that is only ever 1, 0 or `leak`, and so fits in `bits` for each element."""

    bits: int = 1
    leak: float | None = None


@dataclasses.dataclass(eq=False, repr=False)
class BuiltIn:
    curve: Callable[..., Curve]
    piecewise: bool = False
    """Its derivative is made of pieces: a flat one gives 0 whatever dy is, and NaN needs passing on."""
    mask: Callable[..., Mask] | None = None
    requires: Requirement | None = None
    constants: Callable[..., dict[str, float]] | None = None
    """Further parameters, worked out in float64 from the caller's."""
    usual: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Values that have a quicker kernel of their own, when the parameters have all of them."""
    plain: Callable[..., Value] | None = None
    """The value as a textbook has it, where `curve` is too tuned to differentiate. It is never evaluated."""
    curvature: Callable[..., Value] | None = None
    """The second derivative, where differentiating would cancel."""
    slope_from_output: Callable[..., Value] | None = None
    output_requires: Requirement | None = None

    def __post_init__(self) -> None:
        self.name = self.curve.__name__
        self._value = Function(f"{self.name}.value", functools.partial(self._body, 0), self._value_partials)
        self._slope = Function(f"{self.name}.slope", functools.partial(self._body, 1), self._slope_partials)

    def __call__(self, x: Value, **params: Any) -> Curve:
        operands, detail = self._step(params)
        return self._value(x, *operands, detail=detail), self._slope(x, *operands, detail=detail)

    def value(self, x: Value, **params: Any) -> Value:
        operands, detail = self._step(params)
        return self._value(x, *operands, detail=detail)

    def given_output(self, requires: Requirement | None = None) -> Callable[[Callable[..., Value]], None]:
        """Declare the derivative in terms of the output, for the parameters where that is enough."""

        def declare(function: Callable[..., Value]) -> None:
            self.slope_from_output, self.output_requires = function, requires

        return declare

    def _step(self, params: dict[str, Any]) -> tuple[list[Real], Detail]:
        params = (self.curve.__kwdefaults__ or {}) | params
        numbers = {name: value for name, value in params.items() if isinstance(value, (Value, float))}
        choices = tuple((name, value) for name, value in params.items() if name not in numbers)
        return list(numbers.values()), (tuple(numbers), choices)

    def _body(self, order: int, *operands: Value, detail: Detail) -> Value:
        return _call(self.curve, detail, *operands)[order]

    def _value_partials(self, x: Value, *params: Value, detail: Detail) -> tuple[Any, ...]:
        slope = self._slope(x, *params, detail=detail)
        # A NaN in the first input is passed on at the end, by whatever uses the derivative.
        if self.piecewise and x.builder.steps[x.position] != ("input", (0, REAL)):
            slope = where(x != x, x, slope)
        return slope, *(partials_of(self._plainly(0, detail), x, *params)[1:] if params else ())

    def _slope_partials(self, *operands: Value, detail: Detail) -> tuple[Any, ...]:
        if self.curvature:
            return (_call(self.curvature, detail, *operands),)
        return partials_of(self._plainly(1, detail), *operands)

    def _plainly(self, order: int, detail: Detail) -> Graph:
        """The value or the derivative, as a graph that can be differentiated."""
        kinds = [REAL] * (1 + len(detail[0]))
        if self.plain is None:
            return trace(lambda *operands: [self._body(order, *operands, detail=detail)], kinds)
        value = trace(lambda *operands: [_call(self.plain, detail, *operands)], kinds)  # type: ignore[arg-type]
        return derivative(value, 0) if order else value


def _call(function: Callable[..., Any], detail: Detail, x: Value, *numbers: Value) -> Any:
    names, choices = detail
    return function(x, **dict(zip(names, numbers, strict=True)), **dict(choices))


def formula(**traits: Any) -> Callable[[Callable[..., Curve]], BuiltIn]:
    return lambda curve: BuiltIn(curve, **traits)
