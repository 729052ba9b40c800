"""The built-in activations, each declared by its formula in `kernels.math.activations`."""

from __future__ import annotations

import typing
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, NoneType
from typing import Any

from gpuact.kernels.graph.values import Builder, Value
from gpuact.kernels.math import activations as formulas
from gpuact.kernels.math.formula import MAY_BE_INFINITE, BuiltIn, Requirement
from gpuact.kernels.math.gradients import Formula, chain
from gpuact.ops import parameters
from gpuact.ops.declaration import Definition, Params, parameters_of
from gpuact.ops.elementwise import Elementwise, ElementwiseDeclaration, EqualShapes, Traits
from gpuact.ops.op import Activation
from gpuact.runtime.rule import Input


class BuiltInActivation(ElementwiseDeclaration):
    def __init__(self, formula: BuiltIn) -> None:
        curve, self.formula = formula.curve, formula
        hints = typing.get_type_hints(curve, include_extras=True)
        checks = {name: _check_for(hints[name]) for name in curve.__kwdefaults__ or ()}
        super().__init__(formula.name, curve.__doc__, (Input("x"),), parameters_of(curve, checks))

    def checked(self, params: Params, changes: Params) -> dict[str, Any]:
        params = super().checked(params, changes)
        if not any(isinstance(value, Value) for value in params.values()):
            _require(self.formula.requires, params, self.name)
        return params

    def traits(self, params: Params) -> Traits:
        formula = self.formula
        return Traits(formula.piecewise, not formula.piecewise, formula.mask and formula.mask(**params))

    def trace(self, values: Sequence[Value], params: Params) -> Value:
        return self.formula.value(*values, **self._arguments(values[0].builder, params))

    def _arguments(self, builder: Builder, params: Params) -> dict[str, Any]:
        usual, constants = self.formula.usual, self.formula.constants
        is_usual = all(type(params[name]) is float and params[name] == value for name, value in usual.items())
        compiled_in = {name: builder.constant(value) for name, value in usual.items() if is_usual}
        given = {**params, **(constants(**params) if constants else {}), **compiled_in}
        return {
            name: builder.number(value) if type(value) is float else value for name, value in given.items()
        }

    def define_from_output(self, params: Params) -> Definition | None:
        if (slope_from_output := self.formula.slope_from_output) is None:
            return None
        _require(
            self.formula.output_requires,
            params,
            f"for y to fix the gradient, {self.name}.backward_from_output",
        )
        numbers: list[float] = []
        builder, (guarded, may_flush, _) = Builder(numbers=numbers), self.traits(params)
        y, dy = builder.input(0), builder.input(1)
        graph = builder.graph(chain(y, slope_from_output(y, **self._arguments(builder, params)), dy, guarded))
        return Elementwise(
            (Input("y"), Input("dy")), Formula(graph, 2, True, may_flush), EqualShapes()
        ), numbers


def _check_for(hint: Any) -> Callable[[str, Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return parameters.choice(*arguments)
    if NoneType in arguments:
        return parameters.optional(_check_for(arguments[0]))
    return parameters.limit if MAY_BE_INFINITE in arguments else parameters.number


def _require(requirement: Requirement | None, params: Params, subject: str) -> None:
    if requirement and not requirement.holds(**params):
        given = ", ".join(f"{name}={value}" for name, value in params.items() if name in requirement.text)
        raise ValueError(f"{subject} needs {requirement.text}, but has {given}")


activations: Mapping[str, Activation] = MappingProxyType(
    {
        name: Activation(BuiltInActivation(item))
        for name, item in sorted(vars(formulas).items())
        if isinstance(item, BuiltIn)
    }
)
