"""The values that formulas compute with. A formula runs once, and each operation adds a step to a graph.

Operators follow NumPy's rules, so built-in formulas and users' formulas are written on the same class.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import ml_dtypes
import numpy as np

from .graph import Graph, Step, needed

REAL, CONDITION, INTEGER = "real", "condition", "integer"

CONDITIONS = ("compare", "both", "either", "invert", "truth")
"""The steps that give one."""

_KINDS = dict.fromkeys(CONDITIONS, CONDITION) | {"integer": INTEGER}
MOST_OPERATIONS = 500
"""In a user's formula."""

_COMPILED_IN = {0.0, 0.5, 1.0, 2.0, math.inf}
"""The magnitudes that stay constants even in a user's formula, because they simplify its kernel."""


class Machine(NamedTuple):
    """What a function may ask of the kernel that it is being expanded for."""

    bits: int
    """Of the computation."""
    stored_bits: int
    """Of the narrowest float array."""
    may_flush: bool
    coarse: bool = False
    """Whether the hardware has approximate instructions that are accurate enough."""
    has_tables: bool = False
    """Whether one instruction picks each lane's entry from a table of 32."""
    has_exact_ldexp: bool = False
    """Whether `ldexp` is right even where 2ⁿ is not a normal number."""

    @property
    def info(self) -> np.finfo:
        return np.finfo(f"float{self.bits}")


@dataclasses.dataclass(eq=False)
class Function:
    """A named step. It stays whole until the machine is known, so it is differentiated as a whole."""

    name: str
    body: Callable[..., Value] | None = None
    """None for an instruction of the targets."""
    partials: Callable[..., Any] | None = None
    """From the operands to the partial derivative for each: see `derivative`."""

    def __post_init__(self) -> None:
        assert self.name not in FUNCTIONS, f"two functions are named {self.name}"
        FUNCTIONS[self.name] = self

    def __call__(self, *operands: Real, detail: Any = None) -> Value:
        builder = builder_of(*operands)
        return builder.record(self.name, detail, *map(builder.real, operands))


FUNCTIONS: dict[str, Function] = {}

UFUNCS: dict[str, Callable[..., Value]] = {}
"""What a formula may call, by its name in NumPy or scipy.special. `math.vocabulary` completes it."""


def function(partials: Callable[..., Any] | None = None) -> Callable[[Callable[..., Value]], Function]:
    return lambda body: Function(body.__name__, body, partials)


class Builder:
    """A graph in the making. Equal steps are kept once.

    With a `machine`, functions expand into its instructions. With a list for `numbers`, constants go there,
    to be given at run time, so that a new value compiles nothing.
    """

    __slots__ = ("_hoisted", "_positions", "machine", "numbers", "steps")

    def __init__(self, machine: Machine | None = None, numbers: list[float] | None = None) -> None:
        self.machine, self.numbers = machine, numbers
        self.steps: list[Step] = []
        self._positions: dict[Step, Value] = {}
        self._hoisted: dict[float, Value] = {}

    def record(self, name: str, detail: Any, *operands: Value) -> Value:
        step = (name, detail, *[operand.position for operand in operands])
        if (value := self._positions.get(step)) is None:
            if self.machine and name in FUNCTIONS and (body := FUNCTIONS[name].body):
                value = self.lift(body(*operands) if detail is None else body(*operands, detail=detail))
            else:
                kind = operands[1].kind if name == "select" else _KINDS.get(name, REAL)
                value = Value(self, len(self.steps), detail[1] if name == "input" else kind)
                self.steps.append(step)
                if value.position == MOST_OPERATIONS and self.numbers is not None:
                    raise ValueError(f"this formula has over {MOST_OPERATIONS} operations; simplify it")
            self._positions[step] = value
        return value

    def value_at(self, position: int) -> Value:
        return self._positions[self.steps[position]]

    def input(self, k: int, kind: str = REAL) -> Value:
        return self.record("input", (k, kind))

    def number(self, x: float, is_regular: bool = False) -> Value:
        assert self.numbers is not None
        self.numbers.append(x)
        return self.given(len(self.numbers) - 1, is_regular)

    def given(self, k: int, is_regular: bool = False) -> Value:
        """The run-time number at that place."""
        return self.record("number", (k, is_regular))

    def constant(self, x: float) -> Value:
        return self.record("constant", x.hex())

    def lift(self, x: Any) -> Value:
        if type(x) is Value:
            if x.builder is not self:
                refuse("a value from another formula", "pass it in as a parameter")
            return x
        if type(x) not in (float, int):
            x = scalar(x)
            if type(x) is bool:
                return self.record("truth", x)
        x = float(x)
        if self.numbers is None or abs(x) in _COMPILED_IN or x != x:
            return self.constant(x)
        if x not in self._hoisted:
            self._hoisted[x] = self.number(x, is_regular=1e-37 < abs(x) < 1e38)
        return self._hoisted[x]

    def real(self, x: Any) -> Value:
        """As in NumPy, a condition counts as 1 or 0."""
        x = self.lift(x)
        return where(x, 1, 0) if x.kind == CONDITION else x

    def alike(self, a: Any, b: Any) -> tuple[Value, Value]:
        """Two values of one kind."""
        if (type(a) is Value and a.kind == INTEGER) or (type(b) is Value and b.kind == INTEGER):
            return tuple(x if type(x) is Value else self.record("integer", x) for x in (a, b))  # type: ignore[return-value]
        a, b = self.lift(a), self.lift(b)
        return (a, b) if a.kind == b.kind else (self.real(a), self.real(b))

    def inline(
        self, graph: Graph, inputs: Sequence[Value] | None = None, known: Mapping[int, Value] | None = None
    ) -> list[Value]:
        """The results of `graph` on these inputs, or on our own. The steps in `known` are replaced."""
        values = dict(known or {})
        for position in needed(graph.steps, graph.results, values):
            name, detail, *operands = graph.steps[position]
            is_given = name == "input" and inputs is not None
            values[position] = (
                inputs[detail[0]] if is_given else self.record(name, detail, *(values[k] for k in operands))  # type: ignore[index]
            )
        return [values[position] for position in graph.results]

    def graph(self, *results: Any) -> Graph:
        positions = tuple([self.lift(result).position for result in results])
        return Graph(tuple(self.steps), positions)


def trace(formula: Callable[..., Sequence[Real]], kinds: Sequence[str]) -> Graph:
    """The graph of a function from inputs of these kinds to several results."""
    builder = Builder()
    return builder.graph(*formula(*(builder.input(k, kind) for k, kind in enumerate(kinds)))).pruned()


def builder_of(*operands: Any) -> Builder:
    for operand in operands:
        if type(operand) is Value:
            return operand.builder
    raise AssertionError("no operand is a Value")


def scalar(x: Any) -> float | bool:
    """A constant in a formula, as one of Python's own types."""
    if isinstance(x, (np.ndarray, np.generic)) and x.ndim == 0:
        x = float(x) if x.dtype == ml_dtypes.bfloat16 else x.item()
    if not isinstance(x, numbers.Real):
        refuse(f"a {type(x).__name__} as a number", "constants and the result must be real numbers")
    return x if isinstance(x, bool) else float(x)


def refuse(what: str, advice: str | None = None) -> NoReturn:
    vocabulary = ", ".join(sorted({*UFUNCS, "clip", "where"} - _OPERATORS))
    allowed = (
        f"use arithmetic, comparisons, &, |, ~, gpuact's activations, and NumPy's or SciPy's {vocabulary}"
    )
    raise TypeError(f"an activation's formula cannot use {what}; {advice or allowed}")


def _arithmetic(name: str, on_conditions: str | None = None) -> Callable[[Any, Any], Value]:
    def operator(a: Any, b: Any) -> Value:
        builder = builder_of(a, b)
        a, b = builder.lift(a), builder.lift(b)
        if a.kind == b.kind == REAL:
            return builder.record(name, None, a, b)
        if a.kind != b.kind or name == "divide":
            return builder.record(name, None, builder.real(a), builder.real(b))
        # NumPy's booleans add as "or", Python's as numbers, and only an array makes it NumPy's turn.
        steps = needed(builder.steps, (a.position, b.position))
        if on_conditions is None or all(builder.steps[k][0] != "input" for k in steps):
            refuse(f"'{name}' on two conditions", "write np.where(condition, 1.0, 0.0) for a number")
        return builder.record(on_conditions, None, a, b)

    return operator


def _comparison(relation: str) -> Callable[[Any, Any], Value]:
    def operator(a: Any, b: Any) -> Value:
        builder = builder_of(a, b)
        return builder.record("compare", relation, *map(builder.real, builder.alike(a, b)))

    return operator


def _logic(name: str) -> Callable[..., Value]:
    def operator(*operands: Any) -> Value:
        builder = builder_of(*operands)
        conditions = [builder.lift(operand) for operand in operands]
        if any(condition.kind != CONDITION for condition in conditions):
            refuse("&, | or ~ on a number", "compare it first, in brackets: (x > 0) & (x < 1)")
        return builder.record(name, None, *conditions)

    return operator


def _negative(x: Value) -> Value:
    if x.kind == CONDITION:
        refuse("- on a condition", "write ~ for its opposite")
    return x.builder.record("negate", None, x)


UFUNCS.update(
    add=_arithmetic("add", "either"),
    subtract=_arithmetic("subtract"),
    multiply=_arithmetic("multiply", "both"),
    divide=_arithmetic("divide"),
    less=_comparison("<"),
    less_equal=_comparison("<="),
    greater=_comparison(">"),
    greater_equal=_comparison(">="),
    equal=_comparison("=="),
    not_equal=lambda a, b: ~UFUNCS["equal"](a, b),
    bitwise_and=_logic("both"),
    bitwise_or=_logic("either"),
    invert=_logic("invert"),
    negative=_negative,
    positive=lambda x: x,
    absolute=lambda x: x if x.kind == CONDITION else x.builder.record("absolute", None, x),
)
_OPERATORS = {*UFUNCS, "power", "floor_divide", "remainder"} - {"absolute"}

Binary = Callable[["Value", "Real"], "Value"]


def _operators(name: str) -> tuple[Binary, Binary]:
    return UFUNCS.get(name) or (lambda a, b: UFUNCS[name](a, b)), lambda a, b: UFUNCS[name](b, a)


class Value:
    """One element of an array, a parameter, or something computed from them."""

    __slots__ = ("builder", "kind", "position")

    def __init__(self, builder: Builder, position: int, kind: str) -> None:
        self.builder, self.position, self.kind = builder, position, kind

    @property
    def machine(self) -> Machine:
        assert self.builder.machine, "only the body of a Function may ask"
        return self.builder.machine

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(
        UFUNCS.__getitem__, ("negative", "positive", "absolute", "invert")
    )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Value:
        if ufunc.__name__ not in UFUNCS:
            refuse(f"the ufunc {ufunc.__name__}")
        if method != "__call__" or options:
            refuse(f"methods or options of np.{ufunc.__name__}", "call it plainly")
        return UFUNCS[ufunc.__name__](*operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Value:
        if function is np.where and len(operands) == 3:
            return where(*operands)
        if function is np.clip:
            return _numpy_clip(*operands, **{k.removeprefix("a_"): value for k, value in options.items()})
        refuse(f"np.{function.__name__}")

    def __bool__(self) -> NoReturn:
        refuse(
            "if, and, or, not, min or max on x or a numeric parameter",
            "write np.where(x > 0, a, b), with &, | and ~, or np.minimum and np.maximum",
        )

    def __float__(self) -> NoReturn:
        refuse("float(), int() or the math module", "write np.exp(x), not math.exp(x)")

    __int__ = __index__ = __float__

    def __xor__(self, *_: Any) -> NoReturn:
        refuse("^, <<, >>, @, divmod or round")

    __rxor__ = __lshift__ = __rshift__ = __matmul__ = __divmod__ = __round__ = __xor__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse("x as a whole array: it sees one element at a time")

    __getitem__ = __setitem__ = __iter__ = __len__ = __array__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f".{name}")


Real: TypeAlias = Value | float


def _numpy_clip(a: Any, min: Any = None, max: Any = None) -> Value:
    floored = a if min is None else np.maximum(a, min)
    return floored if max is None else np.minimum(floored, max)


def where(condition: Any, a: Any, b: Any) -> Value:
    builder = builder_of(condition, a, b)
    condition = builder.lift(condition)
    condition = condition if condition.kind == CONDITION else condition != 0
    return builder.record("select", None, condition, *builder.alike(a, b))


def known(x: Real) -> float | None:
    """The value of a constant that is compiled in."""
    if not isinstance(x, Value):
        return x
    name, detail, *_ = x.builder.steps[x.position]
    return float.fromhex(detail) if name == "constant" else None


subgraph = Function("subgraph", lambda *xs, detail: xs[0].builder.inline(detail, xs)[0])
"""A graph with one result, as one step."""
