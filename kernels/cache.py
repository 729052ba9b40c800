"""Compiled kernels on disk. Any entry may be missing, damaged or being written by another process."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import os
import re
import struct
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.misc.appdirs import user_cache_dir

from .isolation import isolated

MAX_BYTES = 256 * 1024 * 1024

_BLOCK_BYTES = 4096
_STORES_PER_TRIM = 64
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(cpu|ptx|cubin)")

# Read at import, so that a later edit cannot put this process's code under the new sources' name.
_SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
).hexdigest()
_TOOLS = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__

# Those of Numba's settings that change the code it makes, apart from the choice of processor.
_SETTINGS = (
    "BOUNDSCHECK",
    "CUDA_DEBUGINFO_DEFAULT",
    "DEBUGINFO_DEFAULT",
    "DEBUG_JIT",
    "EXTEND_VARIABLE_LIFETIMES",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
)


def key(*parts: object) -> str:
    """Names what `parts` compile to with these sources, tools and settings."""
    settings = [getattr(numba.config, name) for name in _SETTINGS]
    return hashlib.sha256(f"{_SOURCES}{_TOOLS}{settings}{_describe(parts)}".encode()).hexdigest()[:32]


def _describe(part: Any) -> str:
    """A repr that is the same in every process and floating-point mode. Equal values may differ in it."""
    if isinstance(part, (tuple, list)):
        return f"({','.join([repr(item) if type(item) in (str, int) else _describe(item) for item in part])})"
    if isinstance(part, enum.Enum):
        return f"{type(part).__name__}.{part.name}"
    if type(part) is float:
        return f"float:{struct.pack('d', part).hex()}"
    if isinstance(part, np.dtype):
        return f"{part.type.__name__}{part.str}"  # bfloat16's repr leaves out the byte order
    if isinstance(part, (np.generic, np.ndarray)):
        return f"array{_describe((part.dtype, part.shape, part.tobytes()))}"
    if isinstance(part, dict):
        return f"dict{_describe(list(part.items()))}"
    if isinstance(part, functools.partial):
        return f"partial{_describe((part.func, part.args, part.keywords))}"
    if isinstance(part, types.FunctionType):
        captured = part.__defaults__, part.__kwdefaults__, [c.cell_contents for c in part.__closure__ or ()]
        return f"{part.__module__}.{part.__qualname__}:{part.__code__.co_firstlineno}{_describe(captured)}"
    if type(part).__repr__ is object.__repr__:
        raise TypeError(f"{part!r} cannot name a kernel: its repr does not show its contents")
    return repr(part)


@isolated
def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """The entry called `name`, built and stored first unless a sound copy is there."""
    path = Path(os.environ.get("GPUACT_CACHE_DIR") or user_cache_dir("gpuact", appauthor=False), name)
    if (content := _read(path)) is not None:
        with contextlib.suppress(OSError):
            os.utime(path)
        return content
    if sys.meta_path is None:  # Numba imports modules as it goes
        raise RuntimeError("this kernel is not cached, and Python has shut down too far to compile it")
    content = build()
    with contextlib.suppress(OSError):
        _write_atomically(path, _checksum(name, content) + content)
        # Names are hashes, so processes share out the listing of the folder without counting anything.
        if int(name[:8], 16) % _STORES_PER_TRIM == 0:
            _trim(path.parent)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(path.name, stored[32:]):
            return stored[32:]
    return None


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _trim(folder: Path) -> None:
    """Keep the most recently used entries that fit in `MAX_BYTES`. A checksum proves that a file is ours."""
    entries = []
    for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            status = os.stat(os.path.join(folder, name))
            entries.append((status.st_mtime_ns, -(-status.st_size // _BLOCK_BYTES) * _BLOCK_BYTES, name))
    total = 0
    for _, size, name in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES and _read(folder / name) is not None:
            (folder / name).unlink(missing_ok=True)
