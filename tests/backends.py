"""Where a test's arrays live: on the host, on a GPU, or in the emulator that stands in for one."""

import contextlib
import copy
import ctypes
import functools
import importlib.util
import os
from dataclasses import dataclass
from types import ModuleType
from unittest import mock

import numpy as np
import pytest


@dataclass(frozen=True)
class Backend:
    name: str
    xp: ModuleType

    def put(self, array):
        """A copy of a NumPy array on this backend."""
        return self.xp.asarray(np.array(array))

    def get(self, result):
        """A NumPy copy of an array, or of each in a tuple, that must be on this backend."""
        if isinstance(result, tuple):
            return tuple(None if array is None else self.get(array) for array in result)
        assert isinstance(result, self.xp.ndarray), f"{type(result)} is not a {self.name} array"
        return np.array(result if self.xp is np else self.xp.asnumpy(result))

    def call(self, function, *arrays, **params):
        """Run `function` on this backend, from NumPy arrays to NumPy arrays."""
        return self.get(function(*(None if a is None else self.put(a) for a in arrays), **params))


CPU = Backend("cpu", np)


@functools.cache
def has_gpu():
    """Ask the driver, because importing the real CuPy would get in the emulator's way."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


needs_gpu = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
needs_emulator = pytest.mark.skipif(has_gpu(), reason="needs the emulator, which a GPU replaces")


def require(present, what):
    """Skip for want of a tool, except in CI, where a skip would pass for a success."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_cuda_compiler():
    require(importlib.util.find_spec("numba_cuda"), "the CUDA compiler (numba-cuda)")


@functools.cache
def load_cupy():
    """The real CuPy where there is a GPU, otherwise the emulator's."""
    require_cuda_compiler()
    if has_gpu():
        require(importlib.util.find_spec("cupy"), "CuPy")
        return importlib.import_module("cupy")
    return importlib.import_module("tests.emulator").install()


def load_backend(name):
    return CPU if name == "cpu" else Backend("cuda", load_cupy())


@contextlib.contextmanager
def planning_for(device):
    """Calls inside plan afresh, for that device."""
    from gpuact.kernels.cuda import driver
    from gpuact.runtime import cuda

    cuda.device.cache_clear()
    try:
        with mock.patch.object(driver, "device", return_value=device):
            yield
    finally:
        cuda.device.cache_clear()


def smaller_gpu(**limits):
    """On one with fewer `multiprocessors` or `shared_bytes`, small arrays are tiled as large ones are."""
    from gpuact.kernels.cuda import driver

    vars(device := copy.copy(driver.device(0))).update(limits)
    return planning_for(device)
