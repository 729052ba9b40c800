"""The instructions behind `Value`, as LLVM IR. What differs by processor is left to two subclasses."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from ..graph.rows import Combine
from ..graph.values import Machine
from ..specs import BFLOAT16, Operand, Spec

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))

Registers = Sequence[ir.Value]
"""One value of a graph: a few SIMD registers on the CPU, a few scalars on the GPU."""


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


class Target(abc.ABC):
    """Emits code for `parts` registers at a time. A graph's instruction is the method of that name."""

    machine: Machine

    def __init__(self, builder: ir.IRBuilder, spec: Spec, parts: int, **abilities: bool) -> None:
        self.builder, self.spec, self.storage, self.parts = builder, spec, spec.storage, parts
        self.info = np.finfo(spec.compute)
        self.machine = Machine(self.info.bits, 8 * self.storage.itemsize, spec.recipe.may_flush, **abilities)
        self.scalar = ir.DoubleType() if self.info.bits == 64 else ir.FloatType()
        self.real, self.integer = self.register(self.scalar), self.register(ir.IntType(self.info.bits))
        self.index = ir.IntType(spec.index_bits)
        """One lane of a graph's integers. `integer` holds the bits of reals."""

    # A value's registers

    def merge_parts(self, x: Registers, combine: Combine) -> ir.Value:
        parts = list(x)
        while len(parts) > 1:
            parts.append(self.merge(parts.pop(0), parts.pop(0), combine))
        return parts[0]

    def merge(self, total: ir.Value, term: ir.Value, combine: Combine) -> ir.Value:
        return self.add(total, term) if combine is Combine.SUM else self.at_least(total, term)

    @abc.abstractmethod
    def load(self, operand: Operand, address: ir.Value) -> Registers: ...

    @abc.abstractmethod
    def store(self, operand: Operand, address: ir.Value, x: Registers) -> None: ...

    # Registers

    @abc.abstractmethod
    def register(self, element: ir.Type) -> ir.Type: ...

    @abc.abstractmethod
    def splat(self, scalar: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def any(self, condition: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def library(self, *arguments: ir.Value, detail: str) -> ir.Value:
        """A function of the C maths library."""

    @abc.abstractmethod
    def take(self, address: ir.Value, index: ir.Value) -> ir.Value: ...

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
        return self.library(a, b, c, detail="fma")

    def negate(self, x: ir.Value) -> ir.Value:
        # NVVM's dialect of LLVM has no fneg.
        return self.builder.fsub(self.constant(self.real, -0.0), x)

    def absolute(self, x: ir.Value) -> ir.Value:
        return self.library(x, detail="fabs")

    def copysign(self, magnitude: ir.Value, sign: ir.Value) -> ir.Value:
        return self.library(magnitude, sign, detail="copysign")

    def compare(self, a: ir.Value, b: ir.Value, *, detail: str) -> ir.Value:
        return (self.builder.fcmp_ordered if a.type == self.real else self.builder.icmp_signed)(detail, a, b)

    def to_real(self, n: ir.Value) -> ir.Value:
        return self.builder.sitofp(n, self.real)

    def both(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.and_(a, b)

    def either(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.or_(a, b)

    def invert(self, condition: ir.Value) -> ir.Value:
        return self.builder.xor(condition, self.constant(condition.type, 1))

    def select(self, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(condition, a, b)

    def at_least(self, x: ir.Value, low: ir.Value) -> ir.Value:
        return self.select(self.compare(x, low, detail="<"), low, x)

    def at_most(self, x: ir.Value, high: ir.Value) -> ir.Value:
        return self.select(self.compare(x, high, detail=">"), high, x)

    def ldexp(self, x: ir.Value, n: ir.Value) -> ir.Value:
        bias, fraction_bits = self.info.maxexp - 1, self.info.nmant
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
        if dtype.kind == "b":
            return self.builder.icmp_unsigned("!=", bits, self.constant(bits.type, 0))
        if dtype.kind in "iu":
            return self._decode_integer(bits, dtype)
        if dtype.type is BFLOAT16.type:
            bits = self.bitwise("shl", self.builder.zext(bits, self.integer), 16)
        elif dtype.itemsize == 2:
            return self.decode_float16(bits)
        return self.builder.bitcast(bits, self.real)

    def _decode_integer(self, bits: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype.itemsize < 8:
            return (self.builder.sext if dtype.kind == "i" else self.builder.zext)(
                bits, self.register(self.index)
            )
        if dtype.kind == "i":
            return bits
        # Wrapped around, a huge label could pass for ignore_index.
        is_huge = self.compare(bits, self.constant(bits.type, 0), detail="<")
        return self.select(is_huge, self.constant(bits.type, 2**63 - 1), bits)

    def encode(self, x: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype.kind == "i":
            return self.builder.trunc(x, self.register(ir.IntType(8 * dtype.itemsize)))
        if dtype.itemsize > 2:
            return self.builder.bitcast(x, self.integer)
        return self.encode_bfloat16(x) if dtype.type is BFLOAT16.type else self.encode_float16(x)

    def as_stored(self, x: ir.Value) -> ir.Value:
        return self.decode(self.encode(x, self.storage), self.storage)

    def encode_bfloat16(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        bits = builder.bitcast(x, self.integer)
        is_odd = self.bitwise("and_", self.bitwise("lshr", bits, 16), 1)
        rounded = builder.add(self.bitwise("add", bits, 0x7FFF), is_odd)
        if self.machine.coarse or any(x.dtype.itemsize > 2 for x in self.spec.inputs):
            # A NaN from such an input, or from a GPU, has low bits that rounding could carry into its sign.
            rounded = self.select(self.compare(x, x, detail="=="), rounded, self.constant(self.integer, -1))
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
