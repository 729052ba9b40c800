"""Softmax and its kin, each with the fastest spelling that every peer has for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.activations import Activation, aten
from benchmarks.vocabulary import Array, Getter, Kernel, Kernels, Math, Shape, Uniform


def softmax_along(axis: int) -> Activation:
    def value(m: Math, x: Array) -> Array:
        e = m.exp(x - x.max(axis, keepdims=True))
        return e * (1 / e.sum(axis, keepdims=True))

    return Activation(
        value,
        lambda m, y, dy: y * (dy - (dy * y).sum(axis, keepdims=True)),
        gpuact=lambda ga: ga.softmax.bind(axis=axis),
        torch=lambda x: torch.softmax(x, axis),
        aten=lambda dy, y: torch._softmax_backward_data(dy, y, axis, y.dtype),
        jax=lambda nn, x: nn.softmax(x, axis),
        onnx="Softmax",
        onnx_attributes={"axis": axis},
        needs_output=True,
    )


def _log_softmax(m: Math, x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - m.log(m.exp(shifted).sum(-1, keepdims=True))


SOFTMAXES = {
    "softmax": softmax_along(-1),
    "log_softmax": Activation(
        _log_softmax,
        lambda m, y, dy: dy - m.exp(y) * dy.sum(-1, keepdims=True),
        torch=lambda x: torch.log_softmax(x, -1),
        aten=lambda dy, y: torch._log_softmax_backward_data(dy, y, -1, y.dtype),
        jax=lambda nn, x: nn.log_softmax(x),
        onnx="LogSoftmax",
        needs_output=True,
    ),
}


@dataclass(frozen=True)
class RowOp:
    """An op whose forward pass saves something for the backward pass, so that no peer reduces a row twice."""

    steps: Callable[[Math], tuple[Kernel, Kernel]]  # `saving` and `from_saved`
    shapes: Callable[[Shape], list[Shape | Uniform]]
    gpuact: Getter | None = None
    trainable: Kernel | None = None  # PyTorch's op under autograd

    def kernels(self, m: Math) -> Kernels:
        saving, from_saved = self.steps(m)
        return Kernels(
            lambda *xs: saving(*xs)[0],
            lambda *xs: from_saved(*xs[:-1], *saving(*xs[:-1]), xs[-1]),
            saving=saving,
            from_saved=from_saved,
        )


def _is_future(m: Math, x: Array) -> Array:
    *_, queries, keys = x.shape
    return m.arange(keys, x) > m.arange(queries, x)[:, None] + (keys - queries)


def _causal_softmax(m: Math) -> tuple[Kernel, Kernel]:
    softmax, masks = SOFTMAXES["softmax"].kernels(m), {}
    # Only NumPy and CuPy lack fast 16-bit arithmetic.
    widen = partial(m.cast, dtype=m.float32) if m.library in ("numpy", "cupy") else lambda x: x

    def masked(x: Array) -> Array:
        if m.fuses:
            return m.where(_is_future(m, x), -math.inf, x)
        if x.shape not in masks:  # made once, as a model would
            masks[x.shape] = m.cast(m.where(_is_future(m, x), -math.inf, 0), x.dtype)
        return x + masks[x.shape]

    def saving(x: Array) -> tuple[Array]:
        return (m.cast(softmax.forward(masked(widen(x))), x.dtype),)

    def from_saved(x: Array, y: Array, dy: Array) -> Array:
        return m.cast(softmax.from_output(widen(y), widen(dy)), x.dtype)

    return saving, from_saved


def _eager_torch_loss() -> tuple[Kernel, Kernel]:
    """The kernels that autograd runs, in the logits' own dtype: less accurate than upcasting, and faster."""
    mean, ignore_index = 1, -100

    def saving(x: Array, labels: Array) -> tuple[Array, ...]:
        log_p = torch.log_softmax(x, -1)
        loss, count = aten.nll_loss_forward.default(log_p, labels, None, mean, ignore_index)
        return loss.float(), log_p, count

    def from_saved(x: Array, labels: Array, loss: Array, log_p: Array, count: Array, dy: Array) -> Array:
        seed = aten.nll_loss_backward.default(dy.to(x.dtype), log_p, labels, None, mean, ignore_index, count)
        return torch._log_softmax_backward_data(seed, log_p, -1, x.dtype)

    return saving, from_saved


def _array_loss(m: Math) -> tuple[Kernel, Kernel]:
    """Saves the exponentials, since each further step is a pass over memory."""

    def saving(x: Array, labels: Array) -> tuple[Array, ...]:
        z = m.cast(x, m.float32)
        z = z - z.max(-1, keepdims=True)
        chosen = z[m.arange(len(x), x), labels]
        total = m.exp(z, out=z).sum(-1)
        return (m.log(total) - chosen).mean(), z, total

    def from_saved(x: Array, labels: Array, loss: Array, e: Array, total: Array, dy: Array) -> Array:
        share = dy / len(x)
        dx = e * (share / total)[:, None]
        dx[m.arange(len(x), x), labels] -= share
        return m.cast(dx, x.dtype)

    return saving, from_saved


def _compiled_loss(m: Math) -> tuple[Kernel, Kernel]:
    """Saves only each row's logsumexp, so the backward pass is one elementwise loop."""

    def saving(x: Array, labels: Array) -> tuple[Array, Array]:
        z = m.cast(x, m.float32)
        peak = m.amax(z, -1)
        logsumexp = peak + m.log(m.exp(z - peak[:, None]).sum(-1))
        return (logsumexp - m.cast(x[m.arange(len(x), x), labels], m.float32)).mean(), logsumexp

    def from_saved(x: Array, labels: Array, loss: Array, logsumexp: Array, dy: Array) -> Array:
        p = m.exp(m.cast(x, m.float32) - logsumexp[:, None])
        is_label = m.arange(x.shape[-1], x) == labels[:, None]
        return m.cast(m.where(is_label, p - 1, p) * (dy / len(x)), x.dtype)

    return saving, from_saved


def _cross_entropy(m: Math) -> tuple[Kernel, Kernel]:
    return _compiled_loss(m) if m.fuses else _eager_torch_loss() if m.library == "torch" else _array_loss(m)


def _with_labels(shape: Shape) -> list[Shape | Uniform]:
    return [shape, Uniform(shape[:-1], 0, shape[-1], "int64"), Uniform((), 0.5, 2, "float32")]


ROW_OPS = {
    "causal_softmax": RowOp(
        _causal_softmax, lambda shape: [shape, shape], lambda ga: ga.softmax.bind(causal=True)
    ),
    "cross_entropy": RowOp(
        _cross_entropy, _with_labels, trainable=lambda x, labels: F.cross_entropy(x.float(), labels)
    ),
}
