"""Shares a call's tiles among threads.

Numba's own thread layers break under fork, under several Python threads or beside BLAS. Here the caller
posts its call on a board and works on it. Helpers that are awake join in, each from its own stretch of
tiles so that it finds them in its cache next time, and whoever is early takes from the others. A helper
watches the board for a moment after each call and then sleeps on a lock, all without the GIL.
"""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import threading
from collections.abc import Callable

import numpy as np
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock

from . import compiler as cpu_compiler
from .compiler import native
from .memory import atomic_add, atomic_load, atomic_swap, load64, store64, yield_processor
from .tiles import call_at, run_tile

_MAX_THREADS = 256

_WORK_PER_THREAD = 48 * 1024
_WORK_PER_WAKE = 1024 * 1024
"""Waking a helper is slow, so it waits until this much work has gone without help."""

_PATIENCE = 1000
"""How many times an idle helper looks at the board."""

# Byte offsets on the board. Words that different threads write have cache lines of their own.
_LINE = 128
_LIMIT, _TAKEN, _UNHELPED = 0, 8, 16
_POSTING, _CALL, _TEAM = _LINE, _LINE + 8, _LINE + 16  # a posting is odd while it is open
_WORKING = 2 * _LINE
_NEXT_TILE, _STATE, _BED = 3 * _LINE, 3 * _LINE + 64, 3 * _LINE + 72  # the first of one for each seat
_ABSENT, _AWAKE, _ASLEEP = range(3)

_new_lock = types.ExternalFunction("PyThread_allocate_lock", types.int64())
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.int64, types.int32))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))

_board = np.zeros((3 + _MAX_THREADS) * _LINE // 8, np.int64)
BOARD = _board.ctypes.data


@native(no_cpython_wrapper=True)
def _work(board: int, seat: int) -> None:
    call, team = load64(board + _CALL), load64(board + _TEAM)
    for turn in range(team):
        owner = (seat + turn) % team
        counter, end = board + _NEXT_TILE + owner * _LINE, call_at(call).tiles * (owner + 1) // team
        tile = atomic_add(counter, 1)
        while tile < end:
            run_tile(call, tile)
            tile = atomic_add(counter, 1)


@native(no_cpython_wrapper=True)
def run(board: int, call: int, work: int) -> int:
    """Run every tile and return 0, or run none and return how many threads to `start` first."""
    tiles = call_at(call).tiles
    team = min(load64(board + _LIMIT), tiles, work // _WORK_PER_THREAD)
    if team > 1 and atomic_load(board + _STATE + (team - 1) * _LINE) != _AWAKE:
        if atomic_add(board + _UNHELPED, work) + work < _WORK_PER_WAKE:
            team = 1
        elif atomic_load(board + _STATE + (team - 1) * _LINE) == _ABSENT:
            return team
        else:
            atomic_swap(board + _UNHELPED, 0)
    if team <= 1 or atomic_swap(board + _TAKEN, 1):
        for tile in range(tiles):
            run_tile(call, tile)
        return 0
    for seat in range(team):
        store64(board + _NEXT_TILE + seat * _LINE, tiles * seat // team)
    store64(board + _CALL, call)
    store64(board + _TEAM, team)
    atomic_add(board + _POSTING, 1)
    for seat in range(1, team):
        if atomic_load(board + _STATE + seat * _LINE) == _ASLEEP:
            atomic_swap(board + _STATE + seat * _LINE, _AWAKE)
            _release(load64(board + _BED + seat * _LINE))
    _work(board, 0)
    atomic_add(board + _POSTING, 1)
    looks = 0
    while atomic_load(board + _WORKING):
        looks += 1
        if looks > 16 * _PATIENCE:  # a helper may have lost its core in the middle of a tile
            yield_processor()
    atomic_swap(board + _TAKEN, 0)
    return 0


def _helper() -> Callable[[int, int], None]:
    def serve(board: int, seat: int) -> None:
        bed, seen, looks = _new_lock(), 0, 0
        _acquire(bed, 1)
        store64(board + _BED + seat * _LINE, bed)
        while True:
            posting = atomic_load(board + _POSTING)
            if posting % 2 and posting != seen and seat < load64(board + _TEAM):
                atomic_add(board + _WORKING, 1)
                if atomic_load(board + _POSTING) == posting:
                    _work(board, seat)
                atomic_add(board + _WORKING, -1)
                seen, looks = posting, 0
            elif looks < _PATIENCE:
                looks += 1
                yield_processor()
            else:
                atomic_swap(board + _STATE + seat * _LINE, _ASLEEP)
                _acquire(bed, 1)
                looks = 0

    return serve


def start(team: int) -> None:
    """See that each seat of a team has a helper."""
    serve = cpu_compiler.build(_helper, signature=(types.int64,) * 2, nogil=True).call

    def run_helper(board: np.ndarray, seat: int) -> None:  # holds the board, even past interpreter exit
        serve(board.ctypes.data, seat)

    with global_compiler_lock:  # any lock would do, and this one is safe across fork
        for seat in range(1, team):
            state = (_STATE + seat * _LINE) // 8
            if _board[state] == _ABSENT:
                _board[state] = _AWAKE
                # With no thread to be had, as at shutdown, the caller does that seat's share.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(
                        target=run_helper, args=(_board, seat), name="gpuact", daemon=True
                    ).start()


if sys.platform != "win32":
    # A forked child has none of its parent's helpers.
    os.register_at_fork(after_in_child=lambda: _board[_TAKEN // 8 :].fill(0))


def get_num_threads() -> int:
    """The most threads that one call on NumPy arrays uses."""
    return int(_board[_LIMIT // 8])


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for one call on NumPy arrays. No result depends on it."""
    if operator.index(n) < 1:
        raise ValueError(f"n is {n}; the number of threads must be at least 1")
    _board[_LIMIT // 8] = min(n, _MAX_THREADS)


def _default_threads() -> int:
    for name in ("GPUACT_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP allows a list, with one number for each level of nesting.
        text = os.environ.get(name, "").partition(",")[0].strip()
        if text.isdecimal() and int(text):
            return int(text)
        if text and name == "GPUACT_NUM_THREADS":
            raise ValueError(f"{name} is {text!r}; set it to a whole number of at least 1")
    return config.NUMBA_DEFAULT_NUM_THREADS


set_num_threads(_default_threads())
