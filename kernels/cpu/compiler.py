"""Turns a Python function into machine code with `@njit`, through our own cache.

Numba's `cache=True` misses closures, and goes stale when a callee's file changes.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import config, njit
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from .. import cache

native = functools.partial(njit, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
"""`@njit` for code that neither raises nor allocates."""


class Compiled(NamedTuple):
    call: Callable[..., int]
    """Calls it from Python, with no dispatch on argument types."""
    address: int
    """Calls it from other compiled code."""


@functools.cache
def build(
    make: Callable[..., Callable[..., Any]], *options: Any, signature: Any, nogil: bool = False
) -> Compiled:
    """Compile the function that `make(*options)` returns."""
    if config.DISABLE_JIT:
        raise RuntimeError("gpuact's kernels exist only as compiled code; unset NUMBA_DISABLE_JIT")
    context = cpu_target.target_context
    name = cache.key(make, options, context.codegen().magic_tuple())
    fresh: list[CompileResult] = []

    def compile_afresh() -> bytes:
        function = make(*options)
        # The linker tells functions apart by name alone.
        function.__qualname__ = f"{function.__name__}_{name}"
        dispatcher = native(function, nogil=nogil)
        dispatcher.targetctx.refresh()
        dispatcher.compile(signature)
        fresh.extend(dispatcher.overloads.values())
        return dumps(fresh[0]._reduce())

    with global_compiler_lock:
        stored = cache.fetch(f"{name}.cpu", compile_afresh)
        result = fresh[0] if fresh else CompileResult._rebuild(context, *pickle.loads(stored))
        _loaded.append(result)
        return Compiled(
            result.entry_point, result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        )


_loaded: list[CompileResult] = []
"""Keeps machine code alive for as long as its address may be in use."""
