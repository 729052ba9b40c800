"""`cupy.cuda`: two devices like an H100, their memory, and the loading and launching of kernels."""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.emulator.errors import LaunchError
from tests.emulator.machine import DEFAULT_SHARED_BYTES, Kernel
from tests.emulator.memory import Allocation

DEVICE_COUNT = 2
LEGACY_STREAM = 1
MAX_SHARED_BYTES = 227 * 1024
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # in the driver's enum of function attributes


class Launch(NamedTuple):
    ptx: str
    grid: tuple
    block: tuple
    shared_mem: int
    device: int
    bytes_loaded: Counter  # by the address at which an allocation starts


launches = []
"""Every launch so far, oldest first."""


class _CurrentDevices(threading.local):
    def __init__(self):
        self.stack = [0]


_current = _CurrentDevices()


@dataclass
class Device:
    id: int = field(default_factory=lambda: runtime.getDevice())
    compute_capability = "90"

    def __post_init__(self):
        if self.id not in range(DEVICE_COUNT):
            raise RuntimeError(f"invalid device ordinal {self.id}")

    @property
    def attributes(self):
        return {
            "MaxSharedMemoryPerBlock": DEFAULT_SHARED_BYTES,
            "MaxSharedMemoryPerBlockOptin": MAX_SHARED_BYTES,
            "MultiProcessorCount": 132,
        }

    def synchronize(self):
        pass

    def __enter__(self):
        _current.stack.append(self.id)
        return self

    def __exit__(self, *exception):
        _current.stack.pop()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.offset = mem, offset
        self.ptr = mem.ptr + offset if mem.size else 0
        self.device_id = mem.device_id

    @property
    def device(self):
        return Device(self.device_id)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.offset + offset)


def alloc(size):
    return MemoryPointer(Allocation(size, runtime.getDevice()), 0)


def is_available():
    return True


class Stream:
    """All work is done at once, so there is never anything to wait for."""

    def __init__(self, ptr=0):
        self.ptr = ptr

    @classmethod
    def from_external(cls, obj):
        _, ptr = obj.__cuda_stream__()
        return cls(ptr)

    def record(self, event=None):
        return SimpleNamespace(stream_ptr=self.ptr)

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


def get_current_stream(device_id=-1):
    return Stream()


class Module:
    def load(self, cubin):
        self.ptx, self.device_id = cubin.decode(), runtime.getDevice()

    def get_function(self, name):
        return Function(self, name)


_functions = weakref.WeakValueDictionary()


class Function:
    def __init__(self, module, name):
        self.module, self.kernel = module, Kernel(module.ptx, name, module.device_id)
        self.ptr = id(self)
        _functions[self.ptr] = self

    def __call__(self, grid, block, args, shared_mem=0):
        if not (isinstance(grid, tuple) and isinstance(block, tuple)):
            raise TypeError("grid and block must be tuples")
        device = runtime.getDevice()
        if device != self.module.device_id:
            raise LaunchError(f"a kernel loaded on device {self.module.device_id} was launched on {device}")
        bytes_loaded = self.kernel.launch(grid, block, list(map(_packed, args)), shared_mem)
        launches.append(Launch(self.module.ptx, grid, block, shared_mem, device, bytes_loaded))


def _packed(argument):
    """CuPy looks only at the argument's own type, never at the kernel's parameter."""
    match argument:
        case np.generic() | np.ndarray(size=1):
            return argument.tobytes()
        case bool():
            return np.bool_(argument).tobytes()
        case int():
            return np.int64(argument).tobytes()
        case float():
            return np.float64(argument).tobytes()
        case object(data=MemoryPointer(ptr=address)) | MemoryPointer(ptr=address):
            return _packed(address)
    raise TypeError(f"Unsupported type {type(argument)}")


def _set_function_attribute(ptr, attribute, value):
    kernel = _functions[ptr].kernel
    if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES:
        raise NotImplementedError(f"function attribute {attribute}")
    if kernel.sizes["shared"] + value > MAX_SHARED_BYTES:
        raise LaunchError(f"{value} bytes of dynamic shared memory do not fit beside the kernel's own")
    kernel.max_dynamic_shared = value


runtime = SimpleNamespace(
    getDevice=lambda: _current.stack[-1],
    getDeviceCount=lambda: DEVICE_COUNT,
    pointerGetAttributes=lambda address: SimpleNamespace(device=Allocation.at(address).device_id),
)
driver = SimpleNamespace(
    funcSetAttribute=_set_function_attribute,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=MAX_DYNAMIC_SHARED_SIZE_BYTES,
)
