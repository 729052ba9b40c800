"""`cupy.cuda`: devices, their memory and their streams."""

import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

from tests.emulator.driver import DEVICE_COUNT
from tests.emulator.memory import Allocation

LEGACY_STREAM = 1


class _CurrentDevices(threading.local):
    def __init__(self):
        self.stack, self.streams = [0], []


_current = _CurrentDevices()


@dataclass
class Device:
    id: int = field(default_factory=lambda: runtime.getDevice())

    def __post_init__(self):
        if self.id not in range(DEVICE_COUNT):
            raise RuntimeError(f"invalid device ordinal {self.id}")

    def synchronize(self):
        pass

    def __enter__(self):
        _current.stack.append(self.id)
        return self

    def __exit__(self, *exception):
        _current.stack.pop()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.offset, self.device_id = mem, offset, mem.device_id
        self.ptr = mem.ptr + offset if mem.size else 0

    @property
    def device(self):
        return Device(self.mem.device_id)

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
        _current.streams.append(self)
        return self

    def __exit__(self, *exception):
        _current.streams.pop()


_NULL_STREAM = Stream()


def get_current_stream(device_id=-1):
    return _current.streams[-1] if _current.streams else _NULL_STREAM


runtime = SimpleNamespace(
    getDevice=lambda: _current.stack[-1],
    getDeviceCount=lambda: DEVICE_COUNT,
    pointerGetAttributes=lambda address: SimpleNamespace(device=Allocation.at(address).device_id),
)
