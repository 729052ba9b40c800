"""A dense layer: the array library's matmul, then one fused pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuact.kernels.plan import COPY
from gpuact.kernels.views import Shape, View
from gpuact.ops.aliases import as_activation
from gpuact.ops.declaration import Definition, Params
from gpuact.ops.elementwise import Elementwise
from gpuact.ops.fused import PassesOn, bias_act
from gpuact.ops.op import Op
from gpuact.ops.parameters import Parameter
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Layout, Plan
from gpuact.runtime.rule import Dtypes, Input, Kept, Rule

_INPUTS = Input("x"), Input("w"), Input("b", Dtypes.SAME_OR_FLOAT32, is_optional=True)


class _Matrix(NamedTuple):
    """A whole array that the library can multiply as it lies."""

    view: View
    is_transposed: bool = False

    @property
    def T(self) -> _Matrix:
        return _Matrix(self.view, not self.is_transposed)

    def of(self, array: Any) -> Any:
        *rows, columns = array.shape
        matrix = array.reshape(math.prod(rows), columns)
        return matrix.T if self.is_transposed else matrix


@dataclasses.dataclass(frozen=True)
class Dense(Rule):
    plain: Elementwise
    """What follows the matmul where there is no b."""
    biased: Elementwise

    inputs = _INPUTS

    def result(self, x: View, w: View, b: View | None) -> Layout:
        if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
            raise ValueError(f"x has shape {x.shape} and w has {w.shape}; they must be (..., K) and (K, N)")
        if b is not None and b.shape != w.shape[1:]:
            raise ValueError(f"b has shape {b.shape} but w has {w.shape}; pass a vector of {w.shape[1]}")
        return Layout.in_c_order(Layout.like(x).dtype, (*x.shape[:-1], w.shape[1]))

    def _epilogue(self, b: View | None) -> tuple[Elementwise, list[View]]:
        """The rule that follows the matmul, and its operands after the product."""
        return (self.plain, []) if b is None else (self.biased, [b])

    def forward(self, plan: Plan, y: View, x: View, w: View, b: View) -> None:
        x, w, b = map(plan.preserved, (x, w, b))
        epilogue, bias = self._epilogue(b)
        epilogue.forward(plan, y, _matmul(plan, _matrix(plan, x), _matrix(plan, w), y.shape, y), *bias)

    def backward(self, plan: Plan, gradients: Sequence[View], x: View, w: View, b: View, dy: View) -> None:
        (epilogue, bias), (dx, dw, db) = self._epilogue(b), gradients
        left, right = (_matrix(plan, plan.preserved(view)) for view in (x, w))
        z = _matmul(plan, left, right, dy.shape)
        epilogue.backward(plan, [z, *self._epilogue(db)[1]], z, *bias, dy)
        _through_matmul(plan, dx, dw, left, right, z)

    def keeps(self, backend: Backend, x: View, w: View, b: View) -> Sequence[Kept]:
        (epilogue, bias), y = self._epilogue(b), self.result(x, w, b)
        z = y._replace(dtype=backend.matmul_type(y.dtype))
        kept = epilogue.keeps(backend, z.at(0), *bias)
        return [0, 1, *(item if isinstance(item, Layout) else (z, 2)[item] for item in kept)]

    def forward_keeping(self, plan: Plan, y: View, kept: Sequence[View], x: View, w: View, b: View) -> None:
        epilogue, bias = self._epilogue(plan.preserved(b))
        z = _matmul(
            plan, _matrix(plan, x), _matrix(plan, w), y.shape, y if epilogue.formula.masks else kept[2]
        )
        epilogue.forward_keeping(plan, y, kept[2:], z, *bias)

    def pullback(self, plan: Plan, gradients: Sequence[View], x: View, w: View, *kept_and_dy: View) -> None:
        dx, dw, db = gradients
        epilogue, dbias = self._epilogue(db)
        left, right = (_matrix(plan, plan.preserved(view)) for view in (x, w))
        dz = plan.new(Layout.in_c_order(left.view.dtype, kept_and_dy[-1].shape))
        epilogue.pullback(plan, [dz, *dbias], *kept_and_dy)
        _through_matmul(plan, dx, dw, left, right, dz)


def _through_matmul(plan: Plan, dx: View, dw: View, x: _Matrix, w: _Matrix, dz: View) -> None:
    for gradient, left, right in (dx, _Matrix(dz), w.T), (dw, x.T, _Matrix(dz)):
        if (product := _matmul(plan, left, right, gradient.shape, gradient)) is not gradient:
            plan.run(COPY, gradient.shape, [product], [gradient])


def _matmul(plan: Plan, left: _Matrix, right: _Matrix, shape: Shape, place: View | None = None) -> View:
    """The product, in `place` if that suits."""
    if place is None or not (_is_multiplied_as_it_is(plan, place) and place.is_in_c_order):
        place = plan.new(Layout.in_c_order(left.view.dtype, shape))
    matmul, product = plan.backend.library.matmul, _Matrix(place)

    def multiply(a: Any, b: Any, out: Any) -> None:
        with np.errstate(all="ignore"):
            matmul(left.of(a), right.of(b), out=product.of(out))

    plan.call(multiply, left.view, right.view, place)
    return place


def _is_multiplied_as_it_is(plan: Plan, view: View) -> bool:
    is_aligned = plan.misalignment(view) % view.dtype.itemsize == 0
    return is_aligned and view.dtype == plan.backend.matmul_type(Layout.like(view).dtype)


def _matrix(plan: Plan, view: View) -> _Matrix:
    """`view` as rows, in a dtype that the library multiplies quickly."""
    transposed = view._replace(shape=view.shape[::-1], strides=view.strides[::-1])
    is_packed = view.is_in_c_order or (view.ndim == 2 and transposed.is_in_c_order)
    if is_packed and _is_multiplied_as_it_is(plan, view):
        return _Matrix(view)
    dtype = plan.backend.matmul_type(Layout.like(view).dtype)
    layout = Layout(dtype, view.shape, view.order) if view.ndim == 2 else Layout.in_c_order(dtype, view.shape)
    return _Matrix(plan.copy(view, layout))


class _DenseDeclaration(PassesOn):
    def define(self, params: Params) -> Definition:
        plain, biased = (op.task() for op in (params["activation"], bias_act.bind(**params)))
        assert isinstance(plain.rule, Elementwise)
        assert isinstance(biased.rule, Elementwise)
        return Dense(plain.rule, biased.rule), plain.numbers.tolist()


dense = Op(
    _DenseDeclaration(
        "dense",
        """activation(x @ w + b), where x is (..., K), w is (K, N) and b is (N,) or None.

        >>> ga.dense([[1.0, 2.0]], [[1.0], [1.0]], [1.0], activation="cube")
        array([[64.]])
        """,
        _INPUTS,
        {"activation": Parameter(as_activation)},
    )
)

relu_layer = Op(
    dense.declaration,
    "relu_layer",
    """relu(x @ w + b), where x is (..., K), w is (K, N) and b is (N,) or None.

    >>> ga.relu_layer([[1.0, 2.0]], [[1.0, -1.0], [1.0, -1.0]])
    array([[3., 0.]])
    """,
    activation="relu",
)
