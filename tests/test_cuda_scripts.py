"""On a GPU one plan serves many sizes. It must launch just what a plan for each size would."""

from unittest import mock

import numpy as np
import pytest

import gpuact as ga
from gpuact.runtime import planning
from tests import emulator
from tests.arrays import as_tuple, assert_close, normal, there_and_back
from tests.backends import needs_emulator, smaller_gpu


def halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 : x.shape[-1] // 2 * 2]


# Each takes x, a vector as long as its rows, and a label for each row.
CALLS = {
    "gelu": lambda x, vector, labels: ga.gelu(x),
    "in place": lambda x, vector, labels: ga.silu.backward_inplace(x, x),
    "halves": lambda x, vector, labels: ga.swiglu(*halves(x)),
    "into halves": lambda x, vector, labels: ga.swiglu.backward(
        *halves(x), halves(x)[0].copy(), out=halves(x)
    ),
    "bias": lambda x, vector, labels: ga.bias_act.backward(x, vector, x, activation="gelu"),
    "mask": lambda x, vector, labels: there_and_back(ga.bias_act.bind(activation="relu"), x, vector),
    "causal softmax": lambda x, vector, labels: there_and_back(ga.softmax.bind(causal=True), x),
    "columns": lambda x, vector, labels: ga.log_softmax(x, axis=1),
    "loss": lambda x, vector, labels: there_and_back(ga.cross_entropy, x, labels),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def counting_plans():
    return mock.patch.object(planning, "plan_call", wraps=planning.plan_call)


def unfilled(cupy, shape):
    return cupy.empty(shape, np.float16), cupy.empty(shape[-1], np.float16), cupy.empty(shape[:-1], np.int64)


@each_call
def test_new_sizes_give_the_cpus_results(cuda, call):
    for shape in (3, 17, 40), (4, 19, 40), (5, 18, 48), (2, 21, 43), (3, 22, 45), (1, 23, 45), (3, 3, 3):
        arrays = normal(shape), normal(shape[-1], seed=1), np.ones(shape[:-1], np.int64)
        got = as_tuple(cuda.call(call, *arrays))
        for a, b in zip(got, as_tuple(call(*arrays)), strict=True):
            assert_close(a, b, np.float32, scale=float(abs(b[np.isfinite(b)]).max()) * 16)


@needs_emulator
@each_call
def test_a_script_launches_what_a_fresh_plan_would(cuda, call):
    def launched(shape):
        with emulator.recording(executes=False) as launches:
            results = as_tuple(call(*unfilled(cuda.xp, shape)))
        # Only addresses are as large as that.
        sizes = [[n for n in launch.arguments if abs(n) < 2**36] for launch in launches]
        return [launch[:4] for launch in launches], sizes, [(x.shape, x.strides) for x in results]

    rng = np.random.default_rng(0)
    shapes = [
        (rng.integers(2, 5), rng.integers(200, 400), rng.choice([768, 776, 784, 777, 779])) for _ in range(24)
    ]
    with counting_plans() as plans:
        replayed = [launched(tuple(map(int, shape))) for shape in shapes]
    with counting_plans() as fresh_plans:
        for shape, got in zip(shapes, replayed, strict=True):
            with smaller_gpu():
                assert got == launched(tuple(map(int, shape)))
    assert plans.call_count < fresh_plans.call_count


@needs_emulator
@each_call
def test_a_few_plans_serve_every_length_of_sequence(cuda, call):
    with emulator.recording(executes=False), smaller_gpu(), counting_plans() as plans:
        for length in range(520, 1020):
            call(*unfilled(cuda.xp, (4, length, 768)))
    assert 1 <= plans.call_count <= 12


def test_a_familiar_call_is_still_checked(cuda):
    x, bias = cuda.put(normal((6, 8))), cuda.put(normal(8))
    (
        ga.bias_act(x, bias, activation="relu"),
        ga.relu(x, out=cuda.put(normal((6, 8)))),
        ga.softmax(x, where=x[0].astype(bool)),
    )
    _, pullback = ga.relu.vjp(x)
    pullback(x)
    with pytest.raises(ValueError, match=r"has shape \(7,\) but x has shape \(6, 8\)"):
        ga.bias_act(x, bias[:7], activation="relu")
    with pytest.raises(ValueError, match=r"out has shape \(5, 8\)"):
        ga.relu(x, out=cuda.put(normal((5, 8))))
    with pytest.raises(ValueError, match=r"dy has shape \(5, 8\)"):
        pullback(x[:5])
    with pytest.raises(TypeError, match="2 positional arguments"):
        ga.relu(x, cuda.put(normal((6, 8))))
    with pytest.raises(TypeError, match="2 positional arguments"):
        ga.softmax(x, x[0].astype(bool))


def test_arrays_that_were_apart_may_overlap_once_they_are_longer(cuda):
    for length in 16, 24, 32, 40, 100:
        x = normal(200)
        placed = cuda.put(x)
        ga.cube(placed[:length], out=placed[32 : 32 + length])
        assert_close(cuda.get(placed)[32 : 32 + length], ga.cube(x[:length]), np.float32)
