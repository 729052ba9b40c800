"""The thread's floating-point mode: its rounding direction, and whether it flushes subnormals to zero."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator

_Environment = ctypes.c_uint64 * 8
"""Room for any platform's `fenv_t`."""

_libm = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)

# C's FE_DFL_ENV is a macro, which each platform defines in its own way.
_DEFAULT: object
if sys.platform == "win32":
    _DEFAULT = _Environment(0x3F00003F)  # every exception masked
elif sys.platform == "darwin":
    _DEFAULT = _Environment.in_dll(_libm, "_FE_DFL_ENV")
else:
    _DEFAULT = ctypes.c_void_p(-1)


@contextlib.contextmanager
def default_float_mode() -> Iterator[None]:
    """Round to nearest and keep subnormals. Whatever works out a kernel's constants runs under this."""
    callers_mode = _Environment()
    _libm.fegetenv(callers_mode)
    try:
        _libm.fesetenv(_DEFAULT)
        yield
    finally:
        _libm.fesetenv(callers_mode)
