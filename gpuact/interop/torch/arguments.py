"""From what a caller passed beside a tensor to tensors, and from results to the places that were given."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuact.interop.torch import direct, layouts
from gpuact.interop.torch.backend import Tensors
from gpuact.kernels.views import View
from gpuact.runtime import arguments, methods, overlap
from gpuact.runtime.host import HOST
from gpuact.runtime.program import Layout
from gpuact.runtime.routine import Routine


def gather(routine: Routine, values: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs as tensors. It checks the outs too, which may also be NumPy arrays beside CPU tensors."""
    specs, given = routine.method.inputs, (*values, *outs)
    device = direct.device_of(routine, [x if isinstance(x, Tensor) else None for x in given])
    if device.type not in ("cpu", "cuda", "meta"):
        raise TypeError(f"a tensor is on {device}; pass a CPU or CUDA tensor")
    names = [spec.name for spec in specs] + ["out"] * len(outs)
    for k, (name, x) in enumerate(zip(names, given, strict=True)):
        _require_usable(name, x, device, is_written=k >= len(values))
    for spec, x in zip(specs, values, strict=True):
        if x is None and not spec.is_optional:
            raise TypeError(f"{spec.name} is None; pass an array")
    if all(x is None or isinstance(x, Tensor) for x in values):
        return tuple(values)
    backend = Tensors(device)
    inputs = [
        x
        if x is None or isinstance(x, Tensor) or arguments.is_plain_data(x)
        else backend.upload(arguments.adopt(name, x)[1])
        for name, x in zip(names, values, strict=False)
    ]
    return arguments.converted(routine.method, backend, inputs, [x for x in outs if isinstance(x, Tensor)])


def _require_usable(name: str, x: Any, device: torch.device, is_written: bool) -> None:
    if isinstance(x, Tensor):
        if x.layout is not torch.strided or x.is_nested or x.is_quantized:
            raise TypeError(f"{name} is a sparse, nested or quantized tensor; pass a dense one")
    elif is_written and x is not None and not isinstance(x, np.ndarray):
        raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor")
    elif x is not None and not arguments.is_plain_data(x):
        if arguments.is_cuda(x):
            raise TypeError(
                f"{name} is a CUDA array beside a tensor, whose stream differs; use torch.from_dlpack"
            )
        if device.type != "cpu":
            raise TypeError(f"{name} is in host memory but a tensor is on {device}; move them to one device")
        if is_written and (not x.flags.writeable or not direct.are_plain(())):
            raise ValueError(
                f"{name} is a NumPy array that is read-only, or whose writing cannot be recorded"
            )


def write(results: Sequence[Any], outs: Sequence[Any]) -> None:
    """Copy each result to its place, if any. `copy_` knows the rules for leaves, views and wrappers."""
    places = [(k, out) for k, out in enumerate(outs) if out is not None]
    for k, out in places:
        layout = None if results[k] is None else Layout.like(_view_of(results[k]))
        methods.require_place("out" if len(outs) == 1 else f"out[{k}]", _view_of(out), layout)
    if any(_overlap(a, b) for (_, a), (_, b) in itertools.combinations(places, 2)):
        raise ValueError("two arrays in out overlap; give each result its own memory")
    for k, out in places:
        if isinstance(out, Tensor):
            out.copy_(results[k])
        else:
            bits = results[k].view(getattr(torch, f"int{8 * out.itemsize}")).numpy()
            out[...] = bits.view(out.dtype.newbyteorder("="))


def _view_of(x: Any) -> View:
    return View(*layouts.example_of(layouts.view_of(x))) if isinstance(x, Tensor) else HOST.view(x, 0)


def _overlap(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        start, end = (x.data_ptr() if isinstance(x, Tensor) else HOST.address(x) for x in (a, b))
    elif torch._C._is_alias_of(a, b):  # they may have no addresses
        start, end = (int(x.storage_offset()) * x.itemsize for x in (a, b))
    else:
        return False
    return overlap.overlaps(_view_of(a), _view_of(b), end - start)
