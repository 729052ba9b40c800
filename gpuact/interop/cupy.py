"""The whole of a familiar call on CuPy arrays, with as little Python as it can have."""

from __future__ import annotations

from typing import Any

from gpuact.runtime.cuda import cupy, device
from gpuact.runtime.task import Shortcut, Task


def shortcut(task: Task, name: str) -> Shortcut:
    """It declines whatever no script covers yet, and so leaves all errors to the general route."""
    routine, numbers, current_device = task.routines[name], task.numbers, cupy.cuda.runtime.getDevice
    method, replay = routine.method, routine.scripts.replay

    def call(inputs: tuple[Any, ...], out: Any) -> Any:
        given = method.arranged(inputs, out)
        if answer := given and replay(method, device(current_device()), numbers, given[0] + given[1]):
            return answer[0][0] if method.places == 1 else tuple(answer[0])
        return None

    return call
