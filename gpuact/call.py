"""One call's arrays: the one place where they are checked, before anything is written."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuact import engine
from gpuact.backend import HOST, Array, Backend
from gpuact.kernels.plan import Shape
from gpuact.kernels.spec import FLOAT32, FLOAT64, FLOATS
from gpuact.overlap import coincide, overlaps, overlaps_itself

_NATIVE = {dtype.type: dtype for dtype in FLOATS}
_MAY_BE_FLOAT32 = ("bias", "b", "weight")
_DLPACK_CUDA = (2, 13)  # device and managed memory


class Like(NamedTuple):
    """The description of an array, without its memory."""

    shape: Shape
    dtype: np.dtype
    strides: Shape

    @classmethod
    def of(cls, array: Array, shape: Shape | None = None) -> Like:
        return cls(array.shape if shape is None else shape, _NATIVE[array.dtype.type], array.strides)


class Origin(NamedTuple):
    """The array that the others must match."""

    name: str
    backend: Backend
    dtype: np.dtype


class Call:
    """Turns inputs into arrays of one backend and dtype, then hands out checked places for the results."""

    def __init__(self, inputs: dict[str, Any], out: Any, origin: Origin | None = None) -> None:
        self._out, self._inputs, arrays = out, inputs, {}
        for name, value in inputs.items():
            if (adopted := _adopt(name, value)) is not None:
                backend, arrays[name] = adopted
                if origin is None:
                    origin = Origin(name, backend, _NATIVE[arrays[name].dtype.type])
                else:
                    _match(name, backend, arrays[name], origin)
        self.origin = origin or _origin_of(out[0] if isinstance(out, tuple) and out else out)
        self.backend = self.origin.backend
        self.arrays = [
            arrays[name] if name in arrays else self._convert(name, v) for name, v in inputs.items()
        ]

    def _convert(self, name: str, value: Any) -> Array | None:
        """Python numbers and lists take the dtype and the place of the arrays beside them."""
        if value is None and name == "b":
            return None
        array = np.asarray(value)
        if array.dtype.kind not in "iu" and array.dtype.type not in _NATIVE:
            raise TypeError(
                f"{name} converts to dtype {array.dtype}; pass real numbers or an array of floats"
            )
        with np.errstate(all="ignore"):
            return self.backend.as_current(self.backend.library.asarray, array.astype(self.origin.dtype))

    def results(self, *likes: Like | None) -> list[Array]:
        """Arrays for the results: the caller's `out`, or new ones."""
        given = self._given(len(likes))
        results = [
            self._result(name, out, like) for (name, out), like in zip(given.items(), likes, strict=True)
        ]
        self.outs = [result for result, out in zip(results, given.values(), strict=True) if out is not None]
        for k, out in enumerate(self.outs):
            if any(overlaps(self.backend, out, other) for other in self.outs[:k]):
                raise ValueError("two arrays in out overlap; give each result its own memory")
        answer = [result if out is None else out for result, out in zip(results, given.values(), strict=True)]
        self.answer = answer[0] if len(answer) == 1 else tuple(answer)
        return results

    def _given(self, count: int) -> dict[str, Any]:
        out = self._out
        if count == 1:
            # An in-place call names the input.
            names = (f"{name} (which is written)" for name, value in self._inputs.items() if value is out)
            return {"out" if out is None else next(names, "out"): out}
        if out is not None and not isinstance(out, tuple):
            raise TypeError(
                f"out is a {type(out).__name__}; pass a tuple with a place for each of {count} results"
            )
        if out is not None and len(out) != count:
            raise ValueError(
                f"out has {len(out)} items; pass a tuple with a place for each of {count} results"
            )
        return {f"out[{k}]": out and out[k] for k in range(count)}

    def _result(self, name: str, out: Any, like: Like | None) -> Array | None:
        if out is None:
            return like and self.backend.empty_like(*like)
        if like is None:
            raise ValueError(f"{name} is for the gradient of an input that is None; pass None there too")
        if not (isinstance(out, np.ndarray) or is_cuda(out)):
            raise TypeError(f"{name} is a {type(out).__name__}; pass an array that can be written")
        backend, array = _adopt(name, out)
        _match(name, backend, array, self.origin._replace(name="the result", dtype=like.dtype))
        require_shape(name, array, "the result", like.shape)
        if overlaps_itself(array.shape, array.strides, array.itemsize):
            raise ValueError(f"{name} overlaps itself, as a broadcast view does; pass a copy of it")
        if _is_read_only(out):
            raise ValueError(f"{name} is read-only; pass an array that can be written")
        return array

    def run(
        self, task: engine.Task, inputs: Sequence[Array], outputs: Sequence[Array], axis: int | None = None
    ) -> None:
        """As `engine.run`, with the result as if all inputs were read first."""
        if self.outs:
            inputs = [self._apart(array, outputs, inputs[0].shape) for array in inputs]
        engine.run(self.backend, task, inputs, outputs, axis)

    def _apart(self, array: Array, outputs: Sequence[Array], shape: Shape) -> Array:
        backend = self.backend
        for output in outputs:
            if engine.Mask in (type(array), type(output)) or not overlaps(backend, array, output):
                continue
            if not (output.shape == shape and coincide(backend, array, output)):
                return engine.copy(backend, array)
        return array

    def preserved(self, array: Array | None) -> Array | None:
        """`array`, or a copy if this call's results will overwrite any of it."""
        if array is not None and any(overlaps(self.backend, array, out) for out in self.outs):
            return engine.copy(self.backend, array)
        return array


def _is_cupy(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_cuda(value: Any) -> bool:
    if _is_cupy(value):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def _adopt(name: str, value: Any) -> Any:
    """Where an array lives and a plain view of it; None for Python numbers and lists."""
    backend: Backend = HOST
    if type(value) is np.ndarray:
        array = value
    elif value is None or (
        isinstance(value, (numbers.Number, list, tuple, range)) and not isinstance(value, np.generic)
    ):
        return None
    elif is_cuda(value):
        from gpuact import cuda

        backend, array = cuda.adopt(value)
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    else:
        array = np.asarray(value)
    if array.dtype.type not in _NATIVE:
        raise TypeError(
            f"{name} has dtype {array.dtype}; use float16, bfloat16, float32 or float64, "
            "for example with .astype(np.float32)"
        )
    return backend, array


def _origin_of(out: Any) -> Origin:
    """For inputs that are all Python numbers and lists."""
    backend, array = _adopt("out", out) or (HOST, np.empty(0, FLOAT64))
    return Origin("out", backend, _NATIVE[array.dtype.type])


def _match(name: str, backend: Backend, array: Array, origin: Origin) -> None:
    if backend is not origin.backend:
        error = TypeError if HOST in (backend, origin.backend) else ValueError
        raise error(f"{name} is {backend} but {origin.name} is {origin.backend}; move them to one device")
    dtype = _NATIVE[array.dtype.type]
    is_wide_vector = name in _MAY_BE_FLOAT32 and dtype is FLOAT32 and origin.dtype.itemsize == 2
    if dtype is not origin.dtype and not is_wide_vector:
        raise TypeError(
            f"{name} has dtype {dtype} but {origin.name} has {origin.dtype}; convert one with .astype()"
        )


def _is_read_only(out: Any) -> bool:
    if isinstance(out, np.ndarray):
        return not out.flags.writeable
    return not _is_cupy(out) and getattr(out, "__cuda_array_interface__", {"data": (0, False)})["data"][1]


def require_shape(name: str, array: Array, other: str, shape: Shape) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape} but {other} has {shape}; they must be equal")


def require_axis(axis: int, array: Array) -> int:
    """`axis`, counted from the front."""
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis is {axis} but x has shape {array.shape}; pick one of its {array.ndim} axes")
    return axis % array.ndim


def along(name: str, vector: Array, x: Array, axis: int) -> tuple[Any, ...]:
    """The index that lays `vector` along that axis of x."""
    axis = require_axis(axis, x)
    if vector.shape != (x.shape[axis],):
        raise ValueError(
            f"{name} has shape {vector.shape} but x has shape {x.shape}; "
            f"pass a vector of {x.shape[axis]} for axis {axis}"
        )
    return tuple(slice(None) if k == axis else None for k in range(x.ndim))
