"""The ways to call gpuact, and the floors that they are held against."""

import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import gpuact as ga
from benchmarks.cells import Cell, Contender, Entrant
from benchmarks.data import array_module, operands
from benchmarks.ops import Array, gpuact_op
from benchmarks.peers import train


def plain(cell: Cell, library: str = "array") -> Contender:
    op, (*inputs, dy) = gpuact_op(cell.op), operands(cell, library)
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


def on_range(spread: str) -> Entrant:
    return lambda cell: plain(replace(cell, variant=spread))


def copy(cell: Cell) -> Contender:
    return Contender(operands(cell)[0].copy)


def copy_with_out(cell: Cell) -> Contender:
    x = operands(cell)[0]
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


def with_launch_shape(threads: int, vectors: int) -> Entrant:
    @contextmanager
    def setting() -> Iterator[None]:
        from gpuact.kernels.cuda import launch as cuda_launch

        defaults = dict(cuda_launch._tuning)
        cuda_launch.tune(threads=threads, vectors=vectors)
        try:
            yield
        finally:
            cuda_launch.tune(**defaults)

    return lambda cell: plain(cell)._replace(setting=setting)


def newly_defined(cell: Cell) -> Contender:
    x = operands(cell)[0]

    def define_and_run() -> Array:
        scale = 1 + random.random()  # a constant that no cache has seen

        @ga.activation
        def telu(x: Array) -> Array:
            return x * np.tanh(np.exp(scale * x))

        return telu(x)

    return Contender(define_and_run)


def _new_process(*arguments: str) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *arguments], cwd=Path(__file__).parents[1], check=True)


def start_gpuact(cell: Cell) -> Contender:
    first_call = f"gpuact.{cell.op}(numpy.ones({cell.size}, '{cell.dtype}'))"
    return Contender(_new_process("-c", f"import numpy, gpuact; {first_call}"))


def start_numba(cell: Cell) -> Contender:
    return Contender(_new_process(str(Path(__file__).with_name("bare_numba.py"))))
