"""The ways to call gpuact, and the floors that they are held against."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import permutations
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np

import gpuact as ga
from benchmarks import tunings
from benchmarks.cells import Cell, Contender, Entrant
from benchmarks.data import array_module, operands
from benchmarks.ops import gpuact_op
from benchmarks.peers import train
from benchmarks.vocabulary import Array


def plain(cell: Cell, library: str = "array", package: ModuleType = ga) -> Contender:
    op, (*inputs, dy) = gpuact_op(cell.op, package), operands(cell, library)
    match cell.direction:
        case "forward":
            return Contender(partial(op, *inputs))
        case "backward":
            return Contender(partial(op.backward, *inputs, dy))
        case "from_output":
            return Contender(partial(op.backward_from_output, op(*inputs), dy))
    return Contender(partial(train, op.vjp, *inputs, dy))


def on_tensors(cell: Cell) -> Contender:
    return plain(cell, "torch")


def with_out(cell: Cell) -> Contender:
    call = plain(cell).call
    return Contender(partial(call, out=call()))


def in_place(cell: Cell) -> Contender:
    op, (x, dy) = gpuact_op(cell.op), operands(cell)
    original, method = (
        (x, op.inplace) if cell.direction == "forward" else (dy, partial(op.backward_inplace, x))
    )
    target = original.copy()
    # Applied again and again to its own result, an activation would drift to zero or infinity.
    restore = partial(array_module(cell.device).copyto, target, original)
    return Contender(partial(method, target), restore=restore)


def through_vjp(cell: Cell) -> Contender:
    op, (*inputs, dy) = gpuact_op(cell.op), operands(cell)
    return Contender(
        partial(op.vjp, *inputs) if cell.direction == "forward" else partial(op.vjp(*inputs)[1], dy)
    )


def value_and_grad(cell: Cell) -> Contender:
    return Contender(partial(gpuact_op(cell.op).value_and_grad, *operands(cell)[:-1]))


def value_and_grad_in_place(cell: Cell) -> Contender:
    original, labels, _ = operands(cell)
    logits = original.copy()
    restore = partial(array_module(cell.device).copyto, logits, original)
    return Contender(partial(gpuact_op(cell.op).value_and_grad, logits, labels, out=logits), restore=restore)


def on_range(spread: str) -> Entrant:
    return lambda cell: plain(replace(cell, variant=spread))


def copy(cell: Cell) -> Contender:
    return Contender(operands(cell)[0].copy)


def copy_with_out(cell: Cell) -> Contender:
    x = operands(replace(cell, variant=""))[0]
    return Contender(partial(array_module(cell.device).copyto, x.copy(), x))


def three_matmuls(cell: Cell) -> Contender:
    x, w, _, dy = operands(cell)
    return Contender(lambda: (x @ w, dy @ w.T, x.T @ dy))


def after_matmul(cell: Cell) -> Contender:
    x, w, *_ = operands(cell)
    w = w / len(w) ** 0.5
    return Contender(lambda: ga.gelu(x @ w))


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = ga.get_num_threads()
    ga.set_num_threads(1)
    try:
        yield
    finally:
        ga.set_num_threads(threads)


def after_matmul_on_one_thread(cell: Cell) -> Contender:
    return after_matmul(cell)._replace(setting=_one_thread)


def tuned(tuning: tunings.Tuning) -> Entrant:
    return lambda cell: plain(cell)._replace(setting=partial(tunings.applied, tuning))


@contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GPUACT_CACHE_DIR=folder):
        yield


def newly_defined(cell: Cell) -> Contender:
    """Each call has a formula that nothing has seen. A new constant would not do: it needs no new kernel."""
    (*inputs, dy), functions = operands(cell), permutations([np.tanh, np.exp, np.sin, np.cos, np.expm1], 2)

    def define_and_run() -> Array:
        f, g = next(functions)
        if len(inputs) == 1:
            op = ga.activation(lambda x: x * f(g(x)))
        else:
            op = ga.activation(lambda x, alpha, gamma, beta: gamma * f(g(alpha * x)) + beta)
        return op(*inputs), op.backward(*inputs, dy)

    return Contender(define_and_run, setting=_empty_cache)


def _new_process(*arguments: str) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *arguments], cwd=Path(__file__).parents[1], check=True)


def start_gpuact(cell: Cell) -> Contender:
    first_call = f"gpuact.{cell.op}(numpy.ones({cell.size}, '{cell.dtype}'))"
    return Contender(_new_process("-c", f"import numpy, gpuact; {first_call}"))


def start_numba(cell: Cell) -> Contender:
    return Contender(_new_process(str(Path(__file__).with_name("bare_numba.py"))))
