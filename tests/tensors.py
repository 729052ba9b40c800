"""What the PyTorch tests share: devices, and one call of every kind of op beside PyTorch's own form of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import normal
from tests.backends import needs_gpu

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional

# PyTorch's compilers and transforms use parts of PyTorch that it has deprecated.
quiet_pytorch = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning", "ignore:.*torch.jit.*deprecated"
)

each_device = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                needs_gpu,
                pytest.mark.skipif(
                    not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch"
                ),
            ],
        ),
    ],
)


def tensor(shape, device, dtype=torch.float64, seed=0):
    return torch.tensor(normal(shape, np.float64, seed), dtype=dtype, device=device, requires_grad=True)


def value_and_gradients(function, *inputs, **params):
    y = function(*inputs, **params)
    dy = torch.as_tensor(normal(y.shape, np.float64, seed=9)).to(y)
    return y, *torch.autograd.grad(y, inputs, dy)


def assert_matches(ours, theirs, *inputs, **params):
    torch.testing.assert_close(
        value_and_gradients(ours, *inputs), value_and_gradients(theirs, *inputs, **params)
    )


def assert_same_bits(ours, theirs, *inputs):
    got, want = (value_and_gradients(function, *inputs) for function in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@ga.activation
def snake(x, alpha, *, gain=1.5):
    return x + gain * np.sin(alpha * x) ** 2 / (1 + alpha * alpha)


@ga.activation
def telu(x):
    return x * np.tanh(np.exp(x))


def labels(x, axis=-1):
    """One is ignored."""
    rows = x.select(axis, 0)
    counted = torch.arange(rows.numel(), device=x.device).reshape(rows.shape)
    return torch.where(counted == 1, -100, counted % x.shape[axis])


def class_weights(x):
    return torch.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device)


def odd_columns_and_first(x):
    columns = torch.arange(x.shape[-1], device=x.device)
    return (columns % 2 == 1) | (columns == 0)


def masked(x, scale):
    causal = torch.ones_like(x, dtype=torch.bool).tril(x.shape[-1] - x.shape[-2])
    return torch.where(causal & odd_columns_and_first(x), scale * x, -math.inf)


def finite(y):
    return torch.where(y == -math.inf, 0, y)


def loss_with_every_option(x):
    z, target, weight = 3 * torch.tanh(x / 3), labels(x), class_weights(x)
    importance = torch.where(target >= 0, weight[target.clamp(min=0)], 0)
    penalty = (0.01 * importance * z.logsumexp(-1) ** 2).sum() / importance.sum()
    return F.cross_entropy(z, target, weight, label_smoothing=0.2) + penalty


class Use(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable
    shapes: tuple = ((3, 4),)

    def inputs(self, device, dtype=torch.float64, seed=0):
        return tuple(tensor(shape, device, dtype, seed + k) for k, shape in enumerate(self.shapes))

    def __str__(self):
        return self.name


WITH_VECTOR = (3, 4), (4,)

USES = [
    Use("gelu", ga.gelu, F.gelu),
    Use("mask", lambda x: ga.leaky_relu(x, negative_slope=0.3), lambda x: F.leaky_relu(x, 0.3)),
    Use("grad", lambda x: ga.grad(ga.get("tanh"))(x), lambda x: 1 - x.tanh() ** 2),
    Use("formula", snake, lambda x, a: x + 1.5 * (a * x).sin() ** 2 / (1 + a * a), ((1, 4), (3, 1))),
    Use("swiglu", ga.swiglu, lambda gate, up: F.silu(gate) * up, ((3, 4), (3, 4))),
    Use("glu", ga.glu, lambda x: x.chunk(2, -1)[0] * x.chunk(2, -1)[1].sigmoid()),
    Use(
        "bias_act",
        lambda x, b: ga.bias_act(x, b, activation=telu, axis=0),
        lambda x, b: (x + b[:, None]) * (x + b[:, None]).exp().tanh(),
        ((3, 4), (3,)),
    ),
    Use(
        "bias_mask",
        lambda x, b: ga.bias_act(x, b, activation="relu"),
        lambda x, b: (x + b).relu(),
        WITH_VECTOR,
    ),
    Use("prelu", ga.prelu, lambda x, weight: torch.where(x > 0, x, weight * x), WITH_VECTOR),
    Use(
        "dense", ga.dense.bind(activation="tanh"), lambda x, w, b: (x @ w + b).tanh(), ((3, 4), (4, 5), (5,))
    ),
    Use("softmax", ga.softmax.bind(axis=0), lambda x: x.softmax(0)),
    Use(
        "masked_softmax",
        lambda x: ga.softmax(x, where=odd_columns_and_first(x), causal=True, scale=2.5),
        lambda x: masked(x, 2.5).softmax(-1),
    ),
    Use(
        "log_softmax",
        lambda x: finite(ga.log_softmax(x, where=odd_columns_and_first(x), causal=True, scale=2.5)),
        lambda x: finite(masked(x, 2.5).log_softmax(-1)),
    ),
    Use("logsumexp", ga.logsumexp.bind(axis=0), lambda x: x.logsumexp(0)),
    Use(
        "losses",
        lambda x: ga.cross_entropy(x, labels(x, 1), axis=1, reduction="none"),
        lambda x: F.cross_entropy(x, labels(x, 1), reduction="none"),
        ((2, 3, 2),),
    ),
    Use(
        "loss",
        lambda x: ga.cross_entropy(
            x, labels(x), weight=class_weights(x), label_smoothing=0.2, softcap=3.0, z_loss=0.01
        ),
        loss_with_every_option,
    ),
]

each_use = pytest.mark.parametrize("use", USES, ids=str)
