"""What each activation is: (value, slope) as textbook formulas that share nothing with the kernels.

Each works on a float64 array, fast, and on an object array of mpmath numbers, exactly. They are
written so that nothing cancels, and decimal constants are ratios of integers so that nothing rounds.
"""

import mpmath
import numpy as np
from numpy import clip, maximum, minimum, sign, where
from scipy.special import ndtr

mp = mpmath.mp.clone()
mp.prec = 128


def elementary(fast, exact):
    return lambda x: np.frompyfunc(exact, 1, 1)(x) if x.dtype == object else fast(x)


exp = elementary(np.exp, mp.exp)
expm1 = elementary(np.expm1, mp.expm1)
log1p = elementary(np.log1p, mp.log1p)
hyperbolic_tangent = elementary(np.tanh, mp.tanh)
# mpmath's erfc fails on huge arguments, and Φ(−1000) is already far below any float.
normal_cdf = elementary(ndtr, lambda x: mp.ncdf(min(max(x, -1000), 1000)))
over_root_two_pi = elementary(lambda x: x / np.sqrt(2 * np.pi), lambda x: x / mp.sqrt(2 * mp.pi))


def logistic(x):
    return 1 / (1 + exp(-x))


def times_logistic(x, u, du):
    s = logistic(u)
    return x * s, s * (1 + x * du * logistic(-u))


def relu(x, max_value=None, threshold=0.0, negative_slope=0.0):
    u = where(x >= threshold, x, negative_slope * (x - threshold))
    slope = where(x > 0 if threshold == negative_slope == 0 else x >= threshold, 1, negative_slope)
    return (u, slope) if max_value is None else (minimum(u, max_value), where(u >= max_value, 0, slope))


def leaky_relu(x, negative_slope=0.01):
    return relu(x, negative_slope=negative_slope)


def relu6(x):
    return relu(x, max_value=6)


def thresholded_relu(x, cutoff=0.0):
    return where(x > cutoff, x, 0), where(x > cutoff, 1, 0)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        # ½(1 + tanh u) = σ(2u), and 2√(2/π) = 4/√(2π).
        cubic = x * x * 44715 / 10**6
        return times_logistic(x, over_root_two_pi(4 * x * (1 + cubic)), over_root_two_pi(4 * (1 + 3 * cubic)))
    if approximate == "sigmoid":
        return times_logistic(x, x * 1702 / 1000, (0 * x + 1702) / 1000)
    cdf = normal_cdf(x)
    return x * cdf, cdf + x * over_root_two_pi(exp(-x * x / 2))


def silu(x, beta=1.0):
    return times_logistic(x, beta * x, beta)


def sigmoid(x):
    s = logistic(x)
    return s, s * logistic(-x)


def softplus(x, beta=1.0):
    return (maximum(beta * x, 0) + log1p(exp(-abs(beta * x)))) / beta, logistic(beta * x)


def log_sigmoid(x):
    value, slope = softplus(-x)
    return -value, slope


def tanh(x):
    return hyperbolic_tangent(x), 4 * sigmoid(2 * x)[1]


def softsign(x):
    return x / (1 + abs(x)), 1 / (1 + abs(x)) ** 2


def mish(x):
    u, du = softplus(x)
    t, dt = tanh(u)
    return x * t, t + x * dt * du


def identity(x):
    return x, np.ones_like(x)


def elu(x, alpha=1.0):
    return where(x > 0, x, alpha * expm1(x)), where(x > 0, 1, alpha * exp(x))


def celu(x, alpha=1.0):
    return where(x > 0, x, alpha * expm1(x / alpha)), where(x > 0, 1, exp(x / alpha))


def selu(x, alpha=1.6732632423543772, scale=1.0507009873554805):
    value, slope = elu(x, alpha)
    return scale * value, scale * slope


def hardsigmoid(x, slope=1 / 6, offset=0.5):
    u = slope * x + offset
    return clip(u, 0, 1), where((u > 0) & (u < 1), slope, 0)


def hardswish(x):
    return x * clip(x + 3, 0, 6) / 6, where(x <= -3, 0, where(x >= 3, 1, (2 * x + 3) / 6))


def hardtanh(x, min_value=-1.0, max_value=1.0):
    return clip(x, min_value, max_value), where((x > min_value) & (x < max_value), 1, 0)


def hardshrink(x, lambd=0.5):
    return where(abs(x) > lambd, x, 0), where(abs(x) > lambd, 1, 0)


def softshrink(x, lambd=0.5):
    return x - clip(x, -lambd, lambd), where(abs(x) > lambd, 1, 0)


def squared_relu(x):
    return maximum(x, 0) ** 2, 2 * maximum(x, 0)


def cube(x):
    return x**3, 3 * x**2


def rectified_tanh(x):
    value, slope = tanh(x)
    return maximum(value, 0), where(x > 0, slope, 0)


def rational_tanh(x):
    u = abs(2 * x / 3)
    p, dp = u + u**2 + u**4 * 141645 / 10**5, 1 + 2 * u + 4 * u**3 * 141645 / 10**5
    return sign(x) * p / (1 + p) * 17159 / 10**4, dp / (1 + p) / (1 + p) * 2 / 3 * 17159 / 10**4
