"""Checks on the values of parameters. Each takes the name and the value, and returns the value to keep."""

from __future__ import annotations

import inspect
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuact.kernels.graph.values import Value, refuse
from gpuact.kernels.specs import BFLOAT16

REQUIRED = inspect.Parameter.empty

_LARGEST = float(np.finfo(np.float32).max)

Check = Callable[[str, Any], Any]


class Parameter(NamedTuple):
    check: Check
    default: Any = REQUIRED


def is_array(value: Any) -> bool:
    """Whether a formula has worked this value out from its arrays, so that it needs a gradient."""
    return isinstance(value, Value) and bool(value.builder.graph(value).pruned().inputs)


def limit(name: str, value: Any) -> Any:
    """A float. Inside a user's formula it may be one of that formula's own values."""
    if isinstance(value, Value):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, BFLOAT16.type)):
        advice = ", or make it an array of a formula with @gpuact.activation" * hasattr(value, "shape")
        raise TypeError(f"{name} is a {type(value).__name__}; pass a real number{advice}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float; pass a smaller number")
    if math.isnan(value):
        raise ValueError(f"{name} is NaN; pass a number")
    return float(value)


def number(name: str, value: Any) -> Any:
    value = limit(name, value)
    if isinstance(value, float) and abs(value) > _LARGEST:
        raise ValueError(f"{name} is {value}; pass a number that is finite in float32")
    return value


def within(low: float, high: float, words: str) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, Value):
            refuse(f"one of its own values as {name}", "it may only call elementwise ops")
        if not low <= (value := number(name, value)) <= high:
            raise ValueError(f"{name} is {value}; pass a number {words}")
        return value

    return check


positive = within(1e-30, 1e30, "that is positive, from 1e-30 to 1e30")


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def choice(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not (isinstance(value, str) and value in choices):
            raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")
        return str(value)

    return check


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a {type(value).__name__}; pass one integer")
    if abs(int(value)) >= 2**63 - 1:
        raise ValueError(f"{name} is {value}; pass an integer that fits in 64 bits")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is a {type(value).__name__}; pass True or False")
    return bool(value)


AXIS = Parameter(integer, -1)
