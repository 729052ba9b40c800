"""The worst float32 error of the softmaxes and the loss, against float64 forms that do not cancel."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F

import gpuact as ga
from benchmarks.data import array_module, as_array, as_tensor
from benchmarks.rows import SOFTMAXES
from benchmarks.sweep import Errors, array_kernels, widened
from benchmarks.units import BLOCK, Worst, worst_error
from benchmarks.vocabulary import Array

ROW_OPS = (*SOFTMAXES, "cross_entropy")
LENGTHS = (10, 1000, 50257, 10**6)
SPREADS = (0.02, 1, 10)  # flat, ordinary and peaked

# A library, a direction, its result, the exact one, and that one's sensitivity to rounding.
Comparison = tuple[str, str, Array, Array, Array | float]


class Exact:
    """The softmax of float32 rows, in float64."""

    def __init__(self, xp: ModuleType, x: Array) -> None:
        self.xp, self.is_peak = xp, xp.arange(x.shape[1]) == x.argmax(1)[:, None]
        shifted = widened(x) - widened(x.max(1, keepdims=True))
        self.log_p = shifted - xp.log1p(self._without_peak(xp.exp(shifted)))
        self.p = xp.exp(self.log_p)
        self.complement = self.others(self.p)

    def _without_peak(self, terms: Array) -> Array:
        return self.xp.where(self.is_peak, 0, terms).sum(1, keepdims=True)

    def others(self, terms: Array) -> Array:
        """For each element, the sum of the rest of its row."""
        return self.xp.where(self.is_peak, self._without_peak(terms), terms.sum(1, keepdims=True) - terms)

    def gradient_terms(self, op: str, dy: Array) -> tuple[Array, Array]:
        """dx is the first, which comes from an element's own dy, less the second."""
        if op == "softmax":
            return self.p * self.complement * dy, self.p * self.others(self.p * dy)
        return self.complement * dy, self.p * self.others(dy)


def _softmax(op: str, libraries: list[str], x: Array, exact: Exact) -> Iterator[Comparison]:
    xp, kernels = exact.xp, {library: array_kernels(op, library) for library in libraries}
    for library, (forward, _) in kernels.items():
        yield library, "forward", forward(x), exact.p if op == "softmax" else exact.log_p, 0
    noise = xp.asarray(np.random.default_rng(1).standard_normal(x.shape, np.float32))
    for dy in noise, xp.ones_like(x), exact.is_peak.astype(np.float32):
        dx, sensitivity = (
            xp.subtract(*exact.gradient_terms(op, widened(dy))),
            xp.add(*exact.gradient_terms(op, abs(widened(dy)))),
        )
        for library, (_, backward) in kernels.items():
            yield library, "backward", backward(x, dy), dx, sensitivity


def _torch_loss(x: Array, labels: Array) -> tuple[Array, Array]:
    logits = as_tensor(x).requires_grad_()
    loss = F.cross_entropy(logits, as_tensor(labels), reduction="none")
    return as_array(loss), as_array(torch.autograd.grad(loss.sum(), logits)[0])


def _loss(op: str, libraries: list[str], x: Array, exact: Exact) -> Iterator[Comparison]:
    xp, (rows, length) = exact.xp, x.shape
    # Every other row is predicted rightly.
    labels = xp.where(xp.arange(rows) % 2, x.argmax(1), xp.arange(rows) % length)
    is_label = xp.arange(length) == labels[:, None]
    kernels = {"gpuact": ga.cross_entropy.bind(reduction="none").value_and_grad, "torch": _torch_loss}
    for library in kernels.keys() & libraries:
        loss, dx = kernels[library](x, labels)
        yield library, "forward", loss, -exact.log_p[is_label], 0
        yield library, "backward", dx, xp.where(is_label, -exact.complement, exact.p), 0


def sample_rows(op: str, libraries: list[str], device: str) -> Errors:
    """On about four million elements of each kind of row."""
    xp, random = array_module(device), np.random.default_rng(0)
    errors: Errors = defaultdict(Worst)
    for length, spread in product(LENGTHS, SPREADS):
        x = xp.asarray(spread * random.standard_normal((2**22 // length, length), np.float32))
        compare = _softmax if op in SOFTMAXES else _loss
        for library, case, got, want, sensitivity in compare(op, libraries, x, Exact(xp, x)):
            arrays = [array.ravel() for array in (x, got, want, xp.zeros_like(want) + sensitivity)]
            for start in range(0, got.size, BLOCK):
                worst = worst_error(*(array[start : start + BLOCK] for array in arrays))
                errors[library, case, f"{length:,} from N(0, {spread}²)"] |= worst
    return dict(errors)
