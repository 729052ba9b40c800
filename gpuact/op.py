"""What every op has in common: parameters, identity, and the way from a public method to a backend."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self

from gpuact import frameworks, parameters, replay
from gpuact.backend import Array
from gpuact.call import Call, Like, require_shape
from gpuact.pullback import Pullback

REQUIRED = inspect.Parameter.empty

_HOOKS = {"__call__": "_forward"} | {name: f"_{name}" for name in ("backward", "backward_from_output", "vjp")}


class Op(abc.ABC):
    """An operation with fixed parameters. Call it, or use its methods."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)

    name: str
    _defaults: dict[str, Any]
    _params: dict[str, Any]

    def __init__(self, name: str, doc: str | None, defaults: dict[str, Any]) -> None:
        vars(self).update(name=name, __name__=name, _defaults=defaults, _params=defaults)
        vars(self)["__doc__"] = f"{name}{self.__signature__}\n\n{inspect.cleandoc(doc or '')}"

    @abc.abstractmethod
    def __call__(self, *inputs: Any, **options: Any) -> Array: ...

    @property
    def params(self) -> Mapping[str, Any]:
        """The value of every parameter that has one."""
        return MappingProxyType(
            {name: value for name, value in self._params.items() if value is not REQUIRED}
        )

    @functools.cached_property
    def _missing(self) -> list[str]:
        return [name for name, value in self._params.items() if value is REQUIRED]

    def bind(self, **params: Any) -> Self:
        """The same op with these parameters fixed."""
        if not params:
            return self
        try:
            return self._bind_again(**params)
        except TypeError:  # an unhashable value, or a mistake that this reports
            pass
        return self._bind(**params)

    @functools.cached_property
    def _bind_again(self) -> Callable[..., Self]:
        return functools.lru_cache(maxsize=64, typed=True)(self._bind)

    def _bind(self, **params: Any) -> Self:
        return self._with(_params=self._checked(params))

    def _checked(self, params: dict[str, Any]) -> dict[str, Any]:
        """All parameters, after these changes."""
        parameters.require_known(self.name, params, self._params)
        return self._params | {name: self._checked_value(name, value) for name, value in params.items()}

    def _checked_value(self, name: str, value: Any) -> Any:
        return parameters.axis(value)

    def _with(self, **changes: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), **changes)
        return twin

    # Identity

    def _definition(self) -> object:
        """What tells this op from others of its class, parameters aside."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        cached = functools.cached_property
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(type(self), k, None), cached)}

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise AttributeError(f"{self.name} is immutable; use bind() for other parameters")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is type(self) and self._params == other._params
        return is_alike and self._definition() == other._definition()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((type(self), *self._params.items()))

    def __repr__(self) -> str:
        changed = [
            f"{name}={value!r}" for name, value in self._params.items() if value != self._defaults[name]
        ]
        return f"{self.name}({', '.join(changed)})" if changed else self.name

    @property
    def __signature__(self) -> inspect.Signature:
        *inputs, out, _ = inspect.signature(self.__call__).parameters.values()
        params = [out.replace(name=name, default=value) for name, value in self._params.items()]
        return inspect.Signature([p.replace(annotation=REQUIRED) for p in (*inputs, *params, out)])

    # From a public method to arrays

    def _dispatch(self, method: str, values: tuple[Any, ...], out: Any) -> Any:
        """Run the public `method`, which the hook of that name carries out on checked arrays."""
        key = replay.layouts(method, values) if out is None else None
        if script := self._scripts.get(key):
            return script.backend.as_current(script.play, values)
        if adapter := frameworks.adapter_for(values, out):
            return adapter(self, method, values, out)
        self._require_parameters()
        call = Call(self._argument_names(method), values, out)
        hook = getattr(self, _HOOKS[method])
        pullback = call.backend.as_current(hook, call, *call.arrays)
        self._scripts.record(key, values, call, pullback)
        return call.answer if pullback is None else (call.answer, pullback)

    @functools.cached_property
    def _scripts(self) -> replay.Scripts:
        return replay.Scripts()

    def _require_parameters(self) -> None:
        if self._missing:
            raise TypeError(f"{self.name} needs {self._missing[0]}=...")

    def _argument_names(self, method: str) -> tuple[str, ...]:
        return ("y", "dy") if method == "backward_from_output" else (*self.inputs, "dy")

    def _backward_from_output(self, call: Call, y: Array, dy: Array) -> None:
        raise ValueError(f"{self} has no backward_from_output: its output does not fix its gradient; use vjp")

    def backward_from_output(self, y: Array, dy: Array, *, out: Array | None = None, **params: Any) -> Array:
        """The gradient from the output: the way back after `inplace`. Not every op has one."""
        return self.bind(**params)._dispatch("backward_from_output", (y, dy), out)

    @abc.abstractmethod
    def _result(self, *inputs: Any) -> Like:
        """Describe the forward result, and refuse inputs whose shapes do not fit."""

    @abc.abstractmethod
    def _compute(self, call: Call, y: Array, *inputs: Any) -> None: ...

    @abc.abstractmethod
    def _compute_gradients(self, call: Call, gradients: Sequence[Array], *inputs_and_dy: Any) -> None: ...

    def _compute_and_keep(
        self, call: Call, y: Array, *inputs: Any
    ) -> tuple[Sequence[Array], Callable[..., None]]:
        """Compute y. Return the arrays to keep, and a function like `_compute_gradients` that takes those."""
        kept = [call.preserved(array) for array in inputs]
        self._compute(call, y, *kept)
        return kept, self._compute_gradients

    def _forward(self, call: Call, *inputs: Any) -> None:
        self._compute(call, call.result(self._result(*inputs)), *inputs)

    def _backward(self, call: Call, *inputs_and_dy: Any) -> None:
        *inputs, dy = inputs_and_dy
        require_shape("dy", dy, "the output", self._result(*inputs).shape)
        self._compute_gradients(call, call.results(inputs), *inputs_and_dy)

    def _vjp(self, call: Call, *inputs: Any) -> Pullback:
        y = call.result(self._result(*inputs))
        return Pullback(call, inputs, y, *self._compute_and_keep(call, y, *inputs))


class UnaryOp(Op):
    """An op with one input."""

    def __call__(self, x: Array, *, out: Array | None = None, **params: Any) -> Array:
        return self.bind(**params)._dispatch("__call__", (x,), out)

    def backward(self, x: Array, dy: Array, *, out: Array | None = None, **params: Any) -> Array:
        """The gradient for x, given the gradient dy for the output."""
        return self.bind(**params)._dispatch("backward", (x, dy), out)

    def vjp(self, x: Array, *, out: Array | None = None, **params: Any) -> tuple[Array, Pullback]:
        """The output, and a function from dy to the gradient for x."""
        return self.bind(**params)._dispatch("vjp", (x,), out)


class ShapePreservingOp(UnaryOp):
    """An op whose output can take the place of its one input."""

    def inplace(self, x: Array, **params: Any) -> Array:
        """Overwrite x with the output, and return it."""
        return self(x, out=x, **params)

    def backward_inplace(self, x: Array, dy: Array, **params: Any) -> Array:
        """Overwrite dy with the gradient for x, and return it."""
        return self.backward(x, dy, out=dy, **params)

    def _result(self, x: Array) -> Like:
        return x
