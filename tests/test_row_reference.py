"""The reference for the row ops agrees with PyTorch in float64."""

import itertools

import numpy as np
import pytest

import gpuact as ga
from tests import row_reference as reference
from tests.arrays import normals

torch = pytest.importorskip("torch", reason="needs torch")


def assert_agrees(exact, function, x, dy):
    x = torch.tensor(x, requires_grad=True)
    y = function(x)
    (dx,) = torch.autograd.grad(y, x, torch.tensor(dy))
    for ours, theirs in zip(exact, (y.detach(), dx), strict=True):
        np.testing.assert_allclose(ours.value, theirs.numpy(), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("op", [ga.softmax, ga.log_softmax], ids=str)
def test_softmax(op):
    (x, dy), where = normals((3, 5, 9), (3, 5, 9), dtype=np.float64), np.arange(9) % 3 < 2
    left_out = ~(torch.tensor(where) & torch.ones(5, 9, dtype=torch.bool).tril(4))

    def function(x):
        y = getattr(torch, op.name)((0.3 * x).masked_fill(left_out, -np.inf), -1)
        return torch.where(left_out, y.detach(), y)

    assert_agrees(reference.softmax(op, x, dy, scale=0.3, where=where, causal=True), function, x, dy)


def test_logsumexp():
    x, dy = normals((3, 5, 9), (3, 9), dtype=np.float64)
    assert_agrees(reference.logsumexp(x, dy, axis=1), lambda x: x.logsumexp(1), x, dy)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("softcap", "z_loss"), [(None, 0), (4, 0.01)])
@pytest.mark.parametrize(
    ("weight", "smoothing"), list(itertools.product([np.ones(9), np.arange(9.0)], [0, 0.2]))
)
def test_cross_entropy(reduction, softcap, z_loss, weight, smoothing):
    x, dy = normals((6, 9, 5), (6, 5) if reduction == "none" else (), dtype=np.float64)
    labels = reference.random_labels(x, axis=1)
    importance = torch.tensor(np.where(labels < 0, 0, weight[labels.clip(0)]))
    params = {"reduction": reduction, "label_smoothing": smoothing}

    def function(x):
        z = softcap * torch.tanh(x / softcap) if softcap else x
        penalty = z_loss * importance * z.logsumexp(1) ** 2
        penalty = {"none": penalty, "sum": penalty.sum(), "mean": penalty.sum() / importance.sum()}[reduction]
        loss = torch.nn.functional.cross_entropy(z, torch.tensor(labels), torch.tensor(weight), **params)
        return loss + penalty

    exact = reference.cross_entropy(
        x, labels, dy, axis=1, weight=weight, softcap=softcap, z_loss=z_loss, **params
    )
    assert_agrees(exact, function, x, dy)
