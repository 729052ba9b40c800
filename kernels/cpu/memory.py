"""Raw memory, atomics and C calls for `@njit` code."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils

from ..llvm.intrinsics import instruction
from ..llvm.target import I8, I32, I64, call
from .compiler import MACHINE

_IS_ARM = MACHINE[0].startswith(("aarch64", "arm64"))


def record(**fields: Any) -> np.dtype:
    """A C struct. A field is a dtype, or a shape of 64-bit integers."""
    return np.dtype(
        [(k, (np.int64, v) if isinstance(v, tuple) else v) for k, v in fields.items()], align=True
    )


def offset(layout: np.dtype, field: str) -> int:
    assert layout.fields
    return layout.fields[field][1]


def viewer(layout: np.dtype) -> Any:
    """An instruction that gives the record at an address."""

    @instruction(returns=from_dtype(layout))
    def view(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, ir.ArrayType(I8, layout.itemsize).as_pointer())

    return view


def reserve(builder: ir.IRBuilder, size: int) -> ir.Value:
    """The address of `size` bytes, valid until the function returns."""
    with builder.goto_entry_block():
        space = builder.alloca(I8, size)
    space.align = 64
    return builder.ptrtoint(space, I64)


def stack_space(size: int) -> Any:
    """`reserve`, as an instruction."""
    return instruction(returns=types.int64)(lambda builder: reserve(builder, size))


def accessors(bits: int) -> tuple[Any, Any]:
    """load(address) and store(address, value), for unsigned integers at any alignment."""
    kind = ir.IntType(bits)

    @instruction(returns=types.int64)
    def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.zext(builder.load(builder.inttoptr(address, kind.as_pointer()), align=1), I64)

    @instruction()
    def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(builder.trunc(value, kind), builder.inttoptr(address, kind.as_pointer()), align=1)

    return load, store


load64, store64 = accessors(64)


def atomic(operation: str, bits: int = 64) -> Any:
    """An instruction that updates the integer at an address and returns what it was."""
    kind = ir.IntType(bits)

    @instruction(returns=types.int64)
    def update(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
        pointer = builder.inttoptr(address, kind.as_pointer())
        return builder.zext(
            builder.atomic_rmw(operation, pointer, builder.trunc(value, kind), "seq_cst"), I64
        )

    return update


atomic_add, atomic_swap = atomic("add"), atomic("xchg")


@instruction(returns=types.int64)
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "seq_cst", align=8)


@instruction(returns=types.int64)
def identity(builder: ir.IRBuilder, python_object: ir.Value) -> ir.Value:
    """id(), for an object that is passed in as it is."""
    return builder.ptrtoint(python_object, I64)


@instruction(returns=types.Object(object))
def as_object(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """The reverse of `identity`. Returning it to Python gives away one reference."""
    return builder.inttoptr(address, I8.as_pointer())


@instruction(returns=types.int64)
def call_c(builder: ir.IRBuilder, function: Any, a: Any, b: Any, c: Any, d: Any) -> ir.Value:
    """Call the C function at an address, whose arguments and result are pointers or integers."""
    return builder.call(
        builder.inttoptr(function, ir.FunctionType(I64, [I64] * 4).as_pointer()), [a, b, c, d]
    )


@instruction()
def call_kernel(builder: ir.IRBuilder, kernel: Any, a: Any, b: Any, c: Any, rows: Any, columns: Any) -> None:
    """Call compiled code that takes three addresses and the size of a tile."""
    # Numba's calling convention starts with places for a result and an exception.
    unused = cgutils.alloca_once(builder, I64)
    arguments = [unused, unused, a, b, c, rows, columns]
    signature = ir.FunctionType(I32, [argument.type for argument in arguments])
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), arguments)


@instruction(returns=types.int64)
def swap_float_mode(builder: ir.IRBuilder, mode: ir.Value) -> ir.Value:
    """Set Arm's FPCR or x86's MXCSR, and return what it was."""
    if _IS_ARM:
        old = call(builder, "llvm.aarch64.get.fpcr", I64)
        with builder.if_then(builder.icmp_unsigned("!=", old, mode)):  # a write can stall the pipeline
            call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return old
    if not MACHINE[0].startswith("x86"):
        return mode
    old, new = cgutils.alloca_once(builder, I32), cgutils.alloca_once_value(builder, builder.trunc(mode, I32))
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), old)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), new)
    return builder.zext(builder.load(old), I64)


# Arm has no penalty for subnormals, so it never flushes them.
IEEE_MODE, FLUSHING_MODE = (0, 0) if _IS_ARM else (0x1FBF, 0x9FBF)


@instruction(returns=types.int64)
def release_gil(builder: ir.IRBuilder) -> ir.Value:
    return builder.ptrtoint(call(builder, "PyEval_SaveThread", I8.as_pointer()), I64)


@instruction()
def acquire_gil(builder: ir.IRBuilder, state: ir.Value) -> None:
    call(builder, "PyEval_RestoreThread", ir.VoidType(), builder.inttoptr(state, I8.as_pointer()))


yield_processor = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)
