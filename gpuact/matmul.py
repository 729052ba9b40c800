"""A dense layer: the array library's matmul, then one fused pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuact import engine
from gpuact.backend import Array
from gpuact.call import Call, Like
from gpuact.fused import BiasAct, FusedOp
from gpuact.kernels.plan import dense_strides
from gpuact.op import Op
from gpuact.pullback import Pullback

_BIAS_ACT = BiasAct("bias_act", None, {"activation": None, "axis": -1})


class Dense(FusedOp):
    inputs = ("x", "w", "b")

    def __call__(
        self, x: Array, w: Array, b: Array | None = None, *, out: Array | None = None, **params: Any
    ) -> Array:
        return self.bind(**params)._dispatch("__call__", (x, w, b), out)

    def backward(
        self, x: Array, w: Array, b: Array | None, dy: Array, *, out: Any = None, **params: Any
    ) -> tuple[Array, Array, Array | None]:
        """dx, dw and db. This repeats the forward matmul; `vjp` does not."""
        return self.bind(**params)._dispatch("backward", (x, w, b, dy), out)

    def vjp(
        self, x: Array, w: Array, b: Array | None = None, *, out: Array | None = None, **params: Any
    ) -> tuple[Array, Pullback]:
        """The output, and a function from dy to dx, dw and db."""
        return self.bind(**params)._dispatch("vjp", (x, w, b), out)

    def _result(self, x: Array, w: Array, b: Array | None) -> Like:
        if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
            raise ValueError(f"x has shape {x.shape} and w has {w.shape}; they must be (..., K) and (K, N)")
        if b is not None and b.shape != w.shape[1:]:
            raise ValueError(f"b has shape {b.shape} but w has {w.shape}; pass a vector of {w.shape[1]}")
        shape = (*x.shape[:-1], w.shape[1])
        return Like(shape, x.dtype, dense_strides(shape, range(len(shape))[::-1], 1))

    def _epilogue(self, b: Array | None) -> tuple[Op, list[Array]]:
        """The op that follows the matmul, and its inputs after the product."""
        return (self._activation, []) if b is None else (_BIAS_ACT.bind(activation=self._activation), [b])

    def _compute(self, call: Call, y: Array, x: Array, w: Array, b: Array | None) -> None:
        epilogue, bias = self._epilogue(call.preserved(b))
        epilogue._compute(call, y, _product(call, x, w, y), *bias)

    def _compute_gradients(
        self, call: Call, gradients: Sequence[Array], x: Array, w: Array, b: Array | None, dy: Array
    ) -> None:
        epilogue, bias = self._epilogue(b)
        z = _product(call, x, w)
        _through_matmul(epilogue._compute_gradients, call, gradients, x, w, z, *bias, dy, scratch=z)

    def _compute_and_keep(
        self, call: Call, y: Array, x: Array, w: Array, b: Array | None
    ) -> tuple[Sequence[Array], Callable[..., None]]:
        x, w, b = map(call.preserved, (x, w, b))
        epilogue, bias = self._epilogue(b)
        z = _product(call, x, w, y if self._activation._masks else None)
        kept, through_epilogue = epilogue._compute_and_keep(call, y, z, *bias)
        return [x, w, *kept], functools.partial(_through_matmul, through_epilogue)


def _through_matmul(
    through_epilogue: Callable[..., None],
    call: Call,
    gradients: Sequence[Array],
    x: Array,
    w: Array,
    *kept_and_dy: Array,
    scratch: Array | None = None,
) -> None:
    (dx, dw, db), dy = gradients, kept_and_dy[-1]
    x, w = (_matrix(call, call.preserved(array)) for array in (x, w))
    dz = call.backend.allocator(dy.shape, x.dtype)() if scratch is None else scratch
    through_epilogue(call, [dz] if db is None else [dz, db], *kept_and_dy)
    dz = _matrix(call, dz)
    for gradient, left, right in (dx, dz, w.T), (dw, x.T, dz):
        product = _matmul(call, left, right, gradient.shape, gradient)
        if product is not gradient:
            engine.run(call.backend, engine.COPY, [product], [gradient])


def _product(call: Call, x: Array, w: Array, place: Array | None = None) -> Array:
    """x @ w, in `place` if that suits."""
    if place is not None:
        x, w = call.preserved(x), call.preserved(w)
    return _matmul(call, _matrix(call, x), _matrix(call, w), (*x.shape[:-1], w.shape[1]), place)


def _matmul(call: Call, left: Array, right: Array, shape: tuple[int, ...], place: Array | None) -> Array:
    if place is None or not (_suits_blas(call, place) and place.flags.c_contiguous):
        place = call.backend.allocator(shape, left.dtype)()
    call.is_replayable = False
    with np.errstate(all="ignore"):
        call.backend.library.matmul(left, right, out=place.reshape(left.shape[0], right.shape[1]))
    return place


def _suits_blas(call: Call, array: Array) -> bool:
    is_packed = array.flags.c_contiguous or array.flags.f_contiguous
    is_aligned = call.backend.address(array) % array.itemsize == 0
    return array.dtype == call.backend.matmul_type(call.dtype) and is_packed and is_aligned


def _matrix(call: Call, array: Array) -> Array:
    """`array` as rows, in a dtype that the library multiplies quickly."""
    if not _suits_blas(call, array):
        array = engine.copy(call.backend, array, call.backend.matmul_type(call.dtype))
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
