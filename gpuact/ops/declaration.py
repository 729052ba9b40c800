"""The one description of an op. Its checks, methods, signature and adapters all follow from this."""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuact.kernels.graph.values import Value, refuse
from gpuact.ops.parameters import Parameter
from gpuact.runtime.rule import Input, Rule

Params = Mapping[str, Any]

Definition = tuple[Rule, Sequence[float]]
"""A rule, and its run-time numbers."""


@dataclasses.dataclass
class Public:
    """Pickles as the object of that name, so that stored ops outlive any change behind it."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


@dataclasses.dataclass(eq=False)
class Declaration:
    name: str
    doc: str | None
    inputs: tuple[Input, ...]
    parameters: Mapping[str, Parameter]

    is_volatile = False
    """Whether `define` may answer differently next time, because it runs a user's code."""

    @property
    def identity(self) -> object:
        """What tells its ops from others, parameters aside."""
        return self

    def define(self, params: Params) -> Definition:
        raise NotImplementedError

    def define_from_output(self, params: Params) -> Definition | None:
        """As an op of y and dy, `backward_from_output`."""
        return None

    def step(self, values: Sequence[Value], params: Params) -> Value:
        """The op as a step of a formula."""
        refuse(self.name, "it may only call elementwise ops")

    def checked(self, params: Params, changes: Params) -> dict[str, Any]:
        """All parameters, after these changes."""
        for name in changes:
            if any(spec.name == name for spec in self.inputs):
                raise TypeError(f"{name} is an array, not a parameter of {self.name}; give it to the call")
            if name not in params:
                raise TypeError(
                    f"{self.name} has no parameter {name!r}; it takes {', '.join(params) or 'none'}"
                )
        return {
            **params,
            **{name: self.parameters[name].check(name, value) for name, value in changes.items()},
        }

    def stored(self, name: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A public function and its arguments that give the op of this name, with any parameters."""
        return Public("gpuact:get"), (name,)


@dataclasses.dataclass(eq=False)
class Defined(Declaration):
    """Declared by a function from the parameters to a definition."""

    function: Callable[..., Definition]
    from_output: Callable[..., Definition] | None = None

    def define(self, params: Params) -> Definition:
        return self.function(**params)

    def define_from_output(self, params: Params) -> Definition | None:
        return self.from_output and self.from_output(**params)


def parameters_of(function: Callable[..., Any], checks: Mapping[str, Any]) -> dict[str, Parameter]:
    """The keyword-only parameters of `function`, in its order and with its defaults, that have a check."""
    signature = inspect.signature(function).parameters
    return {name: Parameter(checks[name], p.default) for name, p in signature.items() if name in checks}
