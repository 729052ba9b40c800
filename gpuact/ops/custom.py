"""Activations that users define with a NumPy formula."""

from __future__ import annotations

import contextlib
import inspect
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import cloudpickle

import gpuact.kernels.math.vocabulary  # noqa: F401 (gives formulas NumPy's functions)
from gpuact.kernels.graph.derivative import with_partials
from gpuact.kernels.graph.values import Value, refuse
from gpuact.ops import parameters
from gpuact.ops.declaration import Params, Public
from gpuact.ops.elementwise import ElementwiseDeclaration
from gpuact.ops.op import Activation, Op
from gpuact.ops.parameters import Parameter
from gpuact.runtime.rule import Dtypes, Input

Function = Callable[..., Any]

MOST_INPUTS = 6


def activation(function: Function) -> Any:
    """Turn a NumPy formula into an op. Its derivatives, of any order, are derived.

    Positional arguments are arrays, which broadcast and each get a gradient. Keyword-only ones are constants.

    >>> @ga.activation
    ... def telu(x, *, beta=1.0):
    ...     return x * np.tanh(np.exp(beta * x))
    >>> telu.backward([0.0, 100.0], [1.0, 1.0])
    array([0.76159416, 1.        ])
    """
    return _tried(from_functions([function]))


# What makes two ops the same, even after one has been pickled.
_token_of: weakref.WeakKeyDictionary[Function, uuid.UUID] = weakref.WeakKeyDictionary()


def from_functions(functions: Sequence[Function], tokens: Sequence[uuid.UUID] = ()) -> UserOp:
    """The op of a formula and, if there is one, its hand-written derivative."""
    declaration = UserFormula(tuple(functions), tuple(tokens))
    return (UserActivation if len(declaration.inputs) == 1 else UserOp)(declaration)


class UserFormula(ElementwiseDeclaration):
    is_volatile = True

    def __init__(self, functions: tuple[Function, ...], tokens: tuple[uuid.UUID, ...]) -> None:
        name = getattr(functions[0], "__name__", "activation")
        arrays, constants = _signature_of(functions[0], name)
        inputs = Input(arrays[0]), *(Input(array, Dtypes.SAME_OR_FLOAT32) for array in arrays[1:])
        super().__init__(name, functions[0].__doc__, inputs, constants)
        further = (_token_of.setdefault(function, uuid.uuid4()) for function in functions[len(tokens) :])
        self.functions, self.tokens = functions, (*tokens, *further)

    @property
    def identity(self) -> object:
        return self.tokens

    def trace(self, values: Sequence[Value], params: Params) -> Value:
        builder = values[0].builder
        arguments = {
            name: builder.number(value) if type(value) is float else value for name, value in params.items()
        }
        value = builder.real(self.functions[0](*values, **arguments))
        if len(self.functions) == 1:
            return value
        for name, given in params.items():
            if parameters.is_array(given):
                refuse(
                    f"an array as {self.name}'s {name}", "its hand-written derivative has no term for that"
                )
        partials = self.functions[1](*values, **arguments)
        partials = partials if isinstance(partials, (tuple, list)) else (partials,)
        if len(partials) != len(values):
            raise TypeError(
                f"{self.name}.derivative must return {len(values)} partial derivatives, one for each input"
            )
        return with_partials(value, *values, *partials)

    def stored(self, name: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # pickle would look a function up by name, and find this op in its place.
        return Public("gpuact.stored:formula"), (cloudpickle.dumps(self.functions), self.tokens)


class UserOp(Op):
    """A user's formula."""

    declaration: UserFormula

    def derivative(self, function: Function) -> Self:
        """This op with another derivative: a function of the same arguments, with a result for each array."""
        op = from_functions([self.declaration.functions[0], function], self.declaration.tokens[:1])
        return _tried(op.bind(**self.params))


class UserActivation(UserOp, Activation):
    """A user's formula of one array."""


def _tried(op: Any) -> Any:
    """Report a mistake at the definition, unless the formula needs something that comes later."""
    if len(op.params) == len(op.declaration.parameters):
        with contextlib.suppress(NameError):
            op.task()
    return op


def _constant(default: Any) -> Parameter:
    def check(name: str, value: Any) -> Any:
        if type(default) not in (int, float) and (value is None or isinstance(value, (str, bool))):
            return str(value) if isinstance(value, str) else value
        return parameters.limit(name, value)

    return Parameter(check, default)


def _signature_of(function: Function, name: str) -> tuple[list[str], dict[str, Parameter]]:
    given = list(inspect.signature(function).parameters.values())
    arrays = [p for p in given if p.kind <= p.POSITIONAL_OR_KEYWORD]
    constants = {p.name: _constant(p.default) for p in given if p.kind is p.KEYWORD_ONLY}
    if (
        not arrays
        or len(arrays) + len(constants) < len(given)
        or any(p.default is not p.empty for p in arrays[1:])
    ):
        raise TypeError(
            f"{name} must take arrays, with no defaults, and then keyword-only parameters: "
            f"def {name}(x, alpha, *, beta=1.0)"
        )
    if len(arrays) > MOST_INPUTS:
        raise TypeError(f"{name} takes {len(arrays)} arrays; a formula may have up to {MOST_INPUTS}")
    names = ["x"] if len(arrays) == 1 else [p.name for p in arrays]
    if taken := {"dy", "out"} & {*names, *constants} or {*names} & {*constants}:
        raise TypeError(f"{name} has an argument called {taken.pop()}, which the op uses itself; rename it")
    return names, constants
