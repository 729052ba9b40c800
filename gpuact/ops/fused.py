"""Ops that apply an activation and its neighbours in one pass over memory."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from gpuact.kernels.graph.derivative import scaled
from gpuact.kernels.graph.values import Value, where
from gpuact.ops import parameters
from gpuact.ops.aliases import as_activation
from gpuact.ops.declaration import Declaration, Params, parameters_of
from gpuact.ops.elementwise import (
    Arrangement,
    ElementwiseDeclaration,
    EqualShapes,
    Halves,
    Traits,
    Vector,
    Weights,
)
from gpuact.ops.op import Activation, Op
from gpuact.runtime.rule import Dtypes, Input

_CHECKS = {
    "activation": as_activation,
    "axis": parameters.integer,
    "gate": parameters.choice("first", "second"),
}


class PassesOn(Declaration):
    """An op that takes the parameters of its `activation` too."""

    def checked(self, params: Params, changes: Params) -> dict[str, Any]:
        own = {*params, *(spec.name for spec in self.inputs)} if "activation" in params else changes
        passed_on = {name: value for name, value in changes.items() if name not in own}
        checked = super().checked(params, {name: value for name, value in changes.items() if name in own})
        if not passed_on:
            return checked
        if checked["activation"] is parameters.REQUIRED:
            raise TypeError(
                f"{self.name} has no parameter {next(iter(passed_on))!r}, and no activation to take it"
            )
        return checked | {"activation": checked["activation"].bind(**passed_on)}


class Fused(PassesOn, ElementwiseDeclaration):
    """Declared by its formula. `arrange` makes its arrangement from the parameters but `activation`."""

    def __init__(
        self,
        function: Callable[..., Value],
        inputs: tuple[Input, ...],
        arrange: Callable[..., Arrangement],
        keeps_mask: bool,
    ) -> None:
        signature = inspect.signature(function).parameters.values()
        checks = {p.name: _CHECKS[p.name] for p in signature if p.kind is p.KEYWORD_ONLY}
        super().__init__(function.__name__, function.__doc__, inputs, parameters_of(function, checks))
        self.function, self.arrange, self.keeps_mask = function, arrange, keeps_mask

    @property
    def operands(self) -> int:
        return self.function.__code__.co_argcount

    def traits(self, params: Params) -> Traits:
        if (activation := params.get("activation")) is None:
            return Traits()
        traits = activation.declaration.traits(activation.params)
        return traits if self.keeps_mask else traits._replace(mask=None)

    def arrangement(self, params: Params) -> Arrangement:
        return self.arrange(**{name: value for name, value in params.items() if name != "activation"})

    def trace(self, values: Sequence[Value], params: Params) -> Value:
        return self.function(*values, **params)


def fused(
    *inputs: Input, arrange: Callable[..., Arrangement], keeps_mask: bool = False
) -> Callable[[Any], Op]:
    """`keeps_mask` says that every partial derivative is the activation's own."""
    return lambda function: Op(Fused(function, inputs, arrange, keeps_mask))


@fused(Input("x"), Input("bias", Dtypes.SAME_OR_FLOAT32), arrange=Vector, keeps_mask=True)
def bias_act(x: Value, bias: Value, *, activation: Activation, axis: int = -1) -> Value:
    """activation(x + bias), where bias is a vector along `axis`.

    >>> ga.bias_act([[1.0, -1.0]], [0.5, 0.5], activation="relu")
    array([[1.5, 0. ]])
    """
    return activation(x + bias)


@fused(Input("gate"), Input("up"), arrange=EqualShapes)
def gated(gate: Value, up: Value, *, activation: Activation) -> Value:
    """activation(gate)·up. The two may be halves of one array.

    >>> ga.gated([2.0, -2.0], [3.0, 3.0], activation="squared_relu")
    array([12.,  0.])
    """
    return activation(gate) * up


@fused(Input("x"), arrange=Halves)
def glu(
    opener: Value, other: Value, *, axis: int = -1, activation: Any = "sigmoid", gate: str = "second"
) -> Value:
    """activation(the half of x along `axis` that `gate` names), times the other half.

    >>> ga.glu([4.0, 6.0, 0.0, 0.0])
    array([2., 3.])
    """
    return activation(opener) * other


@fused(Input("x"), Input("weight", Dtypes.SAME_OR_FLOAT32), arrange=Weights)
def prelu(x: Value, weight: Value, *, axis: int = -1) -> Value:
    """x above 0, else weight·x. `weight` is a vector along `axis`, has one element, or has x's shape.

    >>> ga.prelu([[-2.0, -2.0]], [0.25, 0.5])
    array([[-0.5, -1. ]])
    """
    return where(x <= 0, scaled(weight, x), x)


swiglu = Op(
    gated.declaration,
    "swiglu",
    """silu(gate)·up (Shazeer, 2020).

    >>> ga.swiglu([1.0], [2.0])
    array([1.46211716])
    """,
    activation="silu",
)

geglu = Op(
    gated.declaration,
    "geglu",
    """gelu(gate)·up (Shazeer, 2020).

    >>> ga.geglu([1.0], [2.0], approximate="tanh")
    array([1.68238398])
    """,
    activation="gelu",
)

reglu = Op(
    gated.declaration,
    "reglu",
    """relu(gate)·up (Shazeer, 2020).

    >>> ga.reglu([2.0, -2.0], [3.0, 3.0])
    array([6., 0.])
    """,
    activation="relu",
)
