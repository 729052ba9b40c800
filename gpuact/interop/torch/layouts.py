"""Between a tensor's dtype, sizes and strides, which may be symbolic, and the views that rules work with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuact.kernels.views import Shape, View
from gpuact.runtime.program import Layout

_UNKNOWN_SIZE = 4096


def _numpy_dtypes() -> dict[torch.dtype, np.dtype]:
    names = {
        dtype: str(dtype).removeprefix("torch.")
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype)
    }
    return {dtype: np.dtype(name) for dtype, name in names.items() if name in np.sctypeDict}


NUMPY_DTYPES = _numpy_dtypes()


def torch_dtype(dtype: Any) -> torch.dtype:
    if not hasattr(torch, dtype.name):
        raise TypeError(f"an array has dtype {dtype}, which no tensor can have; pass floats")
    return getattr(torch, dtype.name)


class _SymbolicView(View):
    """Its sizes are symbols, and its strides are examples that say only how its axes lie."""

    @property
    def order(self) -> Shape:
        return View(*example_of(self)).order

    @property
    def is_in_c_order(self) -> bool:
        return View(*example_of(self)).is_in_c_order


def _example(size: int | torch.SymInt) -> int:
    """A value that a size may have. Asking adds no guard."""
    if isinstance(size, int):
        return size
    hint, expression = size.node.hint, size.node.expr
    return int(
        expression.xreplace(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)) if hint is None else hint
    )


def view(dtype: np.dtype, shape: Sequence[Any], strides: Sequence[Any], slot: int) -> View:
    """`strides` count elements."""
    kind = View if all(isinstance(size, int) for size in shape) else _SymbolicView
    return kind(dtype, tuple(shape), tuple([_example(stride) * dtype.itemsize for stride in strides]), slot)


def view_of(x: Tensor, slot: int = 0) -> View:
    if x.dtype not in NUMPY_DTYPES:
        raise TypeError(f"a tensor has dtype {x.dtype}; use float16, bfloat16, float32 or float64")
    if not (tracer := torch._C._get_tracing_state()):
        return view(NUMPY_DTYPES[x.dtype], x.shape, x.stride(), slot)
    torch._C._set_tracing_state(None)  # while jit.trace records, sizes come as tensors
    try:
        return view_of(x, slot)
    finally:
        torch._C._set_tracing_state(tracer)


def views_of(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else view_of(x, slot) for slot, x in enumerate(tensors)]


def example_of(described: Any) -> Any:
    """A view or a layout, with an example for each symbolic size."""
    return described._replace(shape=tuple(map(_example, described.shape)))


def strides_of(layout: Layout) -> tuple[Any, ...]:
    strides, stride = [1] * len(layout.shape), 1
    for axis in layout.order:
        strides[axis], stride = stride, stride * torch.sym_max(layout.shape[axis], 1)
    return tuple(strides)


def empty(layout: Layout, like: Tensor) -> Tensor:
    """A tensor of that layout, on the device of `like`."""
    stored = layout.stored
    return like.new_empty_strided(stored.shape, strides_of(stored), dtype=torch_dtype(stored.dtype))
