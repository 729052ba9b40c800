"""Compiled kernels on disk. Any entry may be missing, damaged or being written by another process."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

if sys.platform != "win32":
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    # A fork takes them in the opposite order, which is the order in which Numba does.
    for lock in (llvmlite.binding.ffi.lib._lock._lock, global_compiler_lock):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


# Read at import, so that a later edit cannot put this process's code under the new sources' name.
_SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
).hexdigest()


def _describe(part: object) -> str:
    """A repr that is the same in every process."""
    if isinstance(part, types.FunctionType):
        return f"{part.__module__}.{part.__qualname__}"
    if isinstance(part, np.dtype):
        return part.name + part.str  # bfloat16's repr leaves out the byte order
    if isinstance(part, tuple):
        return f"({', '.join(map(_describe, part))})"
    return part.name if isinstance(part, enum.Enum) else repr(part)


def key(*parts: object) -> str:
    """Names what `parts` compile to with these sources and these tools."""
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    return hashlib.sha256(_describe((_SOURCES, tools, parts)).encode()).hexdigest()[:32]


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """The entry called `name`, built and stored first unless a sound copy is there."""
    path = Path(os.environ.get("GPUACT_CACHE_DIR") or user_cache_dir("gpuact", appauthor=False), name)
    with global_compiler_lock:
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == _checksum(name, stored[32:]):
                return stored[32:]
        content = build()
    with contextlib.suppress(OSError):
        _write_atomically(path, _checksum(name, content) + content)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
