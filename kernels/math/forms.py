"""The ways to use an activation, each as a map from input elements to output elements."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.values import Value, is_nan, scaled, where
from ..spec import Act
from .formula import BuiltIn

Outputs = Sequence[Value]


def _chain(act: Act, x: Value, slope: Value, dy: Value) -> Value:
    return where(is_nan(x), x, scaled(slope, dy)) if act.formula.piecewise else slope * dy


def copy(x: Value) -> Outputs:
    return (x,)


def forward(act: Act, x: Value) -> Outputs:
    return act(x)[:1]


def backward(act: Act, x: Value, dy: Value) -> Outputs:
    return (_chain(act, x, act(x)[1], dy),)


def backward_from_output(act: Act, y: Value, dy: Value) -> Outputs:
    assert isinstance(act.formula, BuiltIn)
    return (_chain(act, y, act.formula.from_output(y, **act.params), dy),)


def biased(act: Act, x: Value, bias: Value) -> Outputs:
    return forward(act, x + bias)


def biased_backward(act: Act, x: Value, bias: Value, dy: Value) -> Outputs:
    """dx, and the same again as the terms of dbias."""
    return 2 * tuple(backward(act, x + bias, dy))


def gated(act: Act, gate: Value, up: Value) -> Outputs:
    return (act(gate)[0] * up,)


def gated_backward(act: Act, gate: Value, up: Value, dy: Value) -> Outputs:
    value, slope = act(gate)
    return _chain(act, gate, slope, dy * up), value * dy


def prelu(x: Value, weight: Value) -> Outputs:
    return (where(x <= 0, scaled(weight, x), x),)


def prelu_backward(x: Value, weight: Value, dy: Value) -> Outputs:
    return where(x <= 0, scaled(weight, dy), where(is_nan(x), x, dy)), where(x > 0, 0, x * dy)


# The ReLU family's derivative as masks: where dy passes, and where it is blocked. Elsewhere it leaks.
# A kernel stores the second mask only if it is given an array for it.


def forward_masks(act: Act, x: Value) -> Outputs:
    value, slope = act(x)
    return value, (slope == 1) | is_nan(x), slope == 0


def biased_masks(act: Act, x: Value, bias: Value) -> Outputs:
    return forward_masks(act, x + bias)


def masks_backward(act: Act, dy: Value, passes: Value, blocked: Value | None = None) -> Outputs:
    """dx, and the same again as the terms of dbias if there is one."""
    leaked = scaled(dy.target.lift(act.params.get("negative_slope", 0.0)), dy)
    return 2 * (where(passes, dy, leaked if blocked is None else where(blocked, 0, leaked)),)
