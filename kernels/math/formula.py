"""How a built-in activation is declared."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ..graph.values import Value
from ..spec import Curve

Number: TypeAlias = Any
"""A parameter that is finite in float32: a float to the caller, a `Value` inside the formula."""

Limit: TypeAlias = Any
"""A parameter that may also be infinite."""


class Rule(NamedTuple):
    """A condition on parameter values, with the words for it."""

    text: str
    holds: Callable[..., bool]


@dataclasses.dataclass(eq=False, repr=False)
class BuiltIn:
    function: Callable[..., Curve]
    piecewise: bool = False
    """Its derivative is made of pieces: a flat one gives 0 whatever dy is, and NaN needs passing on."""
    masked: bool = False
    """Its derivative is only ever 1, 0 or `negative_slope`, so a bit or two can hold it."""
    requires: Rule | None = None
    constants: Callable[..., dict[str, float]] | None = None
    """Further parameters, worked out in float64 from the caller's."""
    slope_from_output: Callable[..., Value] | None = None
    output_requires: Rule | None = None

    def __call__(self, x: Value, **params: Any) -> Curve:
        return self.function(x, **self._lifted(x, params))

    def from_output(self, y: Value, **params: Any) -> Value:
        assert self.slope_from_output
        return self.slope_from_output(y, **self._lifted(y, params))

    def _lifted(self, x: Value, params: dict[str, Any]) -> dict[str, Any]:
        params = (self.function.__kwdefaults__ or {}) | params
        return {k: x.target.lift(v) if isinstance(v, float) else v for k, v in params.items()}

    def given_output(self, requires: Rule | None = None) -> Callable[[Callable[..., Value]], None]:
        """Declare the derivative in terms of the output, for the parameters where that is enough."""

        def declare(function: Callable[..., Value]) -> None:
            self.slope_from_output, self.output_requires = function, requires

        return declare

    def __repr__(self) -> str:
        return f"{self.function.__module__}:{self.function.__name__}"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (repr(self),)


def formula(**traits: Any) -> Callable[[Callable[..., Curve]], BuiltIn]:
    return lambda function: BuiltIn(function, **traits)
