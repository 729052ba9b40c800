"""A formula gives what NumPy gives for the same expression, or is refused when it is defined."""

import math
import operator
import random

import numpy as np
import pytest
from numpy import inf, nan
from scipy import special

import gpuact as ga
from tests.accuracy import Exact, sweep
from tests.arrays import assert_equal, assert_identical, cast, wide

SLOPES = {
    np.sign: np.zeros_like,
    np.floor: np.zeros_like,
    np.ceil: np.zeros_like,
    np.rint: np.zeros_like,
    np.reciprocal: lambda x: -1 / x / x,
    np.exp2: lambda x: 2 * np.log(2) * np.exp2(x - 1),
    np.log2: lambda x: 1 / np.log(2) / x,
    np.sinh: np.cosh,
    np.cosh: np.sinh,
    np.arctan: lambda x: 1 / (1 + x * x),
    np.arcsinh: lambda x: 1 / np.hypot(1, x),
    special.erf: lambda x: 2 / np.sqrt(np.pi) * np.exp(-x * x),
    special.erfc: lambda x: -2 / np.sqrt(np.pi) * np.exp(-x * x),
    special.expit: lambda x: special.expit(x) * special.expit(-x),
}
# SciPy's erfc is several ULP off near 1.
VALUES = {special.erfc: np.vectorize(math.erfc)}
SPECIAL = [0.0, -0.0, inf, -inf, nan]


@np.errstate(all="ignore")
def assert_agrees(got, function, x, bound):
    """The reference is in float64, so for that type its own error counts too."""
    want, step = function(wide(x)), 2.0**-30
    sensitivity = np.finfo(x.dtype).eps / 2 * ((function(wide(x) * (1 - step)) - want) / step)
    is_special = ~np.isfinite(cast(want, x.dtype)) | ~np.isfinite(x)
    units = np.where(
        is_special, 0, Exact.split(want, np.nan_to_num(sensitivity, posinf=0, neginf=0)).units(got)
    )
    assert units.max() <= bound, f"{units.max():.3g} units at {x[units.argmax()]!r}"
    is_sure = is_special & ~(
        np.isfinite(got) & (abs(got) > np.finfo(x.dtype).max / 2)
    )  # rounding may overflow
    np.testing.assert_allclose(got[is_sure], cast(want, x.dtype)[is_sure], rtol=2 * np.finfo(x.dtype).eps)


FUNCTIONS = list(SLOPES)


@ga.activation
def chosen(x, *, k=0):
    """All the functions in one kernel."""
    result = x
    for n, function in enumerate(FUNCTIONS):
        result = np.where(k == n, function(x), result)
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_value_and_derivative_on_the_whole_domain(backend, function, dtype):
    op, x = chosen.bind(k=FUNCTIONS.index(function)), cast([*sweep(dtype, 1 << 13), *SPECIAL], dtype)
    y = backend.call(op, x)
    if SLOPES[function] is np.zeros_like:
        assert_equal(y, function(x))
    assert_agrees(y, VALUES.get(function, function), x, 4)
    x = x[~np.isnan(y) & (x != 0)]
    assert_agrees(backend.call(op.backward, x, np.ones_like(x)), SLOPES[function], x, 8)


@np.errstate(all="ignore")
def test_logaddexp_and_copysign(backend):
    values = np.float32([*SPECIAL, 1e-30, -0.3, 1, 20, -90, 3e38, -3e38])
    a, b = (np.ascontiguousarray(grid) for grid in np.meshgrid(values, values))
    op = ga.activation(lambda a, b, *, k: np.where(k, np.logaddexp(a, b), np.copysign(a, b)))
    lead, is_number = np.where(a == b, 0, wide(a) - b), ~np.isnan(a) & ~np.isnan(b)
    for k, value, *partials in [
        (0, np.copysign(a, b), np.sign(a) * np.copysign(1, b), 0 * lead.clip(0, 1)),
        (1, np.logaddexp(wide(a), b), special.expit(lead), special.expit(-lead)),
    ]:
        np.testing.assert_allclose(backend.call(op, a, b, k=k), value, rtol=1e-6, atol=1e-37)
        for got, want in zip(backend.call(op.backward, a, b, np.ones_like(a), k=k), partials, strict=True):
            np.testing.assert_allclose(got[is_number], want[is_number], rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.log(abs(x) + 1e-38),
        lambda x: x / np.sqrt(x * x + 1e-40),
        lambda x: 1e-40 / np.maximum(x, 1e-42),
    ],
    ids=["log", "sqrt", "maximum"],
)
def test_a_subnormal_guard_guards(backend, formula):
    x = np.float32([0, 1e-41, 1e-20, 2])
    np.testing.assert_allclose(backend.call(ga.activation(formula), x), formula(x), rtol=1e-6)


def test_a_zero_quotient_or_remainder_has_numpys_sign():
    a, b = np.array([[-1.0], [1.0], [-0.0], [0.0]]), np.array([-2.0, -0.5, 0.5, 2.0])
    for formula in (lambda a, b: a // b), (lambda a, b: a % b):
        assert_identical(ga.activation(formula)(a, b), formula(a, b))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.reciprocal(1 + (x > 0)),
        lambda x: 3 % (x > 0),
        lambda x: (x > 0) - (x > 1),
        lambda x: -(x > 0),
    ],
    ids=["reciprocal", "remainder", "difference", "negative"],
)
def test_integer_arithmetic_that_floats_would_get_wrong_is_refused(formula):
    with pytest.raises(TypeError, match="condition"):
        ga.activation(formula)


def copysign(a, b):
    return np.copysign(a, np.where(b == b, b, 1.0))  # the sign of a NaN depends on the processor


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "lt", "ge", "eq", "ne"]
BINARY = [*(getattr(operator, name) for name in ARITHMETIC), np.minimum, np.maximum, copysign, np.logaddexp]
UNARY = [operator.neg, operator.pos, operator.invert, abs, np.square, np.exp, np.sqrt, np.tanh, *FUNCTIONS]


def expression(rng, depth):
    """A function of x, with its text. Most of its leaves are conditions."""
    if not depth:
        text = rng.choice(
            ["x > 0", "x > 0", "x < 1", "x < 1", "x != 2", "x", "2", "-1", "0.5", "True", "False"]
        )
        return eval(f"lambda x: {text}"), f"({text})"
    arity = rng.choice([1, 2, 2, 2, 2, 3])
    function = rng.choice([UNARY, BINARY, [np.where, np.clip]][arity - 1])
    operands, texts = zip(*(expression(rng, rng.randrange(depth)) for _ in range(arity)), strict=True)
    return lambda x: function(
        *(operand(x) for operand in operands)
    ), f"{function.__name__}({', '.join(texts)})"


@np.errstate(all="ignore")
def test_random_expressions_agree_with_numpy_or_are_refused():
    rng, x, accepted = random.Random(0), np.array([-1.5, 0, 0.5, 2, 3]), []
    while len(accepted) < 160:
        formula, text = expression(rng, 3)
        try:
            want = np.broadcast_to(formula(x), x.shape)
            accepted.append((ga.activation(formula), wide(want), text))
        except (TypeError, ValueError, ZeroDivisionError):
            pass
    wrong = []
    for start in range(0, len(accepted), 40):
        batch = accepted[start : start + 40]

        @ga.activation
        def any_of_batch(x, k):
            result = x
            for n, (op, *_) in enumerate(batch):  # noqa: B023
                result = np.where(k == n, op(x), result)
            return result

        for got, (_, want, text) in zip(any_of_batch(x, np.arange(40.0)[:, None]), batch, strict=True):
            # NumPy takes a function of booleans in float16.
            if not np.allclose(got, want, rtol=4e-3, atol=1e-3, equal_nan=True):
                wrong.append(f"{text} is {got}, not {want}")
    assert not wrong, "\n".join(wrong)
