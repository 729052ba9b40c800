"""A pool of threads that share a call's tiles.

Numba's own thread layers break under fork, under several Python threads or beside BLAS. Here the caller
publishes its call in the pool's shared memory and works on it as rank 0. Workers that are awake join in, each
from its own range of tiles so that it finds them in its cache next time, and whoever is early steals from the
others. A worker spins for a moment after each call and then sleeps on a lock, all without the GIL.
"""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable

import numpy as np
from numba import config, types

from ..isolation import isolated, start_thread
from . import compiler as cpu_compiler
from .compiler import native
from .memory import atomic_add, atomic_load, atomic_swap, load64, store64, yield_processor
from .quota import cpu_quota
from .tiles import call_at, run_tile

_MAX_THREADS = 256

_WORK_PER_THREAD = 48 * 1024
WORTH_SHARING = 2 * _WORK_PER_THREAD
_WORK_PER_WAKE = 1024 * 1024
"""Waking a worker is slow, so it waits until this much work has been done without one."""

_SPINS = 1000
"""How many times an idle worker looks for a call before it sleeps."""

# Byte offsets in the pool. Words that different threads write have cache lines of their own.
_LINE = 128
_LIMIT, _BUSY, _SOLO_WORK = 0, 8, 16
_EPOCH, _CALL, _TEAM = _LINE, _LINE + 8, _LINE + 16  # the epoch is odd while a call is open
_WORKING = 2 * _LINE
_NEXT_TILE, _STATE, _WAKE_LOCK = 3 * _LINE, 3 * _LINE + 64, 3 * _LINE + 72  # the first of one for each rank
_ABSENT, _AWAKE, _ASLEEP = range(3)

_new_lock = types.ExternalFunction("PyThread_allocate_lock", types.int64())
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.int64, types.int32))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))

_pool = np.zeros((3 + _MAX_THREADS) * _LINE // 8, np.int64)
POOL = _pool.ctypes.data


@native(no_cpython_wrapper=True)
def limit(pool: int) -> int:
    return load64(pool + _LIMIT)


@native(no_cpython_wrapper=True)
def team_for(pool: int, call: int, work: int) -> int:
    return min(limit(pool), call_at(call).tiles, work // _WORK_PER_THREAD)


@native(no_cpython_wrapper=True)
def _work(pool: int, rank: int) -> None:
    call, team = load64(pool + _CALL), load64(pool + _TEAM)
    for turn in range(team):
        owner = (rank + turn) % team
        counter, end = pool + _NEXT_TILE + owner * _LINE, call_at(call).tiles * (owner + 1) // team
        tile = atomic_add(counter, 1)
        while tile < end:
            run_tile(call, tile)
            tile = atomic_add(counter, 1)


@native(no_cpython_wrapper=True)
def run(pool: int, call: int, work: int) -> int:
    """Run every tile and return 0, or run none and return how many threads to `start` first."""
    tiles = call_at(call).tiles
    team = team_for(pool, call, work)
    if team > 1 and atomic_load(pool + _STATE + (team - 1) * _LINE) != _AWAKE:
        if atomic_add(pool + _SOLO_WORK, work) + work < _WORK_PER_WAKE:
            team = 1
        elif atomic_load(pool + _STATE + (team - 1) * _LINE) == _ABSENT:
            return team
        else:
            atomic_swap(pool + _SOLO_WORK, 0)
    if team <= 1 or atomic_swap(pool + _BUSY, 1):
        for tile in range(tiles):
            run_tile(call, tile)
        return 0
    for rank in range(team):
        store64(pool + _NEXT_TILE + rank * _LINE, tiles * rank // team)
    store64(pool + _CALL, call)
    store64(pool + _TEAM, team)
    atomic_add(pool + _EPOCH, 1)
    for rank in range(1, team):
        if atomic_load(pool + _STATE + rank * _LINE) == _ASLEEP:
            atomic_swap(pool + _STATE + rank * _LINE, _AWAKE)
            _release(load64(pool + _WAKE_LOCK + rank * _LINE))
    _work(pool, 0)
    atomic_add(pool + _EPOCH, 1)
    spins = 0
    while atomic_load(pool + _WORKING):
        spins += 1
        if spins > 16 * _SPINS:  # a worker may have lost its core in the middle of a tile
            yield_processor()
    atomic_swap(pool + _BUSY, 0)
    return 0


def _worker() -> Callable[[int, int], None]:
    def serve(pool: int, rank: int) -> None:
        wake_lock, seen, spins = _new_lock(), 0, 0
        _acquire(wake_lock, 1)
        store64(pool + _WAKE_LOCK + rank * _LINE, wake_lock)
        while True:
            epoch = atomic_load(pool + _EPOCH)
            if epoch % 2 and epoch != seen and rank < load64(pool + _TEAM):
                atomic_add(pool + _WORKING, 1)
                if atomic_load(pool + _EPOCH) == epoch:
                    _work(pool, rank)
                atomic_add(pool + _WORKING, -1)
                seen, spins = epoch, 0
            elif spins < _SPINS:
                spins += 1
                yield_processor()
            else:
                atomic_swap(pool + _STATE + rank * _LINE, _ASLEEP)
                _acquire(wake_lock, 1)
                spins = 0

    return serve


@isolated
def start(team: int) -> None:
    """See that the pool has enough workers for a team of this size."""
    serve = cpu_compiler.build(_worker, signature=(types.int64,) * 2, nogil=True).call

    def run_worker(
        pool: np.ndarray, rank: int
    ) -> None:  # holds the pool's memory, even past interpreter exit
        serve(POOL, rank)

    for rank in range(1, team):
        state = (_STATE + rank * _LINE) // 8
        if _pool[state] == _ABSENT:
            _pool[state] = _AWAKE
            # With no thread to be had, as at shutdown, the others do this worker's share.
            start_thread(run_worker, _pool, rank)


if sys.platform != "win32":
    # A forked child has none of its parent's workers.
    os.register_at_fork(after_in_child=lambda: _pool[_BUSY // 8 :].fill(0))


def get_num_threads() -> int:
    """The most threads that one call on NumPy arrays uses."""
    return int(_pool[_LIMIT // 8])


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for one call on NumPy arrays. No result depends on it."""
    if operator.index(n) < 1:
        raise ValueError(f"n is {n}; the number of threads must be at least 1")
    _pool[_LIMIT // 8] = min(n, _MAX_THREADS)


def _default_threads() -> int:
    for name in ("GPUACT_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP allows a list, with one number for each level of nesting.
        text = os.environ.get(name, "").partition(",")[0].strip()
        if text.isdecimal() and int(text):
            return int(text)
        if text and name == "GPUACT_NUM_THREADS":
            raise ValueError(f"{name} is {text!r}; set it to a whole number of at least 1")
    return int(min(config.NUMBA_DEFAULT_NUM_THREADS, cpu_quota()))


set_num_threads(_default_threads())
