"""From a `@cuda.jit` kernel to PTX and on to a cubin, with no GPU or driver.

Everything that is particular to numba-cuda's version is here or in `loading`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import threading
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from numba import typeof

from .. import cache
from ..isolation import isolated
from .variant import Variant


@contextlib.contextmanager
def _device_of(capability: tuple[int, int]) -> Iterator[None]:
    """Numba asks the driver for the architecture of device functions, even when it has been told."""
    from numba.cuda import dispatcher

    ask_driver, compiling = dispatcher.get_current_device, threading.get_ident()

    def answer() -> Any:
        is_ours = threading.get_ident() == compiling
        return types.SimpleNamespace(compute_capability=capability) if is_ours else ask_driver()

    with mock.patch.object(dispatcher, "get_current_device", answer):
        yield


@functools.cache
def _tool_versions() -> tuple[object, ...]:
    from cuda.bindings import nvjitlink, nvvm

    return importlib.metadata.version("numba-cuda"), tuple(nvvm.version()), tuple(nvjitlink.version())


@isolated
def ptx(kernel: str, variant: Variant, arguments: tuple[Any, ...]) -> str:
    """Compile the kernel of that name in `kernels.py`, for arguments like these."""
    signature = tuple(map(typeof, arguments))

    def compile_afresh() -> bytes:
        from . import kernels as cuda_kernels

        function = getattr(cuda_kernels, kernel)(variant).py_func
        function.__qualname__ = kernel
        with _device_of(variant.capability):
            text, _ = cuda_kernels.cuda.compile_ptx(
                function, signature, cc=variant.capability, launch_bounds=variant.threads
            )
        return text.encode()

    name = cache.key(kernel, variant, signature, _tool_versions())
    return cache.fetch(f"{name}.ptx", compile_afresh).decode()


@isolated
def link(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code. A driver would refuse PTX from a compiler newer than itself."""

    def link_afresh() -> bytes:
        from cuda.bindings import nvjitlink

        source = ptx.encode()
        linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "gpuact.ptx")
            nvjitlink.complete(linker)
            cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
            nvjitlink.get_linked_cubin(linker, cubin)
        finally:
            nvjitlink.destroy(linker)
        return bytes(cubin)

    return cache.fetch(f"{cache.key(ptx, capability, _tool_versions())}.cubin", link_afresh)
