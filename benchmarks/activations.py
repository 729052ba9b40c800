"""The elementwise ops, each with the fastest spelling that every peer has for it."""

import math
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.vocabulary import Array, Getter, Kernel, Kernels, Math, Shape

aten = torch.ops.aten
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class Activation:
    value: Kernel
    gradient: Kernel
    _: KW_ONLY
    gpuact: Getter | None = None  # by default, the op of the row's name
    torch: Kernel | None = None
    aten: Kernel | None = None  # (dy, x), as ATen orders them
    jax: Kernel | None = None  # takes `jax.nn` first
    onnx: str | None = None
    onnx_attributes: dict[str, Any] = field(default_factory=dict)
    needs_output: bool = False  # `gradient` and `aten` take y, not x
    kinks: tuple[float, ...] = ()
    trainable: Kernel | None = None  # PyTorch's op under autograd, where that is not `torch`

    def shapes(self, shape: Shape) -> list[Shape]:
        """The inputs' shapes, then dy's."""
        return [shape, shape]

    def kernels(self, m: Math) -> Kernels:
        forward, gradient = partial(self.value, m), partial(self.gradient, m)
        if m.library == "torch":
            forward, native = self.torch or forward, self.aten
            gradient = (lambda x, dy: native(dy, x)) if native else gradient
        elif m.library == "jax.numpy" and self.jax:
            forward = partial(self.jax, m.nn)
            if not self.needs_output:
                return Kernels(forward, lambda x, dy: m.vjp(forward, x)[1](dy)[0])
        if self.needs_output:
            return Kernels(forward, lambda x, dy: gradient(forward(x), dy), gradient)
        return Kernels(forward, gradient)


def _gelu_tanh_gradient(m: Math, x: Array, dy: Array) -> Array:
    square = x * x
    t = m.tanh(x * (ROOT_2_OVER_PI + ROOT_2_OVER_PI * 0.044715 * square))
    return dy * (0.5 + 0.5 * t) * (1 + x * (1 - t) * (ROOT_2_OVER_PI + ROOT_2_OVER_PI * 0.134145 * square))


def _silu_gradient(m: Math, x: Array, dy: Array) -> Array:
    s = m.sigmoid(x)
    return dy * s * (1 + x * (1 - s))


def _softplus(m: Math, x: Array) -> Array:
    return m.relu(x) + m.log1p(m.exp(-m.abs(x)))


def _mish_gradient(m: Math, x: Array, dy: Array) -> Array:
    t = m.tanh(_softplus(m, x))
    return dy * (t + x * m.sigmoid(x) * (1 - t * t))


def _elu(m: Math, x: Array) -> Array:
    return m.relu(x) + m.expm1(m.minimum(x, 0))


def _elu_gradient(m: Math, x: Array, dy: Array) -> Array:
    return dy * m.exp(m.minimum(x, 0))


def _shrink_backward(kernel: Kernel, dy: Array, x: Array) -> Array:
    # torch.compile cannot trace these kernels with dynamic shapes.
    return torch.where(x.abs() > 0.5, dy, 0) if torch.compiler.is_compiling() else kernel(dy, x, 0.5)


def _rational_tanh_denominator(u: Array) -> Array:
    square = u * u
    return 1 + u + square * (1 + 1.41645 * square)


def _rational_tanh_gradient(m: Math, x: Array, dy: Array) -> Array:
    u = m.abs(x) * (2 / 3)
    return dy * (1.7159 * 2 / 3) * (1 + u * (2 + 5.6658 * u * u)) / _rational_tanh_denominator(u) ** 2


ACTIVATIONS = {
    "relu": Activation(
        lambda m, x: m.relu(x),
        lambda m, x, dy: dy * (x > 0),
        torch=torch.relu,
        aten=lambda dy, x: aten.threshold_backward.default(dy, x, 0),
        jax=lambda nn, x: nn.relu(x),
        onnx="Relu",
        kinks=(0,),
    ),
    "leaky_relu": Activation(
        lambda m, x: m.maximum(x, 0.01 * x),
        lambda m, x, dy: m.where(x >= 0, dy, 0.01 * dy),
        torch=F.leaky_relu,
        aten=lambda dy, x: aten.leaky_relu_backward.default(dy, x, 0.01, False),
        jax=lambda nn, x: nn.leaky_relu(x),
        onnx="LeakyRelu",
        kinks=(0,),
    ),
    "relu6": Activation(
        lambda m, x: m.clip(x, 0, 6),
        lambda m, x, dy: dy * ((x > 0) & (x < 6)),
        torch=lambda x: torch.clamp(x, 0, 6),
        trainable=F.relu6,
        aten=lambda dy, x: aten.hardtanh_backward.default(dy, x, 0, 6),
        jax=lambda nn, x: nn.relu6(x),
        onnx="Clip",
        onnx_attributes={"min": 0, "max": 6},
        kinks=(0, 6),
    ),
    "thresholded_relu": Activation(
        lambda m, x: x * (x > 1),
        lambda m, x, dy: dy * (x > 1),
        gpuact=lambda ga: ga.thresholded_relu.bind(cutoff=1.0),
        torch=lambda x: torch.threshold(x, 1, 0),
        aten=lambda dy, x: aten.threshold_backward.default(dy, x, 1),
        onnx="ThresholdedRelu",
        kinks=(1,),
    ),
    "gelu": Activation(
        lambda m, x: x * m.ndtr(x),
        lambda m, x, dy: dy * (m.ndtr(x) + x * m.exp(-0.5 * x * x) * (ROOT_2_OVER_PI / 2)),
        torch=F.gelu,
        aten=aten.gelu_backward.default,
        jax=lambda nn, x: nn.gelu(x, approximate=False),
        onnx="Gelu",
    ),
    "gelu_tanh": Activation(
        lambda m, x: 0.5 * x * (1 + m.tanh(x * (ROOT_2_OVER_PI + ROOT_2_OVER_PI * 0.044715 * x * x))),
        _gelu_tanh_gradient,
        gpuact=lambda ga: ga.gelu.bind(approximate="tanh"),
        torch=partial(F.gelu, approximate="tanh"),
        aten=partial(aten.gelu_backward.default, approximate="tanh"),
        jax=lambda nn, x: nn.gelu(x, approximate=True),
        onnx="Gelu",
        onnx_attributes={"approximate": "tanh"},
    ),
    "gelu_sigmoid": Activation(
        lambda m, x: x * m.sigmoid(1.702 * x),
        lambda m, x, dy: _silu_gradient(m, 1.702 * x, dy),
        gpuact=lambda ga: ga.gelu.bind(approximate="sigmoid"),
        aten=lambda dy, x: aten.silu_backward.default(dy, 1.702 * x),
        onnx="com.microsoft.QuickGelu",
        onnx_attributes={"alpha": 1.702},
    ),
    "silu": Activation(
        lambda m, x: x / (1 + m.exp(-x)),
        _silu_gradient,
        torch=F.silu,
        aten=aten.silu_backward.default,
        jax=lambda nn, x: nn.silu(x),
        onnx="com.microsoft.QuickGelu",
        onnx_attributes={"alpha": 1.0},
    ),
    "sigmoid": Activation(
        lambda m, x: m.sigmoid(x),
        lambda m, y, dy: dy * y * (1 - y),
        torch=torch.sigmoid,
        aten=aten.sigmoid_backward.default,
        jax=lambda nn, x: nn.sigmoid(x),
        onnx="Sigmoid",
        needs_output=True,
    ),
    "log_sigmoid": Activation(
        lambda m, x: m.minimum(x, 0) - m.log1p(m.exp(-m.abs(x))),
        lambda m, x, dy: dy / (1 + m.exp(x)),
        torch=F.logsigmoid,
        aten=lambda dy, x: (
            # The CPU kernel needs a buffer that only the forward pass makes.
            aten.log_sigmoid_backward.default(dy, x, x) if x.is_cuda else dy * torch.sigmoid(-x)
        ),
        jax=lambda nn, x: nn.log_sigmoid(x),
    ),
    "tanh": Activation(
        lambda m, x: m.tanh(x),
        lambda m, y, dy: dy * (1 - y * y),
        torch=torch.tanh,
        aten=aten.tanh_backward.default,
        jax=lambda nn, x: nn.tanh(x),
        onnx="Tanh",
        needs_output=True,
    ),
    "softsign": Activation(
        lambda m, x: x / (1 + m.abs(x)),
        lambda m, x, dy: dy / (1 + m.abs(x)) ** 2,
        torch=F.softsign,
        jax=lambda nn, x: nn.soft_sign(x),
        onnx="Softsign",
    ),
    "mish": Activation(
        lambda m, x: x * m.tanh(_softplus(m, x)),
        _mish_gradient,
        torch=F.mish,
        aten=aten.mish_backward.default,
        jax=lambda nn, x: nn.mish(x),
        onnx="Mish",
    ),
    "identity": Activation(lambda m, x: m.copy(x), lambda m, x, dy: m.copy(dy), onnx="Identity"),
    "softplus": Activation(
        _softplus,
        lambda m, x, dy: dy / (1 + m.exp(-x)),
        torch=F.softplus,
        aten=lambda dy, x: aten.softplus_backward.default(dy, x, 1, 20),
        jax=lambda nn, x: nn.softplus(x),
        onnx="Softplus",
    ),
    "elu": Activation(
        _elu,
        _elu_gradient,
        torch=F.elu,
        aten=lambda dy, x: aten.elu_backward.default(dy, 1, 1, 1, False, x),
        jax=lambda nn, x: nn.elu(x),
        onnx="Elu",
    ),
    "celu": Activation(
        _elu,
        _elu_gradient,
        torch=torch.celu,
        aten=lambda dy, x: aten.elu_backward.default(dy, 1, 1, 1, False, x),
        jax=lambda nn, x: nn.celu(x),
        onnx="Celu",
    ),
    "selu": Activation(
        lambda m, x: SELU_SCALE * m.relu(x) + SELU_SCALE * SELU_ALPHA * m.expm1(m.minimum(x, 0)),
        lambda m, x, dy: SELU_SCALE * m.where(x > 0, dy, SELU_ALPHA * dy * m.exp(x)),
        torch=torch.selu,
        aten=lambda dy, x: aten.elu_backward.default(dy, SELU_ALPHA, SELU_SCALE, 1, False, x),
        jax=lambda nn, x: nn.selu(x),
        onnx="Selu",
        kinks=(0,),
    ),
    "hardsigmoid": Activation(
        lambda m, x: m.clip(x * (1 / 6) + 0.5, 0, 1),
        lambda m, x, dy: dy * (1 / 6) * (m.abs(x) < 3),
        torch=F.hardsigmoid,
        aten=aten.hardsigmoid_backward.default,
        jax=lambda nn, x: nn.hard_sigmoid(x),
        onnx="HardSigmoid",
        onnx_attributes={"alpha": 1 / 6},
        kinks=(-3, 3),
    ),
    "hardswish": Activation(
        lambda m, x: x * m.clip(x * (1 / 6) + 0.5, 0, 1),
        lambda m, x, dy: m.where(x < 3, dy * (x * (1 / 3) + 0.5) * (x > -3), dy),
        torch=F.hardswish,
        aten=aten.hardswish_backward.default,
        jax=lambda nn, x: nn.hard_swish(x),
        onnx="HardSwish",
        kinks=(-3, 3),
    ),
    "hardtanh": Activation(
        lambda m, x: m.clip(x, -1, 1),
        lambda m, x, dy: dy * (m.abs(x) < 1),
        torch=lambda x: torch.clamp(x, -1, 1),
        trainable=F.hardtanh,
        aten=lambda dy, x: aten.hardtanh_backward.default(dy, x, -1, 1),
        jax=lambda nn, x: nn.hard_tanh(x),
        onnx="Clip",
        onnx_attributes={"min": -1, "max": 1},
        kinks=(-1, 1),
    ),
    "hardshrink": Activation(
        lambda m, x: x * (m.abs(x) > 0.5),
        lambda m, x, dy: dy * (m.abs(x) > 0.5),
        torch=F.hardshrink,
        aten=partial(_shrink_backward, aten.hardshrink_backward.default),
        onnx="Shrink",
        kinks=(-0.5, 0.5),
    ),
    "softshrink": Activation(
        lambda m, x: x - m.clip(x, -0.5, 0.5),
        lambda m, x, dy: dy * (m.abs(x) > 0.5),
        torch=F.softshrink,
        aten=partial(_shrink_backward, aten.softshrink_backward.default),
        onnx="Shrink",
        onnx_attributes={"bias": 0.5},
        kinks=(-0.5, 0.5),
    ),
    "squared_relu": Activation(lambda m, x: m.relu(x) ** 2, lambda m, x, dy: 2 * m.relu(x) * dy),
    "cube": Activation(lambda m, x: x * x * x, lambda m, x, dy: 3 * x * x * dy, torch=lambda x: x**3),
    "rectified_tanh": Activation(
        lambda m, x: m.relu(m.tanh(x)),
        lambda m, x, dy: dy * (1 - m.tanh(x) ** 2) * (x > 0),
        aten=lambda dy, x: aten.threshold_backward.default(aten.tanh_backward.default(dy, x.tanh()), x, 0),
        kinks=(0,),
    ),
    "rational_tanh": Activation(
        lambda m, x: m.sign(x) * (1.7159 - 1.7159 / _rational_tanh_denominator(m.abs(x) * (2 / 3))),
        _rational_tanh_gradient,
    ),
}


def telu(x: Array) -> Array:
    """Stands for an activation of a user's own."""
    return x * np.tanh(np.exp(x))


def _telu_gradient(m: Math, x: Array, dy: Array) -> Array:
    e = m.exp(x)
    t = m.tanh(e)
    return dy * (t + x * e * (1 - t * t))


TELU = Activation(lambda m, x: x * m.tanh(m.exp(x)), _telu_gradient, gpuact=lambda ga: ga.activation(telu))


def _derivative(name: str, second: Kernel) -> Activation:
    """f′ as an op. `second` gives dy·f″."""
    op = ACTIVATIONS[name]

    def in_torch(x: Array) -> Array:
        return op.aten(x.new_ones(()).expand_as(x), op.torch(x) if op.needs_output else x)

    return Activation(
        lambda m, x: op.gradient(m, op.value(m, x) if op.needs_output else x, 1),
        second,
        gpuact=lambda ga: ga.grad(getattr(ga, name)),
        torch=in_torch,
    )


DERIVATIVES = {
    "grad_gelu": _derivative(
        "gelu", lambda m, x, dy: dy * (ROOT_2_OVER_PI / 2) * (2 - (square := x * x)) * m.exp(-0.5 * square)
    ),
    "grad_silu": _derivative(
        "silu", lambda m, x, dy: dy * (s := m.sigmoid(x)) * (1 - s) * (2 + x * (1 - 2 * s))
    ),
    "grad_tanh": _derivative("tanh", lambda m, x, dy: dy * (t := m.tanh(x)) * (2 * t * t - 2)),
}
