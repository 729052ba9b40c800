"""What the CUDA kernels do on the shapes of real models, counted in the emulator. None of it is a speed.

Rows keep their real lengths. Where kernels must run, there are only a few rows.
"""

import math

import numpy as np
import pytest

import gpuact as ga
from tests import emulator
from tests.arrays import as_tuple, assert_close, normal
from tests.backends import needs_emulator
from tests.emulator.driver import MULTIPROCESSORS
from tests.emulator.meters import WARP_SIZE

pytestmark = needs_emulator

LLAMA_3, GPT_2, LLAMA_2, GEMMA = 128_256, 50_257, 32_000, 262_144
"""Vocabularies."""

VIT_TOKENS = 197
EDGES = 2 * 14
"""The most bytes of a run that lie outside its whole 16-byte pieces."""


@ga.activation
def scaled_twice(x, row, column, gain):
    return gain * x * row + column


def table(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def halves(*shapes):
    return [normal(shape, np.float16, seed) for seed, shape in enumerate(shapes)]


def labelled(*shape):
    """Logits with their classes along axis 1, and labels."""
    return *halves(shape), np.random.default_rng(0).integers(shape[1], size=shape[:1] + shape[2:])


def there_and_back(op, **params):
    """The first array's gradient takes its place, so every large array is as misaligned as that one."""

    def call(x, *others):
        y, pullback = op.vjp(x, *others, out=x, **params)
        return pullback(y, out=(x, None) if others else x)

    return call


class Run:
    """A call's launches with their counts. Its results must be the CPU's."""

    def __init__(self, cuda, call, *arrays):
        self.inputs = list(map(cuda.put, arrays))
        with emulator.recording(counts=True) as self.launches:
            self.results = as_tuple(call(*self.inputs))
        self.counts = [launch.counts for launch in self.launches]
        for got, want in zip(cuda.get(self.results), as_tuple(call(*map(np.array, arrays))), strict=True):
            assert_close(got, want, want.dtype.type)

    def moved(self, direction, array, sizes=(1, 2, 4, 8, 16)):
        start = array.data.mem.ptr
        return sum(getattr(counts, direction)[start, size] for counts in self.counts for size in sizes)

    def executed(self, *names):
        return sum(
            n for counts in self.counts for opcode, n in counts.opcodes.items() if opcode.startswith(names)
        )


def planned(cuda, call, *shapes):
    """The launches for arrays of any size. A shape in a list is that of labels."""
    with emulator.recording(executes=False) as launches:
        call(*(cuda.xp.empty(shape, np.int64 if type(shape) is list else np.float16) for shape in shapes))
    return launches


# Wide accesses

GELU_BIAS, CHANNEL_BIAS = ga.bias_act.bind(activation="gelu"), ga.bias_act.bind(activation="relu", axis=1)

# A call, its shapes, and how many runs may have edges of their own.
RAGGED = {
    "an odd size": (ga.gelu, [(GPT_2,)], 1),
    "a view from an odd element": (lambda x: ga.gelu.inplace(x[3:]), [(GPT_2,)], 1),
    "rows with gaps": (lambda x: ga.gelu.inplace(x[:, 1:VIT_TOKENS]), [(9, 201)], 9),
    "rows of 64 bytes": (lambda x: ga.gelu.inplace(x[:, 1:33]), [(40, 35)], 40),
    "a mask on ragged rows": (lambda x: ga.relu.vjp(x)[1](x), [(9, VIT_TOKENS)], 1),
    "a mask on an offset view": (lambda x: there_and_back(ga.relu)(x[3:]), [(GPT_2,)], 3),
    "a bias on GPT-2's logits": (GELU_BIAS, [(3, GPT_2), (GPT_2,)], 3),
    "a bias on three channels": (GELU_BIAS, [(999, 3), (3,)], 1),
    "a bias on 14x14 maps, with its mask": (there_and_back(CHANNEL_BIAS), [(17, 5, 14, 14), (5,)], 1),
    "a bias on 7x7 maps, with its mask": (there_and_back(CHANNEL_BIAS), [(17, 5, 7, 7), (5,)], 1),
    "a bias gradient on ragged rows": (GELU_BIAS.backward, [(51, 197), (197,), (51, 197)], 1),
    "softmax over a ViT's tokens": (ga.softmax, [(2, 9, VIT_TOKENS)], 18),
    "softmax over GPT-2's vocabulary": (ga.softmax, [(3, GPT_2)], 3),
    "its gradient": (ga.softmax.backward, [(9, VIT_TOKENS)] * 2, 9),
    "softmax over channels": (ga.softmax.bind(axis=1), [(2, 21, 16, 16)], 0),
}


@table(RAGGED)
def test_all_but_the_edges_move_16_bytes_at_a_time(cuda, case):
    call, shapes, runs = case
    run = Run(cuda, call, *halves(*shapes))
    # An edge's lanes outside the run read an element inside it again, so it may load a whole pack's worth.
    assert run.moved("loaded", run.inputs[0], (1, 2, 4, 8)) <= 2 * 16 * runs * len(run.launches)
    assert run.moved("stored", run.results[0], (1, 2, 4, 8)) <= EDGES * runs * len(run.launches)
    assert run.executed("atom", "red") == 0


def test_an_input_that_is_misaligned_beside_its_result_is_read_wide_too(cuda):
    """As where a vocabulary is padded."""
    run = Run(cuda, lambda x: ga.softmax(x[:, :1001]), *halves((8, 1024)))
    assert run.moved("loaded", run.inputs[0], (1, 2, 4, 8)) <= 4 * 16 * 8
    assert run.moved("stored", run.results[0], (1, 2, 4, 8)) <= EDGES * 8


def with_gaps(op, *others):
    return lambda x, dy: op.backward(x[:, :771], *[other(x).copy() for other in others], dy[:, :771])


# A thread keeps its columns from row to row, while the rows start at different places within 16 bytes.
DRIFTING = {
    "softmax over the classes of 33x33 maps": (ga.softmax.bind(axis=1), [(2, 21, 33, 33)], 42),
    "over the channels of 14x14 maps": (ga.log_softmax.bind(axis=1), [(2, 100, 14, 14)], 200),
    "a bias gradient on rows with gaps": (with_gaps(GELU_BIAS, lambda x: x[0, :771]), [(51, 777)] * 2, 51),
    "sums along and across them": (
        with_gaps(scaled_twice, lambda x: x[:, :1], lambda x: x[0, :771], lambda x: x[0, 0]),
        [(51, 777)] * 2,
        51,
    ),
}


@table(DRIFTING)
def test_drifting_rows_are_narrow_only_at_the_edges_of_a_run_or_a_warp(cuda, case):
    call, shapes, runs = case
    run = Run(cuda, call, *halves(*shapes))
    result = run.results[0]
    assert run.moved("loaded", run.inputs[0], (1, 2, 4, 8)) <= 4 * 16 * runs
    assert run.moved("stored", result, (1, 2, 4, 8)) <= EDGES * runs + result.nbytes / WARP_SIZE
    assert run.moved("stored", result) == result.nbytes


def test_aligned_rows_of_an_odd_length_leave_aligned_partial_totals(cuda):
    def call(x, dy):
        return GELU_BIAS.backward(x[:, :771], x[0, :771], dy[:, :771], out=(dy[:, :771], None))

    run = Run(cuda, call, *halves((70, 776), (70, 776)))
    assert run.moved("stored", run.results[0], (1, 2, 4, 8)) <= EDGES * 70


TRANSPOSED, RAGGED_SQUARES = [(96, 136), (136, 96)], [(577, 577)] * 2
"""A vision transformer has 577 tokens at 384 pixels."""

STRIDED = {
    "interleaved gates": (lambda x: ga.swiglu(x[:, ::2], x[:, 1::2]), [(4, 2 * 2880)]),
    "their gradients": (
        lambda x, dy: ga.swiglu.backward(x[:, ::2], x[:, 1::2], dy, out=(x[:, ::2], x[:, 1::2])),
        [(4, 2 * 2880), (4, 2880)],
    ),
    "a transposed dy": (lambda x, dy: ga.gelu.backward(x, dy.T), TRANSPOSED),
    "with a bias": (lambda x, dy, b: GELU_BIAS.backward(x, b, dy.T)[0], [*TRANSPOSED, (136,)]),
    "in softmax": (lambda x, dy: ga.softmax.backward(x, dy.T), TRANSPOSED),
    "on ragged rows": (lambda x, dy: ga.gelu.backward(x, dy.T), RAGGED_SQUARES),
    "ragged, with a bias": (lambda x, dy: GELU_BIAS.backward(x, x[0].copy(), dy.T)[0], RAGGED_SQUARES),
    "ragged, in softmax": (lambda x, dy: ga.softmax.backward(x, dy.T), RAGGED_SQUARES),
}


@table(STRIDED)
def test_a_warp_uses_half_of_each_sector_that_it_touches(cuda, case):
    call, shapes = case
    run = Run(cuda, call, *halves(*shapes))
    for start in (array.data.mem.ptr for array in (*run.inputs[:2], *run.results)):
        assert 2 * run.counts[0].used[start] >= run.counts[0].touched[start] > 0


# Rows


@pytest.mark.parametrize(
    "shape",
    [
        (40, 10),
        (24, VIT_TOKENS),
        (3, 4096),
        (2, LLAMA_2),
        (2, GPT_2),
    ],
    ids=str,
)
def test_a_row_that_fits_is_read_once_and_exp_is_computed_once(cuda, shape):
    run = Run(cuda, ga.softmax, *halves(shape))
    edges = shape[0] * 16 * (shape[1] % 8 != 0)
    assert len(run.launches) == 1
    assert run.moved("loaded", run.inputs[0]) <= 2 * (math.prod(shape) + edges)
    assert math.prod(shape) <= run.executed("ex2") <= math.prod(shape) + edges


ROW_CALLS = {
    "softmax": ga.softmax,
    "softmax.backward": lambda x, **params: ga.softmax.backward(x, x.copy(), **params),
    "logsumexp": ga.logsumexp,
}


@table(ROW_CALLS)
@pytest.mark.parametrize(
    ("shape", "axis", "most"),
    [
        ((2, 4096), 1, 1),
        ((1, GEMMA), 1, 2),
        ((2, 21, 16, 16), 1, 1),
        ((4096, 32), 0, 2),
    ],
    ids=str,
)
def test_any_row_takes_at_most_two_launches_and_two_reads(cuda, case, shape, axis, most):
    run = Run(cuda, lambda x: case(x, axis=axis), *halves(shape))
    assert len(run.launches) <= most
    assert run.moved("loaded", run.inputs[0]) <= most * run.inputs[0].nbytes


@pytest.mark.parametrize("shape", [(8, 1000), (2, LLAMA_2), (2, LLAMA_3), (2, 21, 16, 16)], ids=str)
def test_the_loss_reads_its_logits_once_and_so_does_its_pullback(cuda, shape):
    forward = Run(cuda, ga.cross_entropy.bind(axis=1), *labelled(*shape))
    logits, labels = forward.inputs
    assert forward.moved("loaded", logits) == logits.nbytes
    with emulator.recording(counts=True) as forward.launches:
        _, pullback = ga.cross_entropy.vjp(logits, labels, axis=1)
        dlogits = pullback(1.0)
    forward.counts = [launch.counts for launch in forward.launches]
    assert forward.moved("loaded", logits) == 2 * logits.nbytes
    assert (forward.moved("stored", dlogits), forward.moved("loaded", dlogits)) == (logits.nbytes, 0)


# Launches, at full size


def with_bias(op, shape, axis=-1):
    return op.bind(axis=axis).backward, shape, (shape[axis],), shape


# The calls, and the shapes of their arrays.
SUMS = {
    "BERT's bias": with_bias(GELU_BIAS, (512, 768)),
    "a large batch": with_bias(GELU_BIAS, (65_536, 4096)),
    "GPT-2's logits": with_bias(GELU_BIAS, (21, GPT_2)),
    "three channels": with_bias(GELU_BIAS, (400_000, 3)),
    "7x7 maps": with_bias(GELU_BIAS, (32, 2048, 7, 7), 1),
    "one image": with_bias(GELU_BIAS, (1, 3, 600, 600), 1),
    "one weight": (ga.prelu.backward, (10**6,), (1,), (10**6,)),
    "rows, columns and all": (scaled_twice.backward, (2048, 512), (2048, 1), (512,), (), (2048, 512)),
}
LARGE = {
    "elementwise": (ga.gelu, (10**6,)),
    "attention": (ga.softmax, (32, VIT_TOKENS, VIT_TOKENS)),
    "one row": (ga.softmax, (10**6,)),
    "a few of Llama 2's rows": (ga.softmax, (32, LLAMA_2)),
    "a few of Llama 3's": (ga.softmax, (8, LLAMA_3)),
    "many of them": (ga.softmax, (8192, LLAMA_3)),
    "channels": (ga.softmax.bind(axis=1), (4, 1000, 16, 16)),
    "columns": (ga.softmax.bind(axis=0), (125_000, 8)),
}


@table(SUMS | LARGE)
def test_two_launches_are_enough_and_give_every_multiprocessor_work(cuda, case):
    launches = planned(cuda, *case)
    passes = launches[:1] if case in SUMS.values() else launches
    assert len(launches) <= 2
    assert min(launch.blocks for launch in passes) >= MULTIPROCESSORS


def test_the_loss_on_a_few_rows_gives_every_multiprocessor_work(cuda):
    launches = planned(cuda, ga.cross_entropy.value_and_grad, (8, LLAMA_3), [8])
    assert sum(launch.blocks >= MULTIPROCESSORS for launch in launches) == 2


def test_sums_of_every_pattern_read_each_large_array_once(cuda):
    run = Run(cuda, scaled_twice.backward, *halves((70, 520), (70, 1), (520,), (), (70, 520)))
    assert [run.moved("loaded", array) for array in run.inputs[::4]] == [2 * 70 * 520] * 2
