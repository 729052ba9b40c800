"""The whole of a familiar call on CuPy arrays, with as little Python as it can have."""

from __future__ import annotations

from typing import Any

from gpuact.runtime.cuda import cupy, device
from gpuact.runtime.task import Shortcut, Task


def shortcut(task: Task, method: str) -> Shortcut:
    """It declines whatever no script covers yet, and so leaves all errors to the general route."""
    routine, numbers, current_device = task.routines[method], task.numbers, cupy.cuda.runtime.getDevice
    specs, places = routine.method.inputs, routine.method.places
    count = sum(not spec.is_keyword for spec in specs)
    gap = next((k for k, spec in enumerate(specs) if spec.is_keyword), 0)

    def call(arrays: tuple[Any, ...], out: Any) -> Any:
        if len(arrays) != count:
            return None
        if gap:
            arrays = (*arrays[:gap], None, *arrays[gap:])
        if out is not None:
            if places > 1 and (type(out) is not tuple or len(out) != places):
                return None
            arrays += out if places > 1 else (out,)
        if (answer := routine.replay(device(current_device()), numbers, arrays)) is None:
            return None
        return tuple(answer[0]) if places > 1 else answer[0][0]

    return call
