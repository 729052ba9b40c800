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
from gpuact.runtime.overlap import coincide, overlaps, overlaps_itself

_NATIVE = {dtype.type: dtype for dtype in FLOATS}
_MAY_BE_FLOAT32 = ("bias", "b", "weight")
_DLPACK_CUDA = (2, 13)  # device and managed memory


class Like(NamedTuple):
    """An array's layout without its memory. The array itself serves wherever this does."""

    shape: Shape
    dtype: np.dtype
    strides: Shape


Origin = tuple[str, Backend, np.dtype]
"""The name, place and dtype of the array that the others must match."""


class Call:
    """Turns inputs into arrays of one backend and dtype, then hands out checked places for the results."""

    __slots__ = (
        "_inputs",
        "_names",
        "_out",
        "answer",
        "arrays",
        "backend",
        "dtype",
        "is_replayable",
        "launches",
        "outs",
    )

    def __init__(
        self, names: Sequence[str], inputs: Sequence[Any], out: Any, origin: Origin | None = None
    ) -> None:
        self._names, self._inputs, self._out = names, inputs, out
        self.launches: list[engine.Launched] = []
        self.is_replayable = True  # for as long as those launches are all of its work
        self.arrays, plain_data = list(inputs), []
        for k, value in enumerate(inputs):
            if adopted := _adopt(names[k], value):
                backend, self.arrays[k], dtype = adopted
                origin = origin or (names[k], backend, dtype)
                if backend is not origin[1] or dtype is not origin[2]:
                    _refuse_mismatch(names[k], backend, dtype, origin)
            else:
                plain_data.append(k)
        _, self.backend, self.dtype = origin or _origin_of(out[0] if isinstance(out, tuple) and out else out)
        for k in plain_data:
            self.arrays[k] = self._convert(names[k], inputs[k])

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
            return self.backend.as_current(self.backend.library.asarray, array.astype(self.dtype))

    def result(self, like: Like) -> Array:
        """The array for the one result: the caller's `out`, or a new one."""
        out = self._out
        if out is None:
            self.outs, self.answer = [], self._new(like)
            return self.answer
        name = "out"
        for k, value in enumerate(self._inputs):
            if value is out:
                name = f"{self._names[k]}, which is written,"
        self.outs, self.answer = [self._writable(name, out, like)], out
        return self.outs[0]

    def results(self, likes: Sequence[Like | None]) -> list[Array]:
        """As `result`, for any number of them."""
        if len(likes) == 1:
            return [self.result(*likes)]  # type: ignore[arg-type]
        given = (None,) * len(likes) if self._out is None else _require_tuple(self._out, len(likes))
        self.outs, results, answer = [], [], []
        for k, like in enumerate(likes):
            if given[k] is None:
                results.append(None if like is None else self._new(like))
                answer.append(results[k])
                continue
            results.append(self._writable(f"out[{k}]", given[k], like))
            answer.append(given[k])
            if any(overlaps(self.backend, results[k], other) for other in self.outs):
                raise ValueError("two arrays in out overlap; give each result its own memory")
            self.outs.append(results[k])
        self.answer = tuple(answer)
        return results

    def _new(self, like: Like) -> Array:
        return self.backend.allocator(like.shape, _NATIVE[like.dtype.type], like.strides)()

    def _writable(self, name: str, out: Any, like: Like | None) -> Array:
        if like is None:
            raise ValueError(f"{name} is for the gradient of an input that is None; pass None there too")
        if not (isinstance(out, np.ndarray) or is_cuda(out)):
            raise TypeError(f"{name} is a {type(out).__name__}; pass an array that can be written")
        backend, array, dtype = _adopt(name, out)
        if backend is not self.backend or dtype.type is not like.dtype.type:
            _refuse_mismatch(name, backend, dtype, ("the result", self.backend, _NATIVE[like.dtype.type]))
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
        launched = engine.run(self.backend, task, inputs, outputs, axis)
        self.launches += launched or []
        self.is_replayable &= launched is not None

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
        if self.outs and array is not None and any(overlaps(self.backend, array, out) for out in self.outs):
            return engine.copy(self.backend, array)
        return array


def is_cupy(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_cuda(value: Any) -> bool:
    if is_cupy(value):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def _adopt(name: str, value: Any) -> Any:
    """Where an array lives, a plain view of it and its dtype; None for Python numbers and lists."""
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
    if (dtype := _NATIVE.get(array.dtype.type)) is None:
        raise TypeError(
            f"{name} has dtype {array.dtype}; use float16, bfloat16, float32 or float64, "
            "for example with .astype(np.float32)"
        )
    return backend, array, dtype


def _origin_of(out: Any) -> Origin:
    """For inputs that are all Python numbers and lists."""
    backend, _, dtype = _adopt("out", out) or (HOST, None, FLOAT64)
    return "out", backend, dtype


def _refuse_mismatch(name: str, backend: Backend, dtype: np.dtype, origin: Origin) -> None:
    """The one mismatch that passes is a float32 vector beside 16-bit arrays."""
    other, other_backend, other_dtype = origin
    if backend is not other_backend:
        error = TypeError if HOST in (backend, other_backend) else ValueError
        raise error(f"{name} is {backend} but {other} is {other_backend}; move them to one device")
    if not (name in _MAY_BE_FLOAT32 and dtype is FLOAT32 and other_dtype.itemsize == 2):
        raise TypeError(f"{name} has dtype {dtype} but {other} has {other_dtype}; convert one with .astype()")


def _require_tuple(out: Any, count: int) -> tuple[Any, ...]:
    advice = f"pass a tuple with a place for each of {count} results"
    if not isinstance(out, tuple):
        raise TypeError(f"out is a {type(out).__name__}; {advice}")
    if len(out) != count:
        raise ValueError(f"out has {len(out)} items; {advice}")
    return out


def _is_read_only(out: Any) -> bool:
    if isinstance(out, np.ndarray):
        return not out.flags.writeable
    return not is_cupy(out) and getattr(out, "__cuda_array_interface__", {"data": (0, False)})["data"][1]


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
    return (None,) * axis + (slice(None),) + (None,) * (x.ndim - axis - 1)
