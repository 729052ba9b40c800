"""Activations that users define with a NumPy formula."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import cloudpickle

from gpuact import parameters
from gpuact.elementwise import Activation, Tasks
from gpuact.kernels.tape import Step, Tape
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


class CustomActivation(Activation):
    """The formula is traced again for every call, so a constant that it refers to is never stale."""

    _is_fixed = False
    _function: Function
    _derivative: Function | None

    def __init__(self, function: Function) -> None:
        vars(self).update(_function=function, _derivative=None)
        name = getattr(function, "__name__", "activation")
        super().__init__(name, function.__doc__, _defaults_of(function, name))
        given = {key: value for key, value in self._defaults.items() if value is not REQUIRED}
        vars(self)["_defaults"] = vars(self)["_params"] = self._checked(given)

    def derivative(self, function: Function) -> Self:
        """This op with `function`, which takes x and the same parameters, as its derivative."""
        return self._with(_derivative=function)._tried()

    def _tried(self) -> Self:
        """Report a mistake at the definition, unless the formula needs something that comes later."""
        if not self._missing:
            with contextlib.suppress(NameError):
                self._definition()
        return self

    def _checked_value(self, name: str, value: Any) -> Any:
        is_choice = value is None or isinstance(value, (str, bool))
        if is_choice and type(self._defaults[name]) not in (int, float):
            return value
        return parameters.number(name, value, may_be_infinite=True)

    def _definition(self) -> Tape:
        steps: list[Step] = []
        x, arguments = Traced(steps, ("x",), varies=True), {}
        self._require_parameters()
        for name, value in self._params.items():
            arguments[name] = (
                Traced(steps, ("parameter", name)) if isinstance(value, (float, Traced)) else value
            )
        value = x.number(self._function(x, **arguments)).position
        slope = self._derivative and x.number(self._derivative(x, **arguments)).position
        return Tape(tuple(steps), value, slope)

    def _formula_and_arguments(self) -> tuple[Tape, dict[str, Any]]:
        return self._definition(), self._params

    @functools.cached_property
    def _tasks_of(self) -> Callable[[Tape], Tasks]:
        return functools.lru_cache(maxsize=4)(
            functools.partial(Tasks, arguments=self._params, may_flush=True)
        )

    @property
    def _tasks(self) -> Tasks:  # type: ignore[override]
        return self._tasks_of(self._definition())

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle would look the function up by name, and find this op in its place.
        return _restore, (cloudpickle.dumps(self.__getstate__()),)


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
