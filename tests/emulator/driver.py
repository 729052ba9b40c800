"""A stand-in for `cuda.bindings.driver`: devices like an H100, which load PTX in place of cubins."""

import collections
import ctypes
import threading
from typing import NamedTuple

from tests.emulator.errors import LaunchError
from tests.emulator.machine import Kernel
from tests.emulator.meters import Counts, mode

DEVICE_COUNT = 2
MULTIPROCESSORS = 132
MAX_SHARED_BYTES = 227 * 1024

SUCCESS = 0
NO_CONTEXT = -1

capability = (9, 0)


class Launch(NamedTuple):
    ptx: str
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    counts: Counts | None
    arguments: list[int]


launches = collections.deque(maxlen=0)
"""Replaced by a list while they are recorded."""


class _Contexts(threading.local):
    """A context is its device's index. As with the real driver, a new thread has none."""

    def __init__(self):
        self.stack = []

    @property
    def current(self):
        if not self.stack:
            raise LaunchError("this thread has no current context")
        return self.stack[-1]


_contexts = _Contexts()


def cuInit(flags):
    return (SUCCESS,)


def cuDeviceGet(index):
    return SUCCESS, range(DEVICE_COUNT)[index]


def cuDeviceGetAttribute(attribute, device):
    values = {
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": capability[0],
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": capability[1],
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
        "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": MAX_SHARED_BYTES,
    }
    return SUCCESS, values[attribute.name]


def cuDevicePrimaryCtxRetain(device):
    return SUCCESS, device


def cuCtxGetCurrent():
    return SUCCESS, _contexts.stack[-1] if _contexts.stack else NO_CONTEXT


def cuCtxPushCurrent(context):
    _contexts.stack.append(context)
    return (SUCCESS,)


def cuCtxPopCurrent():
    return SUCCESS, _contexts.stack.pop()


def cuModuleLoadData(image):
    return SUCCESS, (image.decode(), _contexts.current)


def cuModuleGetFunction(module, name):
    ptx, device = module
    return SUCCESS, Kernel(ptx, name.decode(), device)


def cuFuncSetAttribute(kernel, attribute, value):
    assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
    if kernel.sizes["shared"] + value > MAX_SHARED_BYTES:
        raise LaunchError(f"{value} bytes of dynamic shared memory do not fit beside the kernel's own")
    kernel.max_dynamic_shared = value
    return (SUCCESS,)


def cuLaunchKernel(kernel, gx, gy, gz, bx, by, bz, shared_bytes, stream, table, extra):
    """`table` is the address of the parameters' addresses."""
    if _contexts.current != kernel.device_id:
        raise LaunchError(f"a kernel loaded on device {kernel.device_id} was launched on {_contexts.current}")
    pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(table)
    arguments = [
        ctypes.string_at(at, kind.size) for at, kind in zip(pointers, kernel.parameters, strict=True)
    ]
    counts = Counts() if mode.counts else None
    kernel.launch((gx, gy, gz), (bx, by, bz), arguments, shared_bytes, counts)
    values = [int.from_bytes(argument, "little", signed=True) for argument in arguments]
    launches.append(Launch(kernel.ptx, gx * gy * gz, bx * by * bz, shared_bytes, stream, counts, values))
    return (SUCCESS,)
