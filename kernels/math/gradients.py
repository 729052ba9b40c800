"""From an elementwise formula to the graphs of its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.derivative import derivative, scaled
from ..graph.graph import Graph
from ..graph.values import CONDITION, REAL, Value, known, trace, where
from .instructions import is_nan, where_rarely

_WORTH_AVOIDING = range(2, 24)
"""Guarded products in a backward pass: fewer cost less than a test, and more would compile slowly twice."""


class Formula(NamedTuple):
    """A function of one element of each input."""

    graph: Graph
    inputs: int
    guarded: bool
    """Whether a zero derivative gives 0 whatever it multiplies. A NaN first input is then passed on,
    unless another input masks it."""
    may_flush: bool
    """Whether subnormal results may become zero. Processors are many times slower at producing them."""
    masks: int = 0
    """If every partial derivative is the same 1, 0 or leak: how many bits hold that."""
    leak: int | None = None
    """Which run-time number the leak is, if it is not 0."""

    def _slope(self, wrt: int, inputs: Sequence[Value], guarded: bool) -> Value:
        return inputs[0].builder.inline(derivative(self.graph, wrt, guarded=guarded), inputs)[0]

    def _can_leave_out_first(self) -> bool:
        """Whether the other inputs may act as a mask on it."""
        sources: list[set[int]] = []
        for name, detail, *operands in self.graph.steps:
            inputs = {detail[0]} if name == "input" else set().union(*(sources[k] for k in operands))
            if inputs - {0} and (name == "subgraph" or (name == "compare" and 0 not in inputs)):
                return True
            sources.append(inputs)
        return False

    def term(self, wrt: int, xs: Sequence[Value], dy: Value | float, guarded: bool) -> Value:
        """dy times one partial derivative."""
        first = xs[0]
        if guarded and self._can_leave_out_first():
            first = where(is_nan(first.builder.inline(self.graph, xs)[0]), first, 0)
        return chain(first, self._slope(wrt, xs, guarded), dy, guarded)

    def partial(self, wrt: int) -> Graph:
        """One partial derivative: what `backward` gives for a dy of ones."""
        return trace(lambda *xs: [self.term(wrt, xs, 1.0, self.guarded)], [REAL] * self.inputs)

    def backward(self) -> Graph:
        """From the inputs and dy to a term of each gradient."""

        def gradients(*values: Value) -> list[Value]:
            *xs, dy = values

            def terms(guarded: bool) -> list[Value]:
                return [self.term(k, xs, dy, guarded) for k in range(self.inputs)]

            careful = terms(self.guarded)
            guards = sum(step[0] == "product" for step in dy.builder.steps)
            if not self.guarded or guards not in _WORTH_AVOIDING:
                return careful
            # Guards change nothing but a NaN, so most elements can do without them.
            plain = terms(guarded=False)
            has_nan = is_nan(sum(plain, start=xs[0]))
            return [where_rarely(has_nan, *pair) for pair in zip(careful, plain, strict=True)]

        return trace(gradients, [REAL] * (self.inputs + 1))

    def forward_with_masks(self) -> Graph:
        """The value, where dy passes, and with two bits where it is blocked. Elsewhere it leaks."""

        def forward(*xs: Value) -> list[Value]:
            (value,), slope = xs[0].builder.inline(self.graph, xs), self._slope(0, xs, self.guarded)
            return [value, (slope == 1) | is_nan(value), slope == 0][: 1 + self.masks]

        return trace(forward, [REAL] * self.inputs)

    def backward_from_masks(self) -> Graph:
        """From dy and the masks to a term of each gradient."""

        def gradients(dy: Value, passes: Value, blocked: Value | None = None) -> list[Value]:
            leaked = 0 if self.leak is None else scaled(dy.builder.given(self.leak), dy)
            return self.inputs * [where(passes, dy, leaked if blocked is None else where(blocked, 0, leaked))]

        return trace(gradients, [REAL] + [CONDITION] * self.masks)


def chain(x: Value, slope: Value, dy: Value | float, guarded: bool) -> Value:
    term = slope if known(dy) == 1 else scaled(slope, dy) if guarded else slope * dy
    return where(is_nan(x), x, term) if guarded else term
