"""Differentiation: from a graph to the graph of a partial derivative, by the chain rule from the input up.

A function's `partials` gives one item for each operand: a number or value that multiplies the operand's
derivative, a function of that derivative, or None for no dependence.

An exactly zero factor gives zero. So a saturated tanh, or a branch not taken, hides an inf or NaN.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from .graph import Graph
from .values import FUNCTIONS, REAL, Builder, Function, Real, Value, function, known, subgraph, where

MOST_STEPS = 4000


@functools.lru_cache(maxsize=256)
def derivative(graph: Graph, wrt: int, *, guarded: bool = True) -> Graph:
    """The derivative of the one result by input `wrt`. Unless `guarded`, factors multiply plainly."""
    graph, builder = graph.pruned(), Builder()
    values: list[Value] = []
    slopes: list[Real | None] = []  # None where a step does not depend on the input
    for name, detail, *positions in graph.steps:
        operands = [values[k] for k in positions]
        values.append(builder.record(name, detail, *operands))
        if name == "input":
            slopes.append(1.0 if detail[0] == wrt else None)
        elif values[-1].kind == REAL and any(slopes[k] is not None for k in positions):
            slopes.append(_chain(FUNCTIONS[name], detail, operands, [slopes[k] for k in positions], guarded))
        else:
            slopes.append(None)
    slope = slopes[graph.results[0]]
    result = builder.graph(0.0 if slope is None else slope).pruned()
    if len(result.steps) > MOST_STEPS:
        raise ValueError(f"this derivative has over {MOST_STEPS} operations; simplify the formula")
    return result


def _chain(
    outer: Function, detail: Any, operands: list[Value], slopes: list[Real | None], guarded: bool
) -> Real | None:
    if outer.partials is None:
        return None
    partials = outer.partials(*operands) if detail is None else outer.partials(*operands, detail=detail)
    multiply = times if guarded else operator.mul
    terms = [
        partial(operands[0].builder.lift(slope)) if callable(partial) else multiply(partial, slope)
        for partial, slope in zip(partials if type(partials) is tuple else (partials,), slopes, strict=False)
        if partial is not None and slope is not None
    ]
    terms = [term for term in terms if known(term) != 0]
    return functools.reduce(operator.add, terms) if terms else None


def _is_regular(x: Real) -> bool:
    """Whether it is sure to be neither zero nor infinite."""
    if (constant := known(x)) is not None:
        return 1e-37 < abs(constant) < 1e38
    name, detail, *_ = x.builder.steps[x.position]  # type: ignore[union-attr]
    return name == "number" and detail[1]


def times(a: Real, b: Real) -> Real:
    """`product`, with no more work than these factors need."""
    if 0 in (known(a), known(b)):
        return 0.0
    if 1 in (known(a), known(b)):
        return b if known(a) == 1 else a
    return a * b if _is_regular(a) or _is_regular(b) else product(a, b)


@function(lambda a, b: (b, a))
def product(a: Value, b: Value) -> Value:
    """a·b, where either factor being zero gives zero."""
    return where((a == 0) | (b == 0), 0, a * b)


@function(lambda factor, x: (x, factor))
def scaled(factor: Value, x: Value) -> Value:
    """factor·x, where a zero factor gives zero even if x is infinite or NaN."""
    if (constant := known(factor)) is not None:
        return x if constant == 1 else factor * x if constant else factor
    name, _, *positions = factor.builder.steps[factor.position]
    if name == "select":  # a piecewise derivative: where a piece is flat, nothing need be multiplied
        condition, *pieces = (factor.builder.value_at(position) for position in positions)
        if any(known(piece) in (0, 1) for piece in pieces):
            return where(condition, *(scaled(piece, x) for piece in pieces))
    return where(factor == 0, 0, factor * x)


def over(divisor: Value, factor: Real = 1.0) -> Callable[[Value], Real]:
    """The partial derivative factor / divisor. Formed first, it could underflow under a large slope."""
    return lambda slope: times(factor, slope / divisor if _is_regular(divisor) else quotient(slope, divisor))


def _quotient_partials(a: Value, b: Value) -> tuple[Callable[[Value], Real], ...]:
    return over(b), over(b, -quotient(a, b))


@function(_quotient_partials)
def quotient(a: Value, b: Value) -> Value:
    """a / b, where a zero a or an infinite b gives zero."""
    return where((a == 0) | (abs(b) == math.inf), 0, a / b)


def either_side(is_first: Value) -> tuple[Callable[[Value], Value], ...]:
    """The partial derivatives of a choice between two operands."""
    return lambda slope: where(is_first, slope, 0), lambda slope: where(is_first, 0, slope)


@function()
def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def partials_of(graph: Graph, *operands: Value) -> tuple[Callable[[Value], Real], ...]:
    """The partial derivatives of a step that equals `graph`. Each is worked out only if it is needed."""

    def partial(k: int, slope: Value) -> Real:
        return times(slope.builder.inline(derivative(graph, k), operands)[0], slope)

    return tuple(functools.partial(partial, k) for k in range(len(operands)))


subgraph.partials = lambda *operands, detail: partials_of(detail, *operands)

with_partials = Function(
    "with_partials",
    lambda value, *_: value,
    lambda value, *rest: (None, *rest[len(rest) // 2 :]),
)
"""with_partials(value, *inputs, *partials): `value`, with derivatives that were written by hand."""

Function("add", partials=lambda a, b: (1.0, 1.0))
Function("subtract", partials=lambda a, b: (1.0, -1.0))
Function("multiply", partials=lambda a, b: (b, a))
Function("divide", partials=lambda a, b: (over(b), over(b, -(a / b))))
Function("negate", partials=lambda x: -1.0)
Function("absolute", partials=sign)
Function("select", partials=lambda condition, a, b: (None, *either_side(condition)))
