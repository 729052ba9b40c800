"""What torch's functions compute, and which of gpuact's ops computes the same."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import gpuact as ga
from gpuact.nn.algebra import Expression, X
from gpuact.nn.tracing import Unproven


@ga.activation
def leaky_relu(x: Any, *, negative_slope: float = 0.01) -> Any:
    """With torch's gradient at 0, which is the slope."""
    return np.where(x > 0, x, negative_slope * x)


@ga.activation
def softplus(x: Any, *, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """With torch's threshold, above which it is x."""
    return np.where(beta * x > threshold, x, ga.softplus(x, beta=beta))


def _op(op: ga.Op, *names: str) -> Callable[..., Expression]:
    """A function of torch's that is `op`, given the names of its arguments after the first."""

    def apply(input: Expression, *args: Any, **kwargs: Any) -> Expression:
        params = dict(zip(names, args, strict=False)) | kwargs
        if params.pop("inplace", False):
            raise Unproven("it works in place")
        return input.through(op.bind(**{_OUR_NAMES.get(name, name): params[name] for name in params}))

    return apply


_OUR_NAMES = {"min_val": "min_value", "max_val": "max_value", "dim": "axis"}


def _clamp(input: Expression, min: Any = None, max: Any = None) -> Expression:
    return input.through(("clamp", min, max))


_ACTIVATIONS = {
    F.celu: _op(ga.celu, "alpha", "inplace"),
    F.elu: _op(ga.elu, "alpha", "inplace"),
    F.gelu: _op(ga.gelu),
    F.glu: _op(ga.glu, "dim"),
    F.hardshrink: _op(ga.hardshrink, "lambd"),
    F.hardsigmoid: _op(ga.hardsigmoid, "inplace"),
    F.hardswish: _op(ga.hardswish, "inplace"),
    F.hardtanh: _op(ga.hardtanh, "min_val", "max_val", "inplace"),
    F.leaky_relu: _op(leaky_relu, "negative_slope", "inplace"),
    F.logsigmoid: _op(ga.log_sigmoid),
    F.mish: _op(ga.mish, "inplace"),
    F.relu6: _op(ga.relu6, "inplace"),
    F.selu: _op(ga.selu, "inplace"),
    F.silu: _op(ga.silu, "inplace"),
    F.softplus: _op(softplus, "beta", "threshold"),
    F.softshrink: _op(ga.softshrink, "lambd"),
    F.softsign: _op(ga.softsign),
    **dict.fromkeys((F.relu, torch.relu), _op(ga.relu, "inplace")),
    **dict.fromkeys((F.sigmoid, torch.sigmoid), _op(ga.sigmoid)),
    **dict.fromkeys((F.tanh, torch.tanh), _op(ga.tanh)),
    torch.erf: lambda input: input.through("erf"),
}

NAMES = {function.__name__ for function in _ACTIVATIONS} | {"logsigmoid", "prelu", "rrelu"}

FUNCTIONS: dict[Any, Callable[..., Expression]] = {
    **_ACTIVATIONS,
    **dict.fromkeys((torch.clamp, torch.clip), _clamp),
    torch.sqrt: lambda input: input**0.5,
    torch.square: lambda input: input**2,
    torch.add: operator.add,
    torch.sub: operator.sub,
    torch.mul: operator.mul,
    torch.div: operator.truediv,
    torch.pow: operator.pow,
}

ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg)

# CUDA's autocast runs these in float32.
WIDENING = (F.softplus, torch.pow, torch.square, operator.pow)

# torch keeps the output of these for backward, and so does the next layer. gpuact would keep more.
KEEP_THEIR_OUTPUT = (ga.relu, ga.sigmoid, ga.tanh)


def _normal_cdf(x: Expression) -> Expression:
    return 0.5 * (1 + (x / math.sqrt(2)).through("erf"))


_WRITTEN_OUT = {
    X * _normal_cdf(X): "gelu",
    0.5 * X * (1 + (math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)).through(ga.tanh)): "gelu_new",
    X * (1.702 * X).through(ga.sigmoid): "quick_gelu",
    X * X.through(ga.sigmoid): "silu",
    X * X.through(softplus).through(ga.tanh): "mish",
    X.through(ga.relu) ** 2: "squared_relu",
    _clamp(X.through(ga.gelu), -10, 10): "gelu_10",
    _normal_cdf((X - 0.707107) / 0.282095): "laplace",
    X.through(softplus) ** 0.5: "sqrtsoftplus",
}


def op_for(expression: Any) -> ga.Op:
    if isinstance(expression, Expression):
        if expression in _WRITTEN_OUT:
            return ga.get(_WRITTEN_OUT[expression])
        if isinstance(op := expression.outermost(), ga.Op):
            return op
    raise Unproven("its formula is no activation that gpuact has")
