"""Activations by name: our own, and those that Hugging Face's configurations use."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from gpuact.kernels.graph.values import Value, where
from gpuact.kernels.math import elementary
from gpuact.kernels.math.laplace import laplace
from gpuact.ops.activations import BuiltInActivation, activations
from gpuact.ops.declaration import Params
from gpuact.ops.elementwise import ElementwiseDeclaration, Traits
from gpuact.ops.op import Activation, Op
from gpuact.runtime.rule import Input

T = TypeVar("T")


class Composed(ElementwiseDeclaration):
    """An activation that is a formula of others."""

    def __init__(self, function: Callable[[Value], Value]) -> None:
        super().__init__(function.__name__, function.__doc__, (Input("x"),), {})
        self.function = function

    def traits(self, params: Params) -> Traits:
        return Traits(may_flush=True)

    def trace(self, values: Sequence[Value], params: Params) -> Value:
        return self.function(*values)


def gelu_10(x: Value) -> Value:
    """clip(gelu(x), −10, 10)."""
    y = activations["gelu"](x)
    return where(y > 10, 10, y)


def sqrtsoftplus(x: Value) -> Value:
    """√softplus(x)."""
    # Far below 0, softplus is exp(x), which underflows long before its root does.
    is_far = x < -elementary.EXP_VANISHES
    return where(is_far, elementary.exp(0.5 * x), elementary.sqrt(activations["softplus"](x)))


TANH_GELU, SIGMOID_GELU = (activations["gelu"].bind(approximate=form) for form in ("tanh", "sigmoid"))

ACTIVATIONS: Mapping[str, Activation] = {
    **activations,
    **{function.__name__: Activation(Composed(function)) for function in (gelu_10, sqrtsoftplus)},
    **dict.fromkeys(
        ("gelu_accurate", "gelu_fast", "gelu_new", "gelu_python_tanh", "gelu_pytorch_tanh"), TANH_GELU
    ),
    "gelu_python": activations["gelu"],
    "laplace": Activation(BuiltInActivation(laplace)),
    "linear": activations["identity"],
    "quick_gelu": SIGMOID_GELU,
    "relu2": activations["squared_relu"],
    "swish": activations["silu"],
}


def look_up(name: str, ops: Mapping[str, T]) -> T:
    if name.lower() not in ops:
        (nearest,) = difflib.get_close_matches(name.lower(), ops, n=1, cutoff=0)
        raise ValueError(f"no activation is named {name!r}; did you mean {nearest!r}?")
    return ops[name.lower()]


def as_activation(name: str, given: object) -> Activation:
    """The check for a parameter that is an activation."""
    activation = look_up(given, ACTIVATIONS) if isinstance(given, str) else given
    if isinstance(activation, Op) and len(activation.inputs) > 1:
        raise TypeError(
            f"{name} is {given!r}, which takes {', '.join(activation.inputs)}; "
            "pass an elementwise op of one array, such as gpuact.activation(lambda x: op(x, 0.5))"
        )
    if not isinstance(activation, Activation):
        raise TypeError(
            f"{name} is {given!r}, which is not an elementwise op of one array; pass one, or its name, "
            "or put @gpuact.activation on your function"
        )
    return activation
