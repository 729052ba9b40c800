"""Building blocks that `@njit` and `@cuda.jit` kernels both call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from ..specs import Spec
from .target import I64

Scalars = Sequence[ir.Value]


def instruction(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *arguments)` callable from a kernel. Tuples come and go as lists.

    `returns` is a Numba type, or the position of the argument whose type is returned.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Scalars) -> Any:
            result = emit(builder, *map(functools.partial(_unpack, builder), signature.args, arguments))
            is_tuple = isinstance(signature.return_type, types.BaseTuple)
            return context.make_tuple(builder, signature.return_type, result) if is_tuple else result

        @functools.wraps(emit)
        def resolve(_: Any, *kinds: Any) -> Any:
            return (kinds[returns] if isinstance(returns, int) else returns)(*kinds), lower

        return intrinsic(resolve)

    return decorate


def _unpack(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return value
    return [_unpack(builder, member, builder.extract_value(value, k)) for k, member in enumerate(kind)]


def integers(count: int) -> Any:
    return types.Tuple([types.int64] * count)


def reals(spec: Spec, count: int) -> Any:
    return types.Tuple([from_dtype(spec.compute)] * count)


def moved(builder: ir.IRBuilder, addresses: Scalars, strides: Scalars, steps: ir.Value) -> Scalars:
    return [builder.add(a, builder.mul(steps, stride)) for a, stride in zip(addresses, strides, strict=False)]


def along_row(builder: ir.IRBuilder, spec: Spec, addresses: Scalars, index: ir.Value) -> Scalars:
    return moved(builder, addresses, [I64(operand.pitch) for operand in spec.operands], index)


advance = instruction(returns=0)(moved)
"""advance(addresses, strides, steps)"""
