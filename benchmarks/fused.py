"""The ops of several arrays, each with the fastest spelling that every peer has for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.activations import ACTIVATIONS, aten
from benchmarks.vocabulary import Array, Getter, Kernel, Kernels, Math, Shape, Uniform


@dataclass(frozen=True)
class Fused:
    """Several steps for the peers. `vjp` keeps what autograd would, so eager libraries repeat no work."""

    vjp: Kernel  # (m, the activation's kernels, *inputs) -> y, pullback
    activation: str
    shapes: Callable[[Shape], list[Shape | Uniform]]
    gpuact: Getter | None = None

    def kernels(self, m: Math) -> Kernels:
        vjp = partial(self.vjp, m, ACTIVATIONS[self.activation].kernels(m))
        return Kernels(lambda *xs: vjp(*xs)[0], lambda *xs: vjp(*xs[:-1])[1](xs[-1]), vjp=vjp)


def _bias_act(m: Math, act: Kernels, x: Array, bias: Array) -> tuple[Array, Kernel]:
    z = x + bias
    return act.forward(z), lambda dy: (dz := act.backward(z, dy), dz.sum(0))


def _gated(m: Math, act: Kernels, gate: Array, up: Array) -> tuple[Array, Kernel]:
    opened = act.forward(gate)
    return opened * up, lambda dy: (act.backward(gate, dy * up), dy * opened)


def _glu(m: Math, act: Kernels, x: Array) -> tuple[Array, Kernel]:
    if m.library == "torch":
        return F.glu(x), lambda dy: aten.glu_backward.default(dy, x, -1)
    half = x.shape[1] // 2
    s = act.forward(x[:, half:])
    y = x[:, :half] * s
    return y, lambda dy: m.concatenate([dy * s, dy * y * (1 - s)], 1)


def _prelu(m: Math, act: Kernels, x: Array, weight: Array) -> tuple[Array, Kernel]:
    def pullback(dy: Array) -> tuple[Array, Array]:
        if m.library == "torch":
            dx, terms = aten._prelu_kernel_backward.default(dy, x, weight)
            return dx, terms.sum(0)
        return m.where(x > 0, dy, weight * dy), (dy * m.minimum(x, 0)).sum(0)

    return torch.prelu(x, weight) if m.library == "torch" else m.relu(x) + weight * m.minimum(x, 0), pullback


def _dense(m: Math, act: Kernels, x: Array, w: Array, bias: Array) -> tuple[Array, Kernel]:
    z = torch.addmm(bias, x, w) if m.library == "torch" else x @ w + bias
    return act.forward(z), lambda dy: ((dz := act.backward(z, dy)) @ w.T, x.T @ dz, dz.sum(0))


def _with_vector(shape: Shape) -> list[Shape]:
    return [shape, shape[-1:], shape]


def _with_twin(shape: Shape) -> list[Shape]:
    return [shape, shape, shape]


def _with_weights(shape: Shape) -> list[Shape]:
    rows, inner, columns = shape
    return [(rows, inner), (inner, columns), (columns,), (rows, columns)]


FUSED = {
    "bias_gelu": Fused(_bias_act, "gelu", _with_vector, lambda ga: ga.bias_act.bind(activation="gelu")),
    "bias_relu": Fused(_bias_act, "relu", _with_vector, lambda ga: ga.bias_act.bind(activation="relu")),
    "swiglu": Fused(_gated, "silu", _with_twin),
    "geglu": Fused(_gated, "gelu", _with_twin),
    "reglu": Fused(_gated, "relu", _with_twin),
    "glu": Fused(_glu, "sigmoid", lambda shape: [shape, (shape[0], shape[1] // 2)]),
    "prelu": Fused(_prelu, "relu", _with_vector),
}
GATED = ("swiglu", "geglu", "reglu")
BIASED = ("bias_gelu", "bias_relu")

DENSE = {
    "dense_gelu": Fused(_dense, "gelu", _with_weights, lambda ga: ga.dense.bind(activation="gelu")),
    "relu_layer": Fused(_dense, "relu", _with_weights),
}


# Users' formulas with parameters to learn.


def snake(x: Array, alpha: Array) -> Array:
    return x + np.sin(alpha * x) ** 2 / alpha


def dyt(x: Array, alpha: Array, gamma: Array, beta: Array) -> Array:
    return gamma * np.tanh(alpha * x) + beta


def _snake(m: Math, act: Kernels, x: Array, alpha: Array) -> tuple[Array, Kernel]:
    angle, inverse = alpha * x, 1 / alpha
    ripple = m.sin(angle) ** 2 * inverse

    def pullback(dy: Array) -> tuple[Array, Array]:
        extra = dy * m.sin(2 * angle)
        return dy + extra, (extra * x - dy * ripple).sum((0, 2))[:, None] * inverse

    return x + ripple, pullback


def _dyt(m: Math, act: Kernels, x: Array, alpha: Array, gamma: Array, beta: Array) -> tuple[Array, Kernel]:
    t = act.forward(alpha * x)

    def pullback(dy: Array) -> tuple[Array, ...]:
        dz = act.from_output(t, dy)
        # By columns first, so that a compiler can make all three sums in one loop.
        dalpha = ((dz * x).sum(0) * gamma).sum()[None]
        return dz * (gamma * alpha), dalpha, (dy * t).sum(0), dy.sum(0)

    return torch.addcmul(beta, gamma, t) if m.library == "torch" else gamma * t + beta, pullback


LEARNABLE = {
    "snake": Fused(
        _snake,
        "identity",
        lambda shape: [shape, Uniform((shape[1], 1), 0.5, 2), shape],
        lambda ga: ga.activation(snake),
    ),
    "dyt": Fused(
        _dyt,
        "tanh",
        lambda shape: [shape, Uniform((1,), 0.4, 0.6), shape[-1:], shape[-1:], shape],
        lambda ga: ga.activation(dyt),
    ),
}
