"""The instructions behind `Value`, as LLVM IR. What differs by processor is left to two subclasses."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from ..graph.values import Value, emit
from ..spec import BFLOAT16, Combine, Operand, Spec

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


class Target(abc.ABC):
    """Emits code for `parts` registers at a time."""

    coarse = False
    """Whether the hardware's approximate instructions are accurate enough."""

    has_tables = False
    """Whether one instruction picks each lane's entry from a table of 32."""

    def __init__(self, builder: ir.IRBuilder, spec: Spec, parts: int) -> None:
        self.builder, self.spec, self.storage, self.parts = builder, spec, spec.storage, parts
        self.info = np.finfo(spec.compute)
        self.scalar = ir.DoubleType() if self.info.bits == 64 else ir.FloatType()
        self.real, self.integer = self.register(self.scalar), self.register(ir.IntType(self.info.bits))

    # Whole values

    def lift(self, x: Value | float) -> Value:
        return x if isinstance(x, Value) else Value(self, [self.constant(self.real, float(x))] * self.parts)

    def spread(self, scalar: ir.Value) -> Value:
        """One run-time number in every lane."""
        return Value(self, [self.splat(scalar)] * self.parts)

    def merge_parts(self, x: Value, combine: Combine) -> ir.Value:
        parts = list(x.parts)
        while len(parts) > 1:
            parts.append(self.merge(parts.pop(0), parts.pop(0), combine))
        return parts[0]

    def merge(self, a: ir.Value, b: ir.Value, combine: Combine) -> ir.Value:
        return combine(Value(self, [a]), Value(self, [b])).parts[0]

    def where_rarely(self, condition: Value, costly: Callable[[], Value], usual: Value) -> Value:
        """where(condition, costly(), usual), skipping `costly` unless a lane needs it."""
        builder = self.builder
        needed, *others = condition.parts
        for other in others:
            needed = self.either(needed, other)
        needed, before = self.any(needed), builder.block
        with builder.if_then(needed, likely=False):
            mended, inside = emit("select", condition, costly(), usual), builder.block
        merged = [builder.phi(part.type) for part in usual.parts]
        for phi, old, new in zip(merged, usual.parts, mended.parts, strict=True):
            phi.add_incoming(old, before)
            phi.add_incoming(new, inside)
        return Value(self, merged)

    def remember(self, compute: Callable[[], Value]) -> Value:
        """A value that a row's last stage and its map both work out, and a kernel may keep in between."""
        return compute()

    @abc.abstractmethod
    def load(self, operand: Operand, address: ir.Value) -> Value: ...

    @abc.abstractmethod
    def store(self, operand: Operand, address: ir.Value, x: Value) -> None: ...

    # Registers

    @abc.abstractmethod
    def register(self, element: ir.Type) -> ir.Type: ...

    @abc.abstractmethod
    def splat(self, scalar: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def any(self, condition: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def library(self, *arguments: ir.Value, function: str) -> ir.Value:
        """A function of the C maths library."""

    def constant(self, kind: ir.Type, number: float) -> ir.Constant:
        return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fadd(a, b)

    def subtract(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fsub(a, b)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fmul(a, b)

    def divide(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fdiv(a, b)

    def fmod(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.frem(a, b)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.library(a, b, c, function="fma")

    def negate(self, x: ir.Value) -> ir.Value:
        # NVVM's dialect of LLVM has no fneg.
        return self.builder.fsub(self.constant(self.real, -0.0), x)

    def absolute(self, x: ir.Value) -> ir.Value:
        return self.library(x, function="fabs")

    def copysign(self, magnitude: ir.Value, sign: ir.Value) -> ir.Value:
        return self.library(magnitude, sign, function="copysign")

    def compare(self, a: ir.Value, b: ir.Value, *, relation: str) -> ir.Value:
        return self.builder.fcmp_ordered(relation, a, b)

    def both(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.and_(a, b)

    def either(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.or_(a, b)

    def invert(self, condition: ir.Value) -> ir.Value:
        return self.builder.xor(condition, self.constant(condition.type, 1))

    def select(self, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(condition, a, b)

    def at_least(self, x: ir.Value, low: ir.Value) -> ir.Value:
        return self.select(self.compare(x, low, relation="<"), low, x)

    def at_most(self, x: ir.Value, high: ir.Value) -> ir.Value:
        return self.select(self.compare(x, high, relation=">"), high, x)

    def ldexp(self, x: ir.Value, n: ir.Value) -> ir.Value:
        """x·2ⁿ for a whole n. Where 2ⁿ is not a normal number it may be taken as 0 or inf."""
        bias, fraction_bits = self.info.maxexp - 1, self.info.nmant
        n = self.at_most(
            self.at_least(n, self.constant(self.real, -bias)), self.constant(self.real, bias + 1)
        )
        in_low_bits = self.add(n, self.constant(self.real, 2.0**fraction_bits + bias))
        power = self.bitwise("shl", self.builder.bitcast(in_low_bits, self.integer), fraction_bits)
        return self.multiply(x, self.builder.bitcast(power, self.real))

    def exponent(self, x: ir.Value) -> ir.Value:
        """floor(log2 x) for a positive normal x."""
        bias, fraction_bits = self.info.maxexp - 1, self.info.nmant
        field = self.bitwise("lshr", self.builder.bitcast(x, self.integer), fraction_bits)
        return self.builder.sitofp(self.bitwise("sub", field, bias), self.real)

    def bitwise(self, instruction: str, bits: ir.Value, number: int) -> ir.Value:
        return getattr(self.builder, instruction)(bits, self.constant(bits.type, number))

    # Between stored bits and the type of the computation

    def decode(self, bits: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype.type is BFLOAT16.type:
            bits = self.bitwise("shl", self.builder.zext(bits, self.integer), 16)
        elif dtype.itemsize == 2:
            return self.decode_float16(bits)
        return self.builder.bitcast(bits, self.real)

    def encode(self, x: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype.itemsize > 2:
            return self.builder.bitcast(x, self.integer)
        return self.encode_bfloat16(x) if dtype.type is BFLOAT16.type else self.encode_float16(x)

    def round_to_storage(self, x: ir.Value) -> ir.Value:
        return self.decode(self.encode(x, self.storage), self.storage)

    def encode_bfloat16(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        bits = builder.bitcast(x, self.integer)
        is_odd = self.bitwise("and_", self.bitwise("lshr", bits, 16), 1)
        rounded = builder.add(self.bitwise("add", bits, 0x7FFF), is_odd)
        if any(operand.dtype.itemsize > 2 for operand in self.spec.inputs) or self.coarse:
            # A NaN from such an input, or from a GPU, has low bits that rounding could carry into its sign.
            rounded = self.select(self.compare(x, x, relation="=="), rounded, self.constant(self.integer, -1))
        return builder.trunc(self.bitwise("lshr", rounded, 16), self.register(I16))

    @abc.abstractmethod
    def decode_float16(self, bits: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def encode_float16(self, x: ir.Value) -> ir.Value: ...


def vector(builder: ir.IRBuilder, elements: Sequence[ir.Value]) -> ir.Value:
    result = ir.Constant(ir.VectorType(elements[0].type, len(elements)), ir.Undefined)
    for lane, element in enumerate(elements):
        result = builder.insert_element(result, element, I32(lane))
    return result
