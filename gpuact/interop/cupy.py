"""The whole of a familiar call on CuPy arrays, with as little Python as it can have."""

from __future__ import annotations

from typing import Any

from gpuact.runtime.cuda import cupy, device
from gpuact.runtime.task import Shortcut, Task


def shortcut(task: Task, method: str) -> Shortcut:
    """It declines whatever no script covers yet, and so leaves all errors to the general route."""
    routine, numbers, current_device = task.routines[method], task.numbers, cupy.cuda.runtime.getDevice
    arranged, is_single = routine.method.arranged, routine.method.places == 1

    def call(inputs: tuple[Any, ...], out: Any) -> Any:
        given = arranged(inputs, out)
        if answer := given and routine.replay(device(current_device()), numbers, given[0] + given[1]):
            return answer[0][0] if is_single else tuple(answer[0])
        return None

    return call
