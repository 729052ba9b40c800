"""Keeps compilation apart from the state of the thread that asks for it.

That thread may flush subnormals, round upwards, have a small stack, or get Ctrl-C at any moment. Numba and
LLVM tolerate none of these, so they run on a thread of their own, where Python runs no signal handler.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import llvmlite.binding
from numba.core.compiler_lock import global_compiler_lock

from .float_mode import default_float_mode

P = ParamSpec("P")
T = TypeVar("T")

_STACK_BYTES = 16 * 1024 * 1024

_stack_size_lock = _thread.RLock()

if sys.platform != "win32":
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    # A fork takes them in the opposite order, which is the order in which they nest.
    for lock in (_stack_size_lock, llvmlite.binding.ffi.lib._lock._lock, global_compiler_lock):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def start_thread(function: Callable[..., object], *arguments: Any) -> bool:
    """Start a daemon thread with a large stack, unless none can be had, as at shutdown.

    `threading.Thread.start` is Python code with locks, which Ctrl-C can leave held.
    """
    if sys.is_finalizing():
        return False
    with _stack_size_lock:
        callers_size = _thread.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(function, arguments)
        except RuntimeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # from a signal handler
                raise
            return False
        finally:
            _thread.stack_size(callers_size)
    return True


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` on a new thread, in the default floating-point mode, holding Numba's compiler lock.

    If the caller is interrupted, the function still runs to its end.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        results: list[T] = []
        errors: list[BaseException] = []
        running = _thread.allocate_lock()

        def run() -> None:
            try:
                with global_compiler_lock, default_float_mode():
                    results.append(function(*arguments, **keywords))
            except BaseException as error:
                errors.append(error)
            finally:
                running.release()

        running.acquire()
        # Another thread would wait for ever for a lock that this one holds.
        if global_compiler_lock.is_locked() or not start_thread(run):
            run()
        running.acquire()
        if errors:
            raise errors.pop()
        return results[0]

    return call


@atexit.register
def _wait_for_the_compiler() -> None:
    """LLVM crashes if the process exits under it."""
    with global_compiler_lock:
        pass
