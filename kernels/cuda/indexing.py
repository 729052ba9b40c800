"""From indices to addresses, inside a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ..llvm.intrinsics import Scalars
from ..llvm.target import I32, I64, call
from .variant import REMAINING, Divisor, Walk


def divide(builder: ir.IRBuilder, index: ir.Value, axis: Any) -> Scalars:
    """divmod(index, the axis's length), in the index's own width."""
    kind = index.type
    length, multiplier, shift = (builder.trunc(x, kind) for x in axis[:3])
    name = "__nv_umul64hi" if kind == I64 else "__nv_umulhi"
    quotient = builder.lshr(call(builder, name, kind, builder.shl(index, kind(2)), multiplier), shift)
    return [quotient, builder.sub(index, builder.mul(quotient, length))]


def positions(builder: ir.IRBuilder, index: ir.Value, axes: Sequence[Any], is_wide: bool) -> Scalars:
    """Where item `index` lies along each axis. The last needs no division."""
    found, index = [], index if is_wide else builder.trunc(index, I32)
    for axis in axes[:-1]:
        index, position = divide(builder, index, axis)
        found.append(position)
    return [*found, index]


def moved(builder: ir.IRBuilder, place: Scalars, strides: Scalars, steps: ir.Value) -> Scalars:
    """Whatever has no stride stays where it is."""
    steps = builder.zext(steps, I64)
    changed = [builder.add(x, builder.mul(steps, stride)) for x, stride in zip(place, strides, strict=False)]
    return [*changed, *place[len(changed) :]]


def stepped(builder: ir.IRBuilder, place: Scalars, walk: Walk, step: ir.Value, may_overrun: bool) -> Scalars:
    """A thread's place at that step. Past its last one, no lanes are live."""
    found = [*moved(builder, place, walk.hop, step)]
    if may_overrun:
        is_own = builder.icmp_signed("<", step, builder.trunc(walk.steps, step.type))
        found[REMAINING] = builder.select(is_own, found[REMAINING], I64(0))
    return found


def locate(
    builder: ir.IRBuilder, place: Scalars, index: ir.Value, axes: Sequence[Any], is_wide: bool
) -> Scalars:
    for axis, position in zip(axes, positions(builder, index, axes, is_wide), strict=True):
        place = moved(builder, place, Divisor(*axis).strides, position)
    return place
