"""Checks on the values of parameters."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from gpuact.kernels.spec import BFLOAT16
from gpuact.tracing import Traced

_LARGEST = float(np.finfo(np.float32).max)


def require_known(op: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            advice = f"it takes {', '.join(known)}" if known else "it takes none"
            raise TypeError(f"{op} has no parameter {name!r}; {advice}")


def number(name: str, value: Any, *, may_be_infinite: bool = False) -> Any:
    """`value` as a float. Inside a user's formula it may be one of that formula's own parameters."""
    if isinstance(value, Traced):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, BFLOAT16.type)):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a real number")
    if math.isnan(value):
        raise ValueError(f"{name} is NaN; pass a number")
    if abs(float(value)) > _LARGEST and not may_be_infinite:
        raise ValueError(f"{name} is {value}; pass a number that is finite in float32")
    return float(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return str(value)


def axis(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"axis is a {type(value).__name__}; pass one integer")
    return int(value)
