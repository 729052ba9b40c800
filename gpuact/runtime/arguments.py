"""From what a caller passed to the arrays of one backend."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuact.kernels.specs import FLOAT64, NATIVE_FLOATS
from gpuact.runtime.backend import BACKENDS, Array, Backend
from gpuact.runtime.host import HOST
from gpuact.runtime.methods import Method
from gpuact.runtime.rule import Dtypes, Input

_DLPACK_CUDA = (2, 13)  # device and managed memory
_EMPTY = {Dtypes.INTEGER: np.int64, Dtypes.BOOLEAN: np.bool_}


def places(out: Any, count: int) -> tuple[Any, ...]:
    """`out`, with an item for each of `count` results."""
    if count == 1:
        return (out,)
    advice = f"pass a tuple with a place for each of {count} results"
    if not isinstance(out, tuple):
        raise TypeError(f"out is a {type(out).__name__}; {advice}")
    if len(out) != count:
        raise ValueError(f"out has {len(out)} items; {advice}")
    return out


def is_plain_data(value: Any) -> bool:
    """Whether it is a Python number or list, which has no dtype or place of its own."""
    return type(value) not in BACKENDS and _is_plain_type(value.__class__)


@functools.lru_cache(maxsize=64)
def _is_plain_type(kind: type) -> bool:
    return issubclass(kind, (numbers.Number, list, tuple, range)) and not issubclass(kind, np.generic)


def is_cuda(value: Any) -> bool:
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def adopt(name: str, value: Any) -> tuple[Backend, Array]:
    """Where an array lives, and a plain view of it."""
    if backend_of := BACKENDS.get(type(value)):
        return backend_of(value), value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(value, np.ndarray) or not is_cuda(value):
        return HOST, np.asarray(value)
    from gpuact.runtime import cuda

    return cuda.adopt(value)


def gather(
    method: Method, values: Sequence[Any], outs: Sequence[Any]
) -> tuple[Backend, tuple[Array, ...], tuple[Array, ...]]:
    """The backend, the inputs and the outs. Python numbers and lists join the arrays beside them."""
    names = [spec.name for spec in method.inputs] + ["out"] * len(outs)
    for out in outs:
        _require_writable(out, [name for name, value in zip(names, values, strict=False) if value is out])
    arrays, origin, adopted = [*values, *outs], None, {}
    for k, (name, value) in enumerate(zip(names, arrays, strict=True)):
        if value is not None and not is_plain_data(value):
            if id(value) not in adopted:
                adopted[id(value)] = adopt(name, value)
            backend, arrays[k] = adopted[id(value)]
            origin = origin or (name, backend)
            if backend is not origin[1]:
                error = TypeError if HOST in (backend, origin[1]) else ValueError
                raise error(f"{name} is {backend} but {origin[0]} is {origin[1]}; move them to one device")
    backend = origin[1] if origin else HOST
    return (
        backend,
        converted(method, backend, arrays[: len(values)], arrays[len(values) :]),
        tuple(arrays[len(values) :]),
    )


def converted(
    method: Method, backend: Backend, values: Sequence[Any], outs: Sequence[Array] = ()
) -> tuple[Array, ...]:
    """The inputs, of which some are this backend's arrays already, with the rest made so."""
    arrays = list(values)
    views = [None if x is None or is_plain_data(x) else backend.view(x, 0) for x in (*values, *outs)]
    floats = (NATIVE_FLOATS.get(view.dtype.type) for view in views if view)
    dtype = next((dtype for dtype in floats if dtype is not None), FLOAT64)
    for k, spec in enumerate(method.inputs):
        if views[k] or values[k] is None:
            continue
        if spec.dtypes is Dtypes.RESULT:
            result = method.result(views[:k])  # type: ignore[arg-type]
            array = _as_array(spec, values[k], result.dtype)
            if method.rule.takes_number_as_dy and not array.ndim:
                array = np.full(result.shape, array)
        else:
            array = _as_array(spec, values[k], dtype)
        arrays[k] = backend.upload(array)
        views[k] = backend.view(arrays[k], k)
    return tuple(arrays)


def _as_array(spec: Input, value: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(value)
    if spec.dtypes in _EMPTY:
        return array if array.size else array.astype(_EMPTY[spec.dtypes])
    if array.dtype.kind not in "iu" and array.dtype.type not in NATIVE_FLOATS:
        raise TypeError(
            f"{spec.name} converts to dtype {array.dtype}; pass real numbers or an array of floats"
        )
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def _require_writable(out: Any, also_called: list[str]) -> None:
    name = f"{also_called[-1]}, which is written," if also_called else "out"
    if out is None or isinstance(out, np.ndarray):
        return
    if not is_cuda(out):
        raise TypeError(f"{name} is a {type(out).__name__}; pass an array that can be written")
    if type(out) not in BACKENDS:
        from gpuact.runtime import cuda

        if cuda.is_read_only(out):
            raise ValueError(f"{name} is read-only; pass an array that can be written")
