"""Running kernels on tensors, and the test for when PyTorch's dispatcher has nothing to add."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _is_torch_function_mode_enabled
from torch.autograd import forward_ad, profiler
from torch.utils._device import DeviceContext

from gpuact.interop.torch.backend import Tensors
from gpuact.kernels.views import Shape
from gpuact.runtime.routine import Routine, WayBack
from gpuact.runtime.task import Task


def _all_but(*names: str) -> int:
    keys = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return ~functools.reduce(DispatchKeySet.__or__, keys).raw_repr()


_UNUSUAL_FOR_A_THREAD = _all_but("BackendSelect", "ADInplaceOrView")
_UNUSUAL_FOR_A_TENSOR = _all_but(
    *(f"{layer}{device}" for layer in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")),
    "ADInplaceOrView",
)
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_keys_of, _keys_of_thread = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set


def _has_function_mode() -> bool:
    """Other than the one behind `torch.set_default_device`."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def are_plain(values: Sequence[object]) -> bool:
    """Whether each is None or a tensor that is just its memory, with no mode, tracer or transform on."""
    for x in values:
        if x is not None and (type(x) not in _PLAIN_TYPES or _keys_of(x).raw_repr() & _UNUSUAL_FOR_A_TENSOR):
            return False
    if _keys_of_thread().raw_repr() & _UNUSUAL_FOR_A_THREAD or forward_ad._current_level >= 0:
        return False
    return not (_is_torch_function_mode_enabled() and _has_function_mode())


def run(
    task: Task, routine: Routine, inputs: tuple[Tensor | None, ...], outs: tuple[Tensor | None, ...] = ()
) -> tuple[list[Tensor], WayBack | None]:
    """As `Routine.run`, on tensors that are plain or that the dispatcher has made so."""
    tensors = inputs + outs
    backend = backend_on(device_of(routine, tensors))
    for k, x in enumerate(tensors):
        if x is not None and (span := x.numel() if x.is_contiguous() else _span(x.shape, x.stride())):
            held, needed = x.untyped_storage().nbytes(), (x.storage_offset() + span) * x.itemsize
            if held < needed:
                raise RuntimeError(
                    f"{_name(routine, k)} needs {needed} bytes, but its storage was freed or shrunk to {held}"
                )
    if not profiler._is_profiler_enabled:
        return routine.run(backend, task.numbers, inputs, outs)  # type: ignore[return-value]
    method = routine.method.name
    with profiler.record_function(f"gpuact::{task.name}{'_backward' * (method in ('backward', 'pullback'))}"):
        return routine.run(backend, task.numbers, inputs, outs)  # type: ignore[return-value]


@functools.cache
def backend_on(device: torch.device) -> Tensors:
    if device.type != "cuda":
        return Tensors(device)
    from gpuact.interop.torch.cuda import CudaTensors

    return CudaTensors(device)


def device_of(routine: Routine, tensors: Sequence[Tensor | None]) -> torch.device:
    """The one device of a method's inputs and outs."""
    device: Any = None
    for k, x in enumerate(tensors):
        if x is None:
            continue
        if device is None:
            device, first = x.device, k
        elif x.device != device:
            error = ValueError if x.device.type == device.type else TypeError
            raise error(
                f"{_name(routine, k)} is on {x.device} but {_name(routine, first)} is on {device}; "
                "move them to one device"
            )
    return device


@functools.lru_cache(maxsize=1024)
def _span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def _name(routine: Routine, slot: int) -> str:
    specs = routine.method.inputs
    return specs[slot].name if slot < len(specs) else "out"
