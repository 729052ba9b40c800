"""Shares a call's tiles among another library's OpenMP threads, in place of our own.

Those threads spin for milliseconds after each of its operations, and would keep ours from their cores.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types

from ..llvm.intrinsics import instruction
from ..llvm.target import I64
from . import compiler, threads
from .compiler import native
from .memory import call_c, record, stack_space, viewer
from .tiles import call_at, run_tile

_FUNCTIONS = "GOMP_parallel", "omp_get_max_threads", "omp_get_num_threads", "omp_get_thread_num"
_RUNTIME = record(**dict.fromkeys(_FUNCTIONS, np.int64), share=np.int64)
_REGION = record(result=np.int64, runtime=np.int64, call=np.int64, team=np.int64)
_runtime_at, _region_at, _reserve_region = viewer(_RUNTIME), viewer(_REGION), stack_space(_REGION.itemsize)


def runtime_of(library: str) -> np.ndarray | None:
    """The OpenMP runtime that a loaded library uses, if it has one with GCC's interface."""
    functions = [getattr(ctypes.CDLL(library), name, None) for name in _FUNCTIONS]
    if None in functions:
        return None
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)  # type: ignore[arg-type]
    runtime = np.array((*addresses, compiler.build(_share, signature=()).address), _RUNTIME)
    if sys.platform != "win32":
        # A forked child would wait for ever for its parent's threads.
        os.register_at_fork(after_in_child=lambda: runtime.fill(0))
    return runtime


@instruction(returns=types.int64)
def _region(builder: ir.IRBuilder) -> ir.Value:
    """OpenMP's one argument, which arrives where Numba's calling convention has the place for the result."""
    return builder.ptrtoint(builder.function.args[0], I64)


@native(no_cpython_wrapper=True)
def _ask(function: int) -> int:
    return np.int32(call_c(function, 0, 0, 0, 0))  # type: ignore[return-value]


def _share() -> Callable[[], None]:
    def share() -> None:
        region = _region_at(_region())
        runtime, tiles = _runtime_at(region.runtime), call_at(region.call).tiles
        rank, team = _ask(runtime.omp_get_thread_num), min(region.team, _ask(runtime.omp_get_num_threads))
        for tile in range(tiles * rank // team, min(tiles, tiles * (rank + 1) // team)):
            run_tile(region.call, tile)

    return share


@native(no_cpython_wrapper=True)
def run(runtime: int, pool: int, call: int, work: int) -> int:
    """As `threads.run`, which it falls back on where there is no runtime."""
    if not (runtime and _runtime_at(runtime).share):
        return threads.run(pool, call, work)
    team = threads.team_for(pool, call, work)
    if team <= 1 or _ask(_runtime_at(runtime).omp_get_max_threads) == 1:
        return threads.run(pool, call, 0)
    address = _reserve_region()
    region = _region_at(address)
    region.runtime, region.call, region.team = runtime, call, team
    # Asking for fewer than all of its threads would have OpenMP end the others, and start them again later.
    call_c(_runtime_at(runtime).GOMP_parallel, _runtime_at(runtime).share, address, 0, 0)
    return 0
