"""Spots arguments that need an adapter, without importing their libraries."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

Adapter = Callable[[Any, str, tuple[Any, ...], Any], Any]
"""Takes an op or a pullback, the name of a public method, the inputs and `out`."""

_ADAPTERS = {
    "torch.Tensor": "gpuact.torch_adapter:apply",
    "dask.array.core.Array": "gpuact.dask_adapter:apply",
    "dask.array._array_expr._collection.Array": "gpuact.dask_adapter:apply",
    "gpuact.tracing.Traced": "gpuact.tracing:apply",
}


@functools.cache
def _adapter_of(kind: type) -> Adapter | None:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next((pkgutil.resolve_name(_ADAPTERS[name]) for name in names if name in _ADAPTERS), None)


def adapter_for(inputs: tuple[Any, ...], out: Any) -> Adapter | None:
    for value in inputs if out is None else inputs + (out if type(out) is tuple else (out,)):
        if adapter := _adapter_of(value.__class__):
            return adapter
    return None
