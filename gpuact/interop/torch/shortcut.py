"""The whole of an elementwise call on plain, contiguous tensors, with as little Python as it can have."""

from __future__ import annotations

from typing import Any

from torch import is_grad_enabled
from torch.autograd import profiler

from gpuact.interop.torch import autograd, direct
from gpuact.runtime.task import Shortcut, Task, decline


def shortcut(task: Task, method: str) -> Shortcut:
    """It declines whatever it is not sure of, and leaves that, and all errors, to `apply`."""
    routine, numbers = task.routines[method], task.numbers
    if not routine.flat_recipe:
        return decline
    count, places, launches = len(routine.method.inputs), routine.method.places, routine.flat_launches
    keeps_inputs = autograd.keeps_inputs(task)

    def call(inputs: tuple[Any, ...], out: Any) -> Any:
        if (
            out is not None
            or len(inputs) != count
            or profiler._is_profiler_enabled
            or not direct.are_plain(inputs)
        ):
            return None
        first, is_recorded = inputs[0], False
        dtype, device, nbytes = first.dtype, first.device, first.nbytes
        for x in inputs:
            if x is not first and (
                x is None or x.shape != first.shape or x.dtype is not dtype or x.device != device
            ):
                return None
            if (
                not x.is_contiguous()
                or x.untyped_storage().nbytes() < x.storage_offset() * dtype.itemsize + nbytes
            ):
                return None
            is_recorded |= x.requires_grad and is_grad_enabled()
        if is_recorded and method != "forward":
            return None
        if is_recorded and not keeps_inputs:
            return autograd.record(task, inputs)
        backend = direct.backend_on(device)
        if not nbytes or (launch := launches.get((backend, dtype))) is None:
            return None
        if places > 1:
            results = tuple([backend.empty_like(first) for _ in range(places)])
            launch(numbers, (*backend.buffers(inputs + results), nbytes // dtype.itemsize))
            return results
        y = backend.empty_like(first)
        launch(numbers, (*backend.buffers((*inputs, y)), nbytes // dtype.itemsize))
        return autograd.attach(task, task.routines["backward"], inputs, y, inputs) if is_recorded else y

    return call
