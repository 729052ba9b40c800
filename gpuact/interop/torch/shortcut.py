"""The whole of a call on plain tensors, with as little Python as it can have."""

from __future__ import annotations

from typing import Any

from torch import empty_like, is_grad_enabled
from torch.autograd import profiler

from gpuact.interop.torch import autograd, calls, direct
from gpuact.interop.torch.backend import HUGE_BYTES
from gpuact.interop.torch.direct import are_plain
from gpuact.runtime.task import Shortcut, Task


def shortcut(task: Task, method: str) -> Shortcut:
    """It declines whatever it is not sure of, and leaves that to `apply`."""
    routine, numbers, keeps_inputs = task.routines[method], task.numbers, autograd.keeps_inputs(task)

    def general(given: tuple[Any, ...], out: Any) -> Any:
        if (arranged := routine.method.arranged(given, out)) and are_plain(arranged[0] + arranged[1]):
            return calls.on_tensors(task, routine, *arranged, is_plain=True)
        return None

    if not routine.flat_recipe:
        return general
    count, places, ready = len(routine.method.inputs), routine.method.places, {}  # type: ignore[var-annotated]

    def prepare(device: Any, dtype: Any) -> Any:
        backend = direct.backend_on(device)
        if launch := routine.flat_launches.get((backend, dtype)):
            return ready.setdefault((device, dtype), (backend, launch, dtype.itemsize))
        return None

    def elementwise(inputs: tuple[Any, ...], out: Any) -> Any:
        if (first := inputs[0]).is_cuda:
            return general(inputs, out)
        if len(inputs) != count or profiler._is_profiler_enabled or not are_plain(inputs):
            return None
        is_recorded = first.requires_grad if count == 1 else autograd.needs_gradient(inputs)
        if is_recorded := is_recorded and is_grad_enabled():
            if method != "forward":
                return None
            if not keeps_inputs and (out is None or autograd.can_overwrite(task, inputs, out)):
                return autograd.record(task, inputs, in_place=out is not None)
        if out is not None:
            return general(inputs, out)
        device, dtype = first.device, first.dtype
        if not (found := ready.get((device, dtype)) or prepare(device, dtype)):
            return None
        backend, launch, itemsize = found
        if not (size := first.numel() if count == 1 and first.is_contiguous() else backend.flat_size(inputs)):
            return None
        for x in inputs:
            is_held = (x.storage_offset() + size) * itemsize <= x.untyped_storage().nbytes()
            if not is_held or (x is not first and x.device != device):
                return None
        allocate = empty_like if size * itemsize < HUGE_BYTES else backend.empty_like
        if places > 1:
            results = tuple([allocate(first) for _ in range(places)])
            launch(numbers, (*backend.buffers(inputs + results), size))
            return results
        y = allocate(first)
        launch(numbers, backend.buffers(inputs + (y,)) + (size,))  # noqa: RUF005 (unpacking is slower)
        return autograd.attach(task, task.routines["backward"], inputs, y, inputs) if is_recorded else y

    return elementwise
