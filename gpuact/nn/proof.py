"""The proof that traced steps compute an activation, and the facts about the model that it rests on."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from gpuact.nn import vocabulary
from gpuact.nn.algebra import Expression, X
from gpuact.nn.forwards import Activator, Attribute, Skipped, runs_only_its_forward
from gpuact.nn.tracing import Step, Unproven, call, substitute, trace

_DEEPEST_CALL = 8


class Proof:
    """Works out steps as expressions in X, or as constants. It calls no code of the model's."""

    def __init__(self, known: dict[Step, Any], is_input: Callable[[Step], bool] = lambda step: False) -> None:
        """`known` has the values of the trace's inputs. The first step that `is_input` becomes X."""
        self.values, self.is_input = dict(known), is_input
        self.input: Step | None = None
        self.assumptions: list[Attribute | Skipped] = []
        self.widens = False
        self.depth = 0

    def activator(self, step: Any) -> Activator:
        """The op that gives the value of `step` from X."""
        return Activator(vocabulary.op_for(self.value(step)), self.widens)

    def value(self, argument: Any) -> Any:
        return substitute(argument, Step, self._value)

    def _value(self, step: Step) -> Any:
        if step not in self.values:
            if not self.depth and self.input is None and self.is_input(step):
                self.input, self.values[step] = step, X
            elif step.function is None:
                raise Unproven("it has several inputs")
            else:
                self.values[step] = self._call(step.function, *self.value((step.args, step.kwargs)))
        return self.values[step]

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is call:
            return self._call(args[0], args[1:], kwargs)
        if function is getattr:
            return self._attribute(*args)
        if isinstance(function, functools.partial):
            return self._call(function.func, (*function.args, *args), function.keywords | kwargs)
        if isinstance(function, types.MethodType):
            return self._call(function.__func__, (function.__self__, *args), kwargs)
        if isinstance(function, torch.nn.Module):
            if not runs_only_its_forward(function):
                raise Unproven(f"its {type(function).__name__} has hooks, or a forward of its own")
            self.assumptions.append(Skipped(function))
            return self._call(self._attribute(type(function), "forward"), (function, *args), kwargs)
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        if inspect.isroutine(function):
            if function in vocabulary.FUNCTIONS or function in vocabulary.ARITHMETIC or package == "math":
                return self._compute(function, args, kwargs)
            if inspect.isfunction(function) and (package != "torch" or function.__name__ == "forward"):
                return self._inline(function, args, kwargs)
        raise Unproven(f"it calls {getattr(function, '__name__', type(function).__name__)}")

    def _compute(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for argument in (*args, *kwargs.values()):
            if not isinstance(argument, Expression | int | float | str | None):
                raise Unproven(f"it computes with a {type(argument).__name__}")
        try:
            result = vocabulary.FUNCTIONS.get(function, function)(*args, **kwargs)
        except (TypeError, ValueError, AttributeError, ArithmeticError):
            raise Unproven(f"it calls {function.__name__} in a way that gpuact has no op for") from None
        self.widens |= function in vocabulary.WIDENING and isinstance(result, Expression)
        return result

    def _inline(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.depth == _DEEPEST_CALL:
            raise Unproven("its calls nest too deeply")
        inner = trace(function, len(args), list(kwargs))
        self.values.update(zip(inner.inputs, (*args, *kwargs.values()), strict=True))
        self.depth += 1
        self.follow(inner.steps[:-1])
        result = self.value(inner.result)
        self.depth -= 1
        return result

    def follow(self, steps: list[Step]) -> None:
        """Work out every step, used or not, since one that is not understood may have a side effect."""
        self.value(steps)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Expression):
            if not inspect.isbuiltin(function := getattr(torch, name, None)):
                raise Unproven(f"it uses a tensor's {name}")
            return functools.partial(function, owner)
        if name == "training":
            raise Unproven("it depends on the training mode")
        # A property may do anything, and give something else each time.
        if isinstance(getattr(type(owner), name, None), property) or not hasattr(owner, name):
            raise Unproven(f"its {name} is not a plain attribute")
        value = getattr(owner, name)
        if not inspect.ismethod(value) or name in vars(owner):
            self.assumptions.append(Attribute(owner, name, value))
        return value
