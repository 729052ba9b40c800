"""The ops with several inputs: float64 references that return (y, pullback), and awkward shapes for each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import gpuact as ga
from tests.arrays import normals
from tests.op_table import row_of


def spread(vector, x, axis):
    """`vector` shaped to broadcast against x, and the function that sums a gradient back to it."""
    if vector.shape == x.shape:
        return vector, lambda terms: terms
    others = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
    if vector.size == 1:
        return vector.item(), lambda terms: terms.sum().reshape(vector.shape)
    return np.expand_dims(vector, others), lambda terms: terms.sum(axis=others)


def bias_act(x, bias, *, activation, axis=-1):
    bias, gather = spread(bias, x, axis)
    y, slope = row_of(activation).evaluate(x + bias)
    return y, lambda dy: (dy * slope, gather(dy * slope))


def prelu(x, weight, *, axis=-1):
    weight, gather = spread(weight, x, axis)
    slope = np.where(x > 0, 1, weight)
    return slope * x, lambda dy: (dy * slope, gather(dy * np.minimum(x, 0)))


def gated(gate, up, *, activation):
    value, slope = row_of(activation).evaluate(gate)
    return value * up, lambda dy: (dy * up * slope, dy * value)


def glu(x, *, axis=-1):
    up, gate = np.split(x, 2, axis)
    y, pullback = gated(gate, up, activation=ga.sigmoid)
    return y, lambda dy: (np.concatenate(pullback(dy)[::-1], axis),)


def dense(x, w, b, *, activation):
    y, bias_pullback = bias_act(x @ w, b, activation=activation)

    def pullback(dy):
        dz, db = bias_pullback(dy)
        batch = list(range(x.ndim - 1))
        return dz @ w.T, np.tensordot(x, dz, (batch, batch)), db

    return y, pullback


@dataclass(frozen=True)
class Case:
    reference: Callable
    shapes: tuple
    params: dict

    @property
    def op(self):
        return getattr(ga, self.reference.__name__).bind(**self.params)

    def inputs(self, dtype):
        return normals(*self.shapes, dtype=dtype)

    def __str__(self):
        return "-".join(map(str, [self.reference.__name__, *self.shapes, *self.params.values()]))


def case(reference, *shapes, **params):
    return Case(reference, shapes, params)


SHAPES_AND_AXES = [
    ((5, 1), -1),
    ((5, 3), -1),
    ((7, 771), -1),
    ((771,), 0),
    ((2, 3, 64), -1),
    ((300, 260), -1),
    ((2, 3, 5, 7), 1),
    ((2, 771, 3), -2),
    ((3, 130), 0),
    ((0, 3), -1),
    ((2, 3, 0), 1),
    ((4, 0), -1),
]

CASES = [
    *(case(bias_act, s, (s[axis],), activation=ga.gelu, axis=axis) for s, axis in SHAPES_AND_AXES),
    *(case(bias_act, s, (s[axis],), activation=ga.relu, axis=axis) for s, axis in SHAPES_AND_AXES),
    *(case(prelu, s, (s[axis],), axis=axis) for s, axis in SHAPES_AND_AXES),
    *(case(prelu, (7, 33), weight) for weight in [(), (1,), (7, 33)]),
    *(case(gated, s, s, activation=ga.silu) for s in [(), (5, 1), (5, 3), (7, 771), (0, 3)]),
    case(gated, (7, 33), (7, 33), activation=ga.gelu.bind(approximate="tanh")),
    case(gated, (7, 33), (7, 33), activation=ga.elu.bind(alpha=0.3)),
    *(case(glu, s) for s in [(2,), (5, 6), (3, 1542), (0, 4)]),
    *(case(glu, (4, 6, 5), axis=axis) for axis in (0, 1)),
    *(
        case(dense, x, (x[-1], width), (width,), activation=activation)
        for x, width in [((5, 3), 771), ((2, 4, 9), 3), ((7,), 5), ((5, 1), 1), ((0, 3), 4), ((3, 0), 4)]
        for activation in (ga.gelu, ga.relu)
    ),
]
