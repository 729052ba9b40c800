"""Records what a user's NumPy formula does to its argument."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gpuact.kernels.graph.tape import RULES, Step

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_LOGIC = {"bitwise_and", "bitwise_or", "invert"}
_LONGEST_PRODUCT = 64

_ALLOWED = (
    "use arithmetic, comparisons, &, |, ~, gpuact's activations (such as sigmoid and gelu), and NumPy's "
    "exp, expm1, log, log1p, tanh, sqrt, square, abs, sin, cos, minimum, maximum, clip and where"
)


def _operators(name: str) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    return lambda a, *b: a.record(name, a, *b), lambda a, b: a.record(name, b, a)


def _refuse(what: str, advice: str = _ALLOWED) -> NoReturn:
    raise TypeError(f"an activation's formula cannot use {what}; {advice}")


class Traced:
    """Stands for x, a parameter, or something computed from them."""

    __slots__ = ("is_condition", "position", "steps", "varies")

    def __init__(self, steps: list[Step], step: Step, varies: bool = False) -> None:
        self.steps, self.position, self.varies = steps, len(steps), varies
        self.is_condition = step[0] in _COMPARISONS or step[0] in _LOGIC
        steps.append(step)

    def record(self, name: str, *operands: Any) -> Traced:
        if name == "power" and not isinstance(operands[1], Traced):
            return self._power(self.number(operands[0]), _real(operands[1]))
        if name == "add" and all(isinstance(x, Traced) and x.is_condition for x in operands):
            name = "bitwise_or"  # as NumPy adds booleans
        conditions = len(operands) if name in _LOGIC else int(name == "where")
        traced = [(self._condition if k < conditions else self.number)(x) for k, x in enumerate(operands)]
        return Traced(self.steps, (name, *[x.position for x in traced]), any(x.varies for x in traced))

    def number(self, x: Any) -> Traced:
        """`x` as a number on this tape. As in NumPy, a condition counts as 1 or 0."""
        if not isinstance(x, Traced):
            return Traced(self.steps, ("constant", _real(x).hex()))
        if x.steps is not self.steps:
            _refuse("a value from another formula", "pass it in as a parameter")
        return self.record("where", x, 1, 0) if x.is_condition else x

    def _condition(self, x: Any) -> Traced:
        return x if isinstance(x, Traced) and x.is_condition else self.record("not_equal", x, 0)

    def _power(self, base: Traced, exponent: float) -> Traced:
        if exponent == 0.5:
            return self.record("sqrt", base)
        if not exponent.is_integer() or abs(exponent) > _LONGEST_PRODUCT:
            return self.record("power", base, self.number(exponent))
        if exponent < 0:
            return 1 / self._power(base, -exponent)
        if exponent < 2:
            return base if exponent else self.number(1)
        even = self.record("square", self._power(base, exponent // 2))
        return even * base if exponent % 2 else even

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
    __neg__, __pos__ = _operators("negative")[0], _operators("positive")[0]
    __abs__, __invert__ = _operators("absolute")[0], _operators("invert")[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Traced:
        if ufunc.__name__ not in RULES:
            _refuse(f"the ufunc {ufunc.__name__}")
        if method != "__call__" or options:
            _refuse(f"methods or options of np.{ufunc.__name__}", "call it plainly")
        return self.record(ufunc.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Traced:
        if function is np.where and len(operands) == 3:
            return self.record("where", *operands)
        if function is np.clip:
            return _clip(*operands, **{name.removeprefix("a_"): value for name, value in options.items()})
        _refuse(f"np.{function.__name__}")

    def __bool__(self) -> NoReturn:
        _refuse(
            "if, and, or, not, min or max on x or a numeric parameter",
            "write np.where(x > 0, a, b), with &, | and ~, or np.minimum and np.maximum",
        )

    def __float__(self) -> NoReturn:
        _refuse("float(), int() or the math module", "write np.exp(x), not math.exp(x)")

    __int__ = __index__ = __float__

    def __xor__(self, *_: Any) -> NoReturn:
        _refuse("^, <<, >>, @, divmod or round")

    __rxor__ = __lshift__ = __rshift__ = __matmul__ = __divmod__ = __round__ = __xor__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("x as a whole array: it sees one element at a time")

    __getitem__ = __setitem__ = __iter__ = __len__ = __array__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f".{name}")


def _real(x: Any) -> float:
    if isinstance(x, (numbers.Real, np.bool_)) or (isinstance(x, np.ndarray) and x.ndim == 0):
        return float(x)
    _refuse(f"a {type(x).__name__} as a number", "constants and the result must be real numbers")


def _clip(a: Any, min: Any = None, max: Any = None) -> Traced:
    floored = a if min is None else np.maximum(a, min)
    return floored if max is None else np.minimum(floored, max)


def apply(op: Any, method: str, inputs: tuple[Any, ...], out: Any) -> Traced:
    """The adapter for a formula that calls one of gpuact's ops."""
    if method != "__call__" or out is not None or not hasattr(op, "_formula_and_arguments"):
        _refuse(f"{op} in this way", "it may only call an elementwise activation, without out=")
    x = inputs[0].number(inputs[0])
    formula, arguments = op._formula_and_arguments()
    run_time = {
        name: x.number(value) for name, value in arguments.items() if isinstance(value, (float, Traced))
    }
    if any(value.varies for value in run_time.values()):
        _refuse(f"a parameter of {op.name} that depends on x", "write that activation out")
    choices = tuple((name, value) for name, value in arguments.items() if name not in run_time)
    positions = tuple((name, value.position) for name, value in run_time.items())
    return Traced(x.steps, ("call", formula, choices, positions, x.position), x.varies)
