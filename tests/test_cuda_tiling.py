"""However the CUDA planner cuts a loop up, the results are the CPU's."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import as_tuple, assert_close, assert_equal
from tests.backends import smaller_gpu

LENGTHS = [1, 2, 3, 7, 8, 17, 32, 49, 64, 130, 197, 1031]


@ga.activation
def affine(x, scale, shift):
    return x * scale + shift


class Draw:
    """Seeded arrays of small whole numbers, whose sums are exact, in layouts of every sort."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype, self.shape = rng.choice([np.float16, np.float16, np.float32, np.float64]), (10**5,)
        while np.prod(self.shape) > 60_000:
            self.shape = tuple(rng.choice(LENGTHS, rng.integers(1, 5)).tolist())
        self.axis = int(rng.integers(len(self.shape)))

    def array(self, shape=None, low=-2, high=3, dtype=None):
        """Memory, and how to get the view of it."""
        rng, shape = self.rng, self.shape if shape is None else shape
        order = rng.permutation(len(shape)) if rng.random() < 0.15 else np.arange(len(shape))
        start, gap, step = rng.choice([0, 0, 3]), rng.choice([0, 0, 0, 5, 8]), rng.choice([1] * 9 + [2])
        *outer, last = np.take(shape, order) if shape else (1,)
        stored = (*outer, last * step + gap)
        memory = rng.integers(low, high, start + np.prod(stored)).astype(dtype or self.dtype)

        def view(memory):
            cut = memory[start:].reshape(stored)[..., : last * step : step]
            return cut.transpose(*np.argsort(order)) if shape else cut.reshape(())

        return memory, view

    def broadcast(self):
        return self.array(tuple(n if self.rng.random() < 0.5 else 1 for n in self.shape))

    def along_axis(self):
        return self.array((self.shape[self.axis],))

    def labels(self):
        shape = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        return self.array(shape, 0, self.shape[self.axis], np.int64)


def masked_bias(draw):
    def call(x, bias, dy, out):
        y, pullback = ga.bias_act.vjp(x, bias, activation="relu", axis=draw.axis, out=out)
        return y, *pullback(dy)

    return call, draw.array(), draw.along_axis(), draw.array(), draw.array()


def sums(draw):
    return affine.backward, draw.array(), draw.broadcast(), draw.broadcast(), draw.array()


def rows(draw):
    return lambda x, dy: ga.softmax.backward(x, dy, axis=draw.axis, out=dy), draw.array(), draw.array()


def loss(draw):
    def call(logits, labels):
        y, pullback = ga.cross_entropy.vjp(logits, labels, axis=draw.axis, reduction="none")
        return y, pullback(1.0)

    return call, draw.array(), draw.labels()


def gates(draw):
    def call(gate, up, dy, dgate, dup):
        return ga.gated.backward(gate, up, dy, activation="identity", out=(dgate, dup))

    return call, *(draw.array() for _ in range(5))


@contextlib.contextmanager
def wide_indices():
    """As for arrays of billions of elements."""
    from gpuact.kernels.cuda.planning import runs, sums

    with mock.patch.object(runs, "NARROW_LIMIT", 0), mock.patch.object(sums, "NARROW_LIMIT", 0):
        yield


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("case", [masked_bias, sums, rows, loss, gates])
def test_any_layout_on_a_small_gpu(cuda, case, seed):
    call, *arrays = case(Draw(seed))
    want = as_tuple(call(*(view(memory.copy()) for memory, view in arrays)))
    indices = wide_indices() if seed % 4 == 3 else contextlib.nullcontext()
    with smaller_gpu(multiprocessors=1, shared_bytes=[48 * 1024, 16 * 1024][seed % 2]), indices:
        got = as_tuple(cuda.get(call(*(view(cuda.put(memory)) for memory, view in arrays))))
    for a, b in zip(got, want, strict=True):
        if case in (masked_bias, sums, gates):
            assert_equal(a, b)
        else:
            assert_close(a, b, b.dtype.type, scale=8)
