"""Turns a Python function into machine code with `@njit`, through our own cache.

Numba's `cache=True` misses closures, goes stale when a callee's file changes, and keeps each function's LLVM
module in memory for good. Here Numba makes an object file, and that is all that is stored and loaded.
"""

from __future__ import annotations

import functools
import marshal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager
from numba import _dynfunc, config, njit
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.sigutils import normalize_signature

from .. import cache
from ..isolation import isolated

native = functools.partial(njit, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
"""`@njit` for code that neither raises nor allocates."""

_context = cpu_target.target_context
_codegen = _context.codegen()
_this_module = sys.modules[__name__]

MACHINE: tuple[str, str, str] = _codegen.magic_tuple()
"""The triple, processor and features that Numba compiles for."""


class Compiled(NamedTuple):
    """A function that is compiled or loaded when one of its two entry points is first asked for."""

    make: Callable[..., Callable[..., Any]]
    options: tuple[Any, ...]
    signature: Any
    nogil: bool

    @property
    def call(self) -> Callable[..., int]:
        """Calls it from Python, with no dispatch on argument types."""
        return _entry_point(self, for_python=True)

    @property
    def address(self) -> int:
        """Calls it from other compiled code."""
        return _entry_point(self, for_python=False)


def build(
    make: Callable[..., Callable[..., Any]], *options: Any, signature: Any, nogil: bool = False
) -> Compiled:
    """Compile the function that `make(*options)` returns."""
    if config.DISABLE_JIT:
        raise RuntimeError("gpuact's kernels exist only as compiled code; unset NUMBA_DISABLE_JIT")
    return Compiled(make, options, signature, nogil)


_loaded: dict[str, Any] = {}


def _entry_point(function: Compiled, for_python: bool) -> Any:
    name = cache.key(function, for_python, MACHINE)
    if name not in _loaded:
        _load(name, function, for_python)
    return _loaded[name]


@isolated
def _load(name: str, function: Compiled, for_python: bool) -> None:
    if name in _loaded:  # another thread was first
        return
    stored = cache.fetch(f"{name}.cpu", lambda: _compile(name, function, for_python))
    machine_code, symbol, environment_symbol = marshal.loads(stored)
    engine = _codegen._engine._ee
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    entry_point = engine.get_function_address(symbol)
    if for_python:
        environment = _dynfunc.Environment({})
        _codegen.set_env(environment_symbol, environment)
        entry_point = _dynfunc.make_function(_this_module, name, "", entry_point, environment, ())
    _loaded[name] = entry_point


def _compile(name: str, compiled: Compiled, for_python: bool) -> bytes:
    function = compiled.make(*compiled.options)
    # The linker tells functions apart by name alone.
    function.__qualname__ = f"{function.__name__}_{name}"
    options = native(function, nogil=compiled.nogil, no_cpython_wrapper=not for_python).targetoptions
    flags, library = Flags(), _ObjectLibrary(_codegen, name)
    cpu_target.options.parse_as_flags(flags, options)
    flags.no_compile = True  # which means "do not load"
    arguments, result = normalize_signature(compiled.signature)
    names = compile_extra(
        cpu_target.typing_context, _context, function, arguments, result, flags, locals={}, library=library
    ).fndesc
    symbol = names.llvm_cpython_wrapper_name if for_python else names.llvm_func_name
    return marshal.dumps((library.emit_object(), symbol, _context.get_env_name(names)))


class _ObjectLibrary(CPUCodeLibrary):
    """Optimises once where Numba does three times, and frees what it used."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = _codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = _codegen._module_pass_manager()
        passes.run(self._final_module, builder)
        NewPassManager._dispose(passes)  # its own `close` frees nothing

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def emit_object(self) -> bytes:
        self._ensure_finalized()
        with self._final_module as module:
            return _codegen._tm.emit_object(module)
