"""Activations that users define with a NumPy formula."""

from __future__ import annotations

import contextlib
import functools
import inspect
import uuid
import weakref
from collections.abc import Callable
from typing import Any, Self

import cloudpickle

from gpuact import parameters
from gpuact.elementwise import Activation, Tasks
from gpuact.kernels.graph.tape import Step, Tape
from gpuact.op import REQUIRED
from gpuact.tracing import Traced

Function = Callable[..., Any]


def activation(function: Function) -> CustomActivation:
    """Turn a NumPy formula of x, with keyword-only parameters, into an op. Its derivative is derived.

    >>> @ga.activation
    ... def telu(x, *, beta=1.0):
    ...     return x * np.tanh(np.exp(beta * x))
    >>> telu.backward([0.0, 100.0], [1.0, 1.0])
    array([0.76159416, 1.        ])
    """
    return CustomActivation(function)._tried()


class Snapshot(Activation):
    """A user's activation as it was traced at one call. Its pullbacks and lazy results never change."""

    _tape: Tape

    def __init__(self, op: CustomActivation, tape: Tape) -> None:
        vars(self).update(name=op.name, _defaults=op._defaults, _params=op._params, _tape=tape)

    def _definition(self) -> Tape:
        return self._tape

    def _formula_and_arguments(self) -> tuple[Tape, dict[str, Any]]:
        return self._tape, self._params

    @functools.cached_property
    def _tasks(self) -> Tasks:  # type: ignore[override]
        return Tasks(self._tape, self._params, may_flush=True)


# What makes two ops the same, even after one has been pickled.
_token_of: weakref.WeakKeyDictionary[Function, uuid.UUID] = weakref.WeakKeyDictionary()


class CustomActivation(Activation):
    """The formula is traced again for every call, so a constant that it refers to is never stale."""

    _function: Function
    _derivative: Function | None
    _tokens: tuple[uuid.UUID, ...]

    def __init__(self, function: Function) -> None:
        name = getattr(function, "__name__", "activation")
        super().__init__(name, function.__doc__, _defaults_of(function, name))
        vars(self).update(_function=function, _derivative=None, _tokens=(_token(function),))
        given = {key: value for key, value in self._defaults.items() if value is not REQUIRED}
        vars(self)["_defaults"] = vars(self)["_params"] = self._checked(given)

    def derivative(self, function: Function) -> Self:
        """This op with `function`, which takes x and the same parameters, as its derivative."""
        return self._with(_derivative=function, _tokens=(self._tokens[0], _token(function)))._tried()

    def _without_derivative(self) -> Self:
        return self._with(_derivative=None, _tokens=self._tokens[:1])

    def _tried(self) -> Self:
        """Report a mistake at the definition, unless the formula needs something that comes later."""
        if not self._missing:
            with contextlib.suppress(NameError):
                self._snapshot()
        return self

    def _checked_value(self, name: str, value: Any) -> Any:
        is_choice = value is None or isinstance(value, (str, bool))
        if is_choice and type(self._defaults[name]) not in (int, float):
            return value
        return parameters.number(name, value, may_be_infinite=True)

    def _definition(self) -> object:
        return self._tokens

    def _snapshot(self) -> Snapshot:
        steps: list[Step] = []
        x, arguments = Traced(steps, ("x",), varies=True), {}
        self._require_parameters()
        for name, value in self._params.items():
            arguments[name] = (
                Traced(steps, ("parameter", name)) if isinstance(value, (float, Traced)) else value
            )
        value = x.number(self._function(x, **arguments)).position
        slope = self._derivative and x.number(self._derivative(x, **arguments)).position
        return self._snapshot_of(Tape(tuple(steps), value, slope))

    @functools.cached_property
    def _snapshot_of(self) -> Callable[[Tape], Snapshot]:
        return functools.lru_cache(maxsize=4)(functools.partial(Snapshot, self))

    @property
    def _tasks(self) -> Tasks:  # type: ignore[override]
        return self._snapshot()._tasks

    def _dispatch(self, method: str, values: tuple[Any, ...], out: Any) -> Any:
        return self._snapshot()._dispatch(method, values, out)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle would look the function up by name, and find this op in its place.
        return _restore, (cloudpickle.dumps(self.__getstate__()),)


def _token(function: Function) -> uuid.UUID:
    return _token_of.setdefault(function, uuid.uuid4())


def _restore(pickled: bytes) -> CustomActivation:
    op = object.__new__(CustomActivation)
    vars(op).update(cloudpickle.loads(pickled))
    return op


def _defaults_of(function: Function, name: str) -> dict[str, Any]:
    given = list(inspect.signature(function).parameters.values())
    takes_x = given and given[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    if not takes_x or any(p.kind is not p.KEYWORD_ONLY for p in given[1:]):
        raise TypeError(f"{name} must take x and then keyword-only parameters: def {name}(x, *, beta=1.0)")
    if taken := {"x", "dy", "out"} & {p.name for p in given[1:]}:
        raise TypeError(f"{name} has a parameter called {taken.pop()}, which every op uses; rename it")
    return {p.name: p.default for p in given[1:]}
