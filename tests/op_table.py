"""One row for each elementwise op and for a few other parameter sets. The generic tests do the rest."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy import inf

import gpuact as ga
from tests import definitions as define
from tests.arrays import compute_type


@dataclass(frozen=True, eq=False)
class Row:
    definition: Callable
    limits: tuple  # f(−inf), f(inf)
    slope_limits: tuple  # f′(−inf), f′(inf)
    kinks: dict = field(default_factory=dict)  # x: the gradient there
    bound: dict = field(default_factory=dict)

    @property
    def name(self):
        return self.definition.__name__

    @property
    def op(self):
        return getattr(ga, self.name).bind(**self.bound)

    @property
    def params(self):
        _, *parameters = inspect.signature(self.definition).parameters.values()
        return {parameter.name: parameter.default for parameter in parameters} | self.bound

    def evaluate(self, x, dtype=np.float64):
        """(value, slope) in x's precision, with parameters rounded as they are for arrays of `dtype`."""
        rounded = {
            name: float(compute_type(dtype)(value)) if isinstance(value, float) else value
            for name, value in self.params.items()
        }
        with np.errstate(all="ignore"):
            return self.definition(x, **rounded)

    def __str__(self):
        return "-".join([self.name, *(f"{name}={value}" for name, value in self.bound.items())])


SELU_SLOPE = 1.0507009873554805
SELU_DEPTH = 1.7580993408473766

ROWS = [
    Row(define.relu, (0, inf), (0, 1), {0: 0}),
    Row(define.relu, (0, 5.3), (0, 0), {0: 0, 5.3: 0}, {"max_value": 5.3}),
    Row(define.relu, (0, inf), (0, 1), {0.1: 1}, {"threshold": 0.1}),
    Row(define.relu, (-inf, inf), (0.3, 1), {-1.5: 1}, {"threshold": -1.5, "negative_slope": 0.3}),
    Row(define.relu, (-inf, 0), (0.25, 0), {0: 0}, {"max_value": 0.0, "negative_slope": 0.25}),
    Row(define.relu, (2, 2), (0, 0), {-4: 0, 0: 1, 2: 0}, {"max_value": 2.0, "negative_slope": -0.5}),
    Row(define.leaky_relu, (-inf, inf), (0.01, 1), {0: 1}),
    Row(define.leaky_relu, (0, inf), (0, 1), {0: 0}, {"negative_slope": 0.0}),
    Row(define.relu6, (0, 6), (0, 0), {0: 0, 6: 0}),
    Row(define.thresholded_relu, (0, inf), (0, 1), {0: 0}),
    Row(define.thresholded_relu, (0, inf), (0, 1), {1: 0}, {"cutoff": 1.0}),
    Row(define.thresholded_relu, (0, inf), (0, 1), {-0.7: 0}, {"cutoff": -0.7}),
    Row(define.gelu, (0, inf), (0, 1)),
    Row(define.gelu, (0, inf), (0, 1), bound={"approximate": "tanh"}),
    Row(define.gelu, (0, inf), (0, 1), bound={"approximate": "sigmoid"}),
    Row(define.silu, (0, inf), (0, 1)),
    Row(define.silu, (-inf, 0), (1, 0), bound={"beta": -2.7}),
    Row(define.silu, (-inf, inf), (0.5, 0.5), bound={"beta": 0.0}),
    Row(define.sigmoid, (0, 1), (0, 0)),
    Row(define.log_sigmoid, (-inf, 0), (1, 0)),
    Row(define.tanh, (-1, 1), (0, 0)),
    Row(define.softsign, (-1, 1), (0, 0)),
    Row(define.mish, (0, inf), (0, 1)),
    Row(define.identity, (-inf, inf), (1, 1)),
    Row(define.softplus, (0, inf), (0, 1)),
    Row(define.softplus, (0, inf), (0, 1), bound={"beta": 3.3}),
    Row(define.softplus, (-inf, 0), (1, 0), bound={"beta": -0.07}),
    Row(define.elu, (-1, inf), (0, 1), {0: 1}),
    Row(define.elu, (-0.3, inf), (0, 1), {0: 0.3}, {"alpha": 0.3}),
    Row(define.celu, (-1, inf), (0, 1), {0: 1}),
    Row(define.celu, (-0.3, inf), (0, 1), {0: 1}, {"alpha": 0.3}),
    Row(define.celu, (-inf, inf), (inf, 1), {0: 1}, {"alpha": -2.0}),
    Row(define.selu, (-SELU_DEPTH, inf), (0, SELU_SLOPE), {0: SELU_DEPTH}),
    Row(define.hardsigmoid, (0, 1), (0, 0), {-3: 0, 3: 0}),
    Row(define.hardsigmoid, (0, 1), (0, 0), {-1.25: 0, 3.75: 0}, {"slope": 0.2, "offset": 0.25}),
    Row(define.hardswish, (0, inf), (0, 1), {-3: 0, 3: 1}),
    Row(define.hardtanh, (-1, 1), (0, 0), {-1: 0, 1: 0}),
    Row(define.hardtanh, (0.1, 2.5), (0, 0), {0.1: 0, 2.5: 0}, {"min_value": 0.1, "max_value": 2.5}),
    Row(define.hardshrink, (-inf, inf), (1, 1), {-0.5: 0, 0.5: 0}),
    Row(define.hardshrink, (-inf, inf), (1, 1), {-1.3: 0, 1.3: 0}, {"lambd": 1.3}),
    Row(define.softshrink, (-inf, inf), (1, 1), {-0.5: 0, 0.5: 0}),
    Row(define.softshrink, (-inf, inf), (1, 1), {-1.3: 0, 1.3: 0}, {"lambd": 1.3}),
    Row(define.squared_relu, (0, inf), (0, inf), {0: 0}),
    Row(define.cube, (-inf, inf), (inf, inf)),
    Row(define.rectified_tanh, (0, 1), (0, 0), {0: 0}),
    Row(define.rational_tanh, (-1.7159, 1.7159), (0, 0)),
]

PUBLIC_OPS = [name for name in dir(ga) if isinstance(getattr(ga, name), ga.Op)]

each_row = pytest.mark.parametrize("row", ROWS, ids=str)


def row_of(op):
    return next(row for row in ROWS if row.op == op)
