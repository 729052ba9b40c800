"""The backend for CUDA arrays. Importing this imports CuPy."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuact.kernels.plan import Allocate, Launch, Planner
from gpuact.kernels.specs import BFLOAT16, FLOAT32
from gpuact.kernels.views import Shape
from gpuact.runtime.backend import BACKENDS, Array, Backend

try:
    import cupy

    importlib.metadata.version("numba-cuda")  # importing it is slow, and a warm cache never needs to
except ImportError as error:
    raise ImportError(
        "CUDA arrays need gpuact's GPU extra: pip install 'gpuact[cuda13]', or 'gpuact[cuda12]' with CUDA 12"
    ) from error

from gpuact.kernels.cuda import driver
from gpuact.kernels.cuda.planner import CudaPlanner

_FLAGS, _READ_ONLY = 3, 1  # in DLManagedTensorVersioned
_capsule_words = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Device(Backend):
    library = cupy

    def __init__(self, index: int) -> None:
        self.index = index

    def __str__(self) -> str:
        return f"on GPU {self.index}"

    def key(self, arrays: Sequence[Array]) -> tuple[Any, ...] | None:
        facts: tuple[Any, ...] = ()
        for x in arrays:
            if type(x) is cupy.ndarray and (memory := x.data).device_id == self.index:
                facts += ((x.dtype, x.shape, x.strides, memory.ptr),)
            elif x is None:
                facts += (None,)
            else:
                return None
        return facts + (cupy.cuda.get_current_stream(self.index).ptr,)  # noqa: RUF005 (unpacking is slower)

    address = operator.attrgetter("data.ptr")  # type: ignore[assignment]

    def planner(self, allocate: Allocate, launch: Callable[[Launch], None], misalignments: Shape) -> Planner:
        return CudaPlanner(allocate, launch, self.index, misalignments)

    def as_current(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if cupy.cuda.runtime.getDevice() == self.index:
            return function(*arguments)
        with cupy.cuda.Device(self.index):
            return function(*arguments)

    def matmul_type(self, dtype: np.dtype) -> np.dtype:
        return FLOAT32 if dtype == BFLOAT16 and driver.device(self.index).capability < (8, 0) else dtype


device = functools.cache(Device)

BACKENDS[cupy.ndarray] = lambda array: device(array.data.device_id)


def adopt(array: Any) -> tuple[Device, Array]:
    """A CUDA array's device, and a CuPy view of it that the current stream may use."""
    if not isinstance(array, cupy.ndarray):
        if hasattr(array, "__dlpack_device__"):
            with cupy.cuda.Device(array.__dlpack_device__()[1]):
                array = cupy.from_dlpack(array)
        else:
            array = _from_interface(array)
    return device(array.device.id), array if type(array) is cupy.ndarray else array.view(type=cupy.ndarray)


def is_read_only(array: Any) -> bool:
    """Whether another library's array says so. CuPy ignores that."""
    if hasattr(array, "__cuda_array_interface__"):
        return array.__cuda_array_interface__["data"][1]
    try:
        capsule = array.__dlpack__(stream=-1, max_version=(1, 0))
        return bool(_capsule_words(capsule, b"dltensor_versioned")[_FLAGS] & _READ_ONLY)
    except (TypeError, ValueError):  # before version 1, DLPack had no flags
        return False


def _from_interface(owner: Any) -> Array:
    # Given the producer's stream, CuPy would block the host until that stream is idle.
    interface = owner.__cuda_array_interface__
    unsynchronised = types.SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, owner=owner)
    # CuPy would also copy an array to the current device. An empty one has no address, and so no device.
    address, runtime = interface["data"][0], cupy.cuda.runtime
    with cupy.cuda.Device(runtime.pointerGetAttributes(address).device if address else runtime.getDevice()):
        if interface.get("stream") is not None:
            cupy.cuda.get_current_stream().wait_event(foreign_stream(interface["stream"]).record())
        return cupy.asarray(unsynchronised)


def foreign_stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
