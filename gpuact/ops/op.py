"""The objects that users call: a declaration with values for its parameters."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType, NoneType
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy import ndarray

from gpuact.kernels.float_mode import default_float_mode
from gpuact.kernels.graph.values import Value, builder_of, refuse
from gpuact.ops.compiling import compiler, run_while_compiling
from gpuact.ops.declaration import Declaration, Definition, Params
from gpuact.ops.parameters import REQUIRED
from gpuact.runtime.backend import Array
from gpuact.runtime.lazy import lazy
from gpuact.runtime.rule import DY, Input
from gpuact.runtime.task import Pullback, Shortcut, Task, decline, shortcut_maker

T = TypeVar("T")

_MOST_BOUND = 64
_EXACT = {str, int, bool, NoneType}
_UNSEEN: tuple[Any, Any] = None, None


class _Stored(NamedTuple):
    """Unpickles as the result of a call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Op:
    """An operation with fixed parameters. Call it, or use its methods."""

    declaration: Declaration
    name: str
    _doc: str | None
    _defaults: dict[str, Any]
    _params: dict[str, Any]
    _bound: dict[Any, tuple[Self, Any]]
    _shortcuts: dict[tuple[str, type], Shortcut]
    _is_volatile: bool

    def __init__(
        self, declaration: Declaration, name: str | None = None, doc: str | None = None, **fixed: Any
    ) -> None:
        """With a name and parameters of its own, it is a named form of the declared op."""
        defaults = {key: parameter.default for key, parameter in declaration.parameters.items()}
        given = {key: value for key, value in (defaults | fixed).items() if value is not REQUIRED}
        defaults = declaration.checked(defaults, given)
        self._fill(declaration, name or declaration.name, doc or declaration.doc, defaults, defaults)

    def _fill(
        self,
        declaration: Declaration,
        name: str,
        doc: str | None,
        defaults: dict[str, Any],
        params: dict[str, Any],
    ) -> Self:
        is_volatile = declaration.is_volatile or any(
            isinstance(v, Op) and v._is_volatile for v in params.values()
        )
        vars(self).update(declaration=declaration, name=name, __name__=name, _doc=doc, _defaults=defaults)
        vars(self).update(_params=params, _bound={}, _shortcuts={}, _is_volatile=is_volatile)
        if params is defaults:
            vars(self)["__doc__"] = f"{name}{self.__signature__}\n\n{inspect.cleandoc(doc or '')}"
        return self

    # Methods. On contiguous NumPy arrays, a call to any helper would add a fifth to the time.

    def __call__(self, *inputs: Any, out: Any = None, **keywords: Any) -> Any:
        if inputs and type(inputs[0]) is ndarray:
            op = self._bound.get(_exactly(keywords, id), _UNSEEN)[0] if keywords else self
            if op is not None and (y := op._forward(inputs, out)) is not None:
                return y
        elif inputs and not (keywords or compiler()):
            key = "forward", type(inputs[0])
            if (y := (self._shortcuts.get(key) or self._shortcut_for(*key))(inputs, out)) is not None:
                return y
        return self._apply("forward", inputs, out, keywords)

    def backward(self, *inputs: Any, out: Any = None, **keywords: Any) -> Any:
        """From the inputs and then dy, which is the gradient for the output, to their gradients."""
        if inputs and type(inputs[0]) is ndarray:
            op = self._bound.get(_exactly(keywords, id), _UNSEEN)[0] if keywords else self
            if op is not None and (dx := op._backward(inputs, out)) is not None:
                return dx
        elif inputs and not (keywords or compiler()):
            key = "backward", type(inputs[0])
            if (dx := (self._shortcuts.get(key) or self._shortcut_for(*key))(inputs, out)) is not None:
                return dx
        return self._apply("backward", inputs, out, keywords)

    def vjp(self, *inputs: Any, out: Any = None, **keywords: Any) -> tuple[Array, Pullback]:
        """The output, and a function from dy to the gradients."""
        return self._apply("vjp", inputs, out, keywords)

    def backward_from_output(self, y: Array, dy: Array, *, out: Any = None, **keywords: Any) -> Array:
        """The gradient from the output: the way back after `inplace`. Not every op has one."""
        arrays = [keywords.pop(spec.name, None) for spec in self.declaration.inputs if spec.is_keyword]
        op, inputs = self.bind(**keywords), (y, dy, *arrays)
        if adapter := compiler():
            return adapter.call(op, "forward", inputs, out, from_output=True)
        return op.task_from_output.call("forward", inputs, out)

    def _apply(self, method: str, inputs: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
        specs = self.declaration.inputs + (DY,) * (method == "backward")
        if len(inputs) != len(specs) or specs[-1 - (method == "backward")].is_keyword:
            inputs = self._arranged(method, specs, inputs, keywords)
        op = self.bind(**keywords) if keywords else self
        if adapter := compiler():
            return adapter.call(op, method, inputs, out)
        if Value in map(type, given := (*inputs, *keywords.values())):
            if method != "forward" or out is not None:
                refuse(f"{self} in this way", "it may only call an elementwise op, without out=")
            builder = builder_of(*given)
            return op.trace(*[builder.real(value) for value in inputs if value is not None])
        return op.task().call(method, inputs, out)

    def _arranged(
        self, method: str, specs: tuple[Input, ...], given: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Any, ...]:
        """A value for each input. Those that came by name are taken out of `keywords`."""
        values, remaining = [], list(given)
        for spec in specs:
            if remaining and not spec.is_keyword:
                values.append(remaining.pop(0))
            elif spec.name in keywords or (spec.is_optional and (spec.is_keyword or method != "backward")):
                values.append(keywords.pop(spec.name, None))
            else:
                raise TypeError(f"{self._usage(method, specs)} needs {spec.name}")
        if remaining:
            advice = "; give parameters by name" * bool(self._params)
            raise TypeError(
                f"{self._usage(method, specs)} was given {len(given)} positional arguments{advice}"
            )
        return tuple(values)

    def _usage(self, method: str, specs: tuple[Input, ...]) -> str:
        arrays = [spec.name for spec in specs if not spec.is_keyword]
        words = arrays + ["*", *(f"{name}=..." for name in self._params)] * bool(self._params)
        return f"{self.name}{'' if method == 'forward' else '.' + method}({', '.join(words)})"

    # What the methods run

    def task(self) -> Task:
        """The op as it is now. A user's formula is traced again, so that its constants are never stale."""
        return self._task_of(self.declaration.define) if self._is_volatile else self._task

    def trace(self, *values: Value) -> Value:
        """The op as a step of a formula."""
        return self.declaration.step(values, self._complete)

    @run_while_compiling
    def visit(self, function: Callable[[Op], T]) -> T:
        """function(self). So `torch.compile` hands over the op itself, which it cannot pass as a constant."""
        return function(self)

    def _task_of(self, define: Callable[[Params], Definition | None]) -> Any:
        with default_float_mode():  # tracing works out constants
            definition = define(self._complete)
        is_named = define == self.declaration.define and not self._is_volatile
        return definition and Task(self.name, *definition, self._params if is_named else None)

    @lazy
    def _complete(self) -> dict[str, Any]:
        for name, value in self._params.items():
            if value is REQUIRED:
                raise TypeError(f"{self.name} needs {name}=...")
        return self._params

    @lazy
    def _task(self) -> Task:
        return self._task_of(self.declaration.define)

    @lazy
    def task_from_output(self) -> Task:
        if (task := self._task_of(self.declaration.define_from_output)) is None:
            raise ValueError(
                f"{self} has no backward_from_output: its output does not fix its gradient; use vjp"
            )
        return task

    @lazy
    def _forward(self) -> Shortcut:
        return decline if self._is_volatile else self._task.shortcut("forward")

    @lazy
    def _backward(self) -> Shortcut:
        return decline if self._is_volatile else self._task.shortcut("backward")

    def _shortcut_for(self, method: str, kind: type) -> Shortcut:
        has_one = shortcut_maker(kind) and not self._is_volatile
        shortcut = self._task.shortcut(method, kind) if has_one else decline
        return self._shortcuts.setdefault((method, kind), shortcut)

    # Parameters

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the arrays that it takes by position."""
        return tuple(spec.name for spec in self.declaration.inputs if not spec.is_keyword)

    @property
    def params(self) -> Mapping[str, Any]:
        """The value of every parameter that has one."""
        return MappingProxyType(
            {name: value for name, value in self._params.items() if value is not REQUIRED}
        )

    def bind(self, **params: Any) -> Self:
        """The same op with these parameters fixed."""
        if not params:
            return self
        if adapter := compiler():
            return adapter.make("gpuact:Op.bind", self, **params)
        key = _exactly(params, id)
        if found := self._bound.get(key):
            return found[0]
        checked = self.declaration.checked(self._params, params)
        op = object.__new__(type(self))._fill(self.declaration, self.name, self._doc, self._defaults, checked)
        vars(op)["__doc__"] = self.__doc__
        if key is not None:
            if len(self._bound) >= _MOST_BOUND:
                self._bound.clear()
            self._bound[key] = op, params  # which keeps alive the ops whose ids are in the key
        return op

    # An op is a value

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise AttributeError(f"{self.name} is immutable; use bind() for other parameters")

    __delattr__ = __setattr__

    def _identity(self) -> tuple[Any, ...]:
        return self.declaration.identity, _exactly(self.params, lambda op: op)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("bind", **self.params), (_Stored(*self.declaration.stored(self.name)),)

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        changed = [
            f"{name}={value!r}" for name, value in self._params.items() if value != self._defaults[name]
        ]
        return f"{self.name}({', '.join(changed)})" if changed else self.name

    @property
    def __signature__(self) -> inspect.Signature:
        specs, kind = self.declaration.inputs, inspect.Parameter
        positional = [
            kind(spec.name, kind.POSITIONAL_OR_KEYWORD, default=None if spec.is_optional else REQUIRED)
            for spec in specs
            if not spec.is_keyword
        ]
        keywords = {}
        for name, value in self._params.items():
            declared = self.declaration.parameters[name].default
            keywords[name] = (
                declared if isinstance(declared, str) and value == self._defaults[name] else value
            )
            keywords |= {spec.name: None for spec in specs if spec.follows == name}
        named = [kind(k, kind.KEYWORD_ONLY, default=v) for k, v in (keywords | {"out": None}).items()]
        return inspect.Signature(positional + named)


class InPlaceOp(Op):
    """An op whose output can take the place of its one input."""

    def inplace(self, x: Array, **keywords: Any) -> Array:
        """Overwrite x with the output, and return it."""
        return self(x, out=x, **keywords and self._without_out("inplace", keywords))

    def backward_inplace(self, x: Array, dy: Array, **keywords: Any) -> Array:
        """Overwrite dy with the gradient for x, and return it."""
        return self.backward(x, dy, out=dy, **keywords and self._without_out("backward_inplace", keywords))

    def _without_out(self, method: str, keywords: dict[str, Any]) -> dict[str, Any]:
        if "out" in keywords:
            raise TypeError(f"{self.name}.{method} takes no out; it overwrites its argument")
        return keywords


class Activation(InPlaceOp):
    """A function of each element of one array."""


class Loss(Op):
    """An op whose result is what training minimises."""

    def value_and_grad(self, *inputs: Any, out: Any = None, **keywords: Any) -> tuple[Array, Array]:
        """The loss, and the gradient of its sum for the first input. `out` is the place for that gradient."""
        return self._apply("value_and_grad", inputs, out, keywords)


def _exactly(params: Mapping[str, Any], identify: Callable[[Op], Any]) -> tuple[Any, ...] | None:
    """A key in which True is not 1, and −0.0 is not 0.0; None if a value has no such form."""
    key: tuple[Any, ...] = ()
    for name, value in params.items():
        kind = type(value)
        if kind is float:
            value = value.hex()
        elif kind in _EXACT:
            pass
        elif isinstance(value, Op):
            value = identify(value)
        elif isinstance(value, np.generic):
            value = value.tobytes()
        else:
            return None
        key += name, kind, value
    return key
