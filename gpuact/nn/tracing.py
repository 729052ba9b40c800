"""A Python function as a list of steps, which can be examined, edited and run.

The function runs on proxies alone, its globals included, so tracing touches no model. torch.fx would
swap `Module.__call__` for every thread, and would miss a `with` block or a branch on `self.training`.
"""

from __future__ import annotations

import dis
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn


class Unproven(Exception):
    """Why a module is left as it is."""


class Step:
    """One call, whose arguments are constants or earlier steps. An input is a step without a function."""

    def __init__(self, index: int, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.index, self.function, self.args, self.kwargs = index, function, args, kwargs
        self.is_flat = not kwargs and not any(type(arg) in (tuple, list, dict, slice) for arg in args)

    def operands(self) -> list[Step]:
        found: list[Step] = []
        substitute((self.args, self.kwargs), Step, found.append)
        return found

    def run(self, values: dict[int, Any]) -> Any:
        if self.is_flat:  # most steps, and several times as fast
            return self.function(*[values[arg.index] if type(arg) is Step else arg for arg in self.args])
        args, kwargs = substitute((self.args, self.kwargs), Step, lambda step: values[step.index])
        return self.function(*args, **kwargs)


class Trace(NamedTuple):
    inputs: list[Step]
    steps: list[Step]

    @property
    def result(self) -> Any:
        return self.steps[-1].args[0]

    def users(self, step: Step) -> list[Step]:
        return [user for user in self.steps if step in user.operands()]


class Program:
    """Steps that are ready to run. Each value is dropped after its last use, as a temporary would be."""

    def __init__(self, steps: Sequence[Step]) -> None:
        last_user = {operand.index: step for step in steps for operand in step.operands()}
        self.schedule = tuple(
            (step, tuple(index for index, user in last_user.items() if user is step)) for step in steps
        )

    def __call__(self, values: dict[int, Any]) -> Any:
        """The value of the last step, given those of the inputs."""
        for step, finished in self.schedule:
            values[step.index] = step.run(values)
            for index in finished:
                del values[index]
        return values[step.index]


def substitute(value: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """`value`, with each `kind` inside it replaced."""
    if issubclass(type(value), kind):  # isinstance would ask a proxy for its __class__
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([substitute(item, kind, replace) for item in value])
    if type(value) is dict:
        return {key: substitute(item, kind, replace) for key, item in value.items()}
    if type(value) is slice:
        return slice(*substitute((value.start, value.stop, value.step), kind, replace))
    return value


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def unpack(items: Any, count: int) -> tuple[Any, ...]:
    items = tuple(items)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def returned(value: Any) -> Any:
    return value


def trace(function: Any, count: int, keywords: Sequence[str] = ()) -> Trace:
    """What `function` does with `count` positional arguments and these keywords. The last step returns."""
    _require_straight(function)
    recorder = _Recorder(count + len(keywords))
    inputs = [_Proxy(recorder, step) for step in recorder.inputs]
    try:
        result = _isolated(function, recorder)(
            *inputs[:count], **dict(zip(keywords, inputs[count:], strict=True))
        )
    except Unproven:
        raise
    except NameError as error:
        raise Unproven(f"it uses {error.name}") from None
    except Exception as error:
        raise Unproven(f"it cannot be traced: {error}") from None
    recorder.record(returned, result)
    return Trace(recorder.inputs, recorder.steps)


def required_parameters(function: Any) -> tuple[str, ...]:
    """The names of the positional parameters that have no default."""
    if not inspect.isfunction(function):
        return ()
    return function.__code__.co_varnames[: function.__code__.co_argcount - len(function.__defaults__ or ())]


def names_in_forward(module: object) -> set[str]:
    """The globals and attributes that a module's forward names, or those of its base classes."""
    bases = type(module).__mro__
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in bases if "forward" in vars(base)]
    return {name for forward in filter(inspect.isfunction, forwards) for name in forward.__code__.co_names}


# What a proxy cannot see happen.
_UNSEEN = {
    **{dis.opname[code]: "it has a branch or a loop" for code in dis.hasjrel},
    **dict.fromkeys(("IS_OP", "CONTAINS_OP"), "it has a condition"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF"), "it assigns to an outer variable"),
    "IMPORT_NAME": "it has an import",
    "MAKE_FUNCTION": "it defines a function",
    "RAISE_VARARGS": "it raises an error",
}


def _require_straight(function: Any) -> None:
    if not isinstance(function, types.FunctionType):
        raise Unproven("it is not a Python function")
    if function.__code__.co_exceptiontable:
        raise Unproven("it has a with or try block")
    for instruction in dis.get_instructions(function):
        if instruction.opname in _UNSEEN:
            raise Unproven(_UNSEEN[instruction.opname])


def _isolated(function: types.FunctionType, recorder: _Recorder) -> types.FunctionType:
    """A copy of `function` that reaches nothing but proxies and immutable defaults."""
    code, outer = function.__code__, inspect.getclosurevars(function)
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if not isinstance(default, int | float | str | None):
            raise Unproven("it has a default that can change")
    variables = {**outer.globals, **outer.nonlocals}
    names = {name: _Proxy(recorder, _Outer(name, value)) for name, value in variables.items()}
    cells = tuple(types.CellType(names[name]) for name in code.co_freevars)
    copy = types.FunctionType(code, names | {"__builtins__": {}}, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Outer(NamedTuple):
    """A global or an enclosed variable, or an attribute of a Python module."""

    name: str
    value: Any


class _Recorder:
    def __init__(self, input_count: int) -> None:
        self.inputs = [Step(index, None, (), {}) for index in range(input_count)]
        self.steps: list[Step] = []
        self.containers: list[Any] = []

    def record(self, function: Any, /, *args: Any, **kwargs: Any) -> _Proxy:
        substitute((*args, *kwargs.values()), list | dict, self._require_unshared)
        args, kwargs = substitute((args, kwargs), _Proxy, _as_argument)
        self.steps.append(Step(len(self.inputs) + len(self.steps), function, args, kwargs))
        return _Proxy(self, self.steps[-1])

    def _require_unshared(self, container: Any) -> None:
        """Each step gets a copy, so one step would miss what another puts in."""
        if any(container is other for other in self.containers):
            raise Unproven("it passes a list or a dict around")
        self.containers.append(container)


class _Proxy:
    """Stands for any value, and records what is done with it."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, recorder: _Recorder, meaning: Step | _Outer) -> None:
        object.__setattr__(self, "parts", (recorder, meaning))

    def __getattribute__(self, name: str) -> _Proxy:
        recorder, meaning = _parts(self)
        if isinstance(meaning, _Outer) and inspect.ismodule(package := meaning.value):
            return _Proxy(recorder, _Outer(f"{package.__name__}.{name}", getattr(package, name)))
        return recorder.record(getattr, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Proxy:
        return _parts(self)[0].record(call, self, *args, **kwargs)

    def __iter__(self) -> Iterator[_Proxy]:
        caller = sys._getframe(1)
        (instruction,) = (i for i in dis.get_instructions(caller.f_code) if i.offset == caller.f_lasti)
        if instruction.opname != "UNPACK_SEQUENCE":
            raise Unproven("it unpacks a sequence of unknown length")
        items: Any = _parts(self)[0].record(unpack, self, instruction.argval)
        return iter([items[index] for index in range(instruction.argval)])

    def __setattr__(self, *_: Any) -> NoReturn:
        raise Unproven("it assigns to an attribute or an element")

    def __bool__(self, *_: Any) -> NoReturn:
        raise Unproven("it turns a value into a condition or text")

    __delattr__ = __setitem__ = __delitem__ = __setattr__
    __repr__ = __format__ = __bool__


def _parts(proxy: _Proxy) -> tuple[_Recorder, Step | _Outer]:
    return object.__getattribute__(proxy, "parts")


def _as_argument(proxy: _Proxy) -> Any:
    """Of outer variables, only functions and what torch and math define count as constant."""
    meaning = _parts(proxy)[1]
    if isinstance(meaning, Step):
        return meaning
    if callable(meaning.value) or meaning.name.startswith(("torch.", "math.")):
        return meaning.value
    raise Unproven(f"it reads the variable {meaning.name}")


def _operator(name: str, order: int = 1) -> Callable[..., _Proxy]:
    function = getattr(operator, f"__{name}__")
    return lambda proxy, *others: _parts(proxy)[0].record(function, *(proxy, *others)[::order])


for _name in ("getitem", "neg", "pos", "invert", "lt", "le", "eq", "ne", "gt", "ge"):
    setattr(_Proxy, f"__{_name}__", _operator(_name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(_Proxy, f"__{_name}__", _operator(_name))
    setattr(_Proxy, f"__r{_name}__", _operator(_name, order=-1))
    setattr(_Proxy, f"__i{_name}__", _operator(f"i{_name}"))
