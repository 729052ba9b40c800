"""Instructions and memory accesses for one CUDA thread."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from ..graph.values import Value
from ..llvm.target import I1, I8, I16, I32, I64, Target, call, vector
from ..specs import BFLOAT16, BIT, Access, Operand, Spec

GLOBAL, SHARED = 1, 3
"""NVVM's address spaces."""

WIDEST_ACCESS = 16

_REGISTER_CLASSES = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


class Gpu(Target):
    """`parts` neighbouring elements. An access is aligned to its size or to `alignment`, if less."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        spec: Spec,
        parts: int,
        capability: tuple[int, int],
        alignment: int,
    ) -> None:
        super().__init__(builder, spec, parts)
        self.coarse, self.has_ampere, self.alignment = (
            spec.storage.itemsize == 2,
            capability >= (8, 0),
            alignment,
        )

    def register(self, element: ir.Type) -> ir.Type:
        return element

    def splat(self, scalar: ir.Value) -> ir.Value:
        return scalar

    def any(self, condition: ir.Value) -> ir.Value:
        return condition

    def library(self, *arguments: ir.Value, function: str) -> ir.Value:
        return call(self.builder, f"__nv_{function}{'f' * (self.info.bits == 32)}", self.real, *arguments)

    def _ptx(self, instruction: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kinds = [argument.type for argument in arguments]
        classes = [_REGISTER_CLASSES[str(kind)] for kind in (result, *kinds)]
        text = f"{instruction} {', '.join(f'${index}' for index in range(len(classes)))};"
        assembly = ir.InlineAsm(ir.FunctionType(result, kinds), text, "=" + ",".join(classes))
        return self.builder.call(assembly, arguments, attrs=("readnone", "nounwind"))

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        # A plain product may be fused into a sum in one loop and not in another.
        return call(self.builder, f"__nv_{'f' if self.info.bits == 32 else 'd'}mul_rn", self.real, a, b)

    def fmod(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.library(a, b, function="fmod")

    def approximate(self, x: ir.Value, *, function: str) -> ir.Value:
        return self._ptx(f"{function}.approx.ftz.f32", self.real, x)

    def at_least(self, x: ir.Value, low: ir.Value) -> ir.Value:
        if self.has_ampere and self.info.bits == 32:
            return self._ptx("max.NaN.f32", self.real, x, low)
        return super().at_least(x, low)

    def at_most(self, x: ir.Value, high: ir.Value) -> ir.Value:
        if self.has_ampere and self.info.bits == 32:
            return self._ptx("min.NaN.f32", self.real, x, high)
        return super().at_most(x, high)

    def decode_float16(self, bits: ir.Value) -> ir.Value:
        return self._ptx("cvt.f32.f16", self.real, bits)

    def encode_float16(self, x: ir.Value) -> ir.Value:
        return self._ptx("cvt.rn.f16.f32", I16, x)

    def encode_bfloat16(self, x: ir.Value) -> ir.Value:
        return self._ptx("cvt.rn.bf16.f32", I16, x) if self.has_ampere else super().encode_bfloat16(x)

    # Memory

    def load(self, operand: Operand, address: ir.Value, space: int = GLOBAL) -> Value:
        dtype = operand.dtype
        if dtype == BIT:
            return self._load_mask(address)
        count = 1 if operand.access is Access.SAME else self.parts
        words = self._load_words(address, count * dtype.itemsize, max(4, dtype.itemsize), space)
        if dtype.itemsize > 2 or count == 1:
            parts = [self.decode(word, dtype) for word in words]
        else:
            parts = [half for word in words for half in self._decode_pair(word, dtype)]
        return Value(self, parts * (self.parts // count))

    def store(self, operand: Operand, address: ir.Value, x: Value) -> None:
        dtype = operand.dtype
        if dtype == BIT:
            self._store_mask(address, x)
        elif dtype.itemsize > 2 or len(x.parts) == 1:
            self._store_words(address, [self.encode(part, dtype) for part in x.parts], GLOBAL)
        else:
            pairs = zip(x.parts[::2], x.parts[1::2], strict=True)
            self._store_words(address, [self._encode_pair(*pair, dtype) for pair in pairs], GLOBAL)

    def stash(self, source: ir.Value, place: ir.Value, size: int) -> None:
        """Start a copy from global to shared memory. All of a thread's copies can be in flight at once."""
        if not self.has_ampere or not 4 <= size <= self.alignment:
            self._store_words(place, self._load_words(source, size, min(size, 4), GLOBAL), SHARED)
            return
        policy = "cg" if size == WIDEST_ACCESS else "ca"
        self._ordered(
            f"cp.async.{policy}.shared.global [$0], [$1], {size};", self.builder.trunc(place, I32), source
        )

    def await_stash(self) -> None:
        if self.has_ampere:
            self._ordered("cp.async.wait_all;")

    def _ordered(self, text: str, *arguments: ir.Value) -> None:
        kinds = [argument.type for argument in arguments]
        constraints = ",".join([*(_REGISTER_CLASSES[str(kind)] for kind in kinds), "~{memory}"])
        self.builder.asm(
            ir.FunctionType(ir.VoidType(), kinds), text, constraints, arguments, side_effect=True
        )

    def _load_words(self, address: ir.Value, size: int, word_size: int, space: int) -> list[ir.Value]:
        word_size, words = min(word_size, size), []
        for offset in range(0, size, WIDEST_ACCESS):
            kind = ir.VectorType(ir.IntType(8 * word_size), min(size, WIDEST_ACCESS) // word_size)
            access = self.builder.load(self._pointer(address, offset, kind, space), align=self._align(size))
            words += [self.builder.extract_element(access, I32(lane)) for lane in range(kind.count)]
        return words

    def _store_words(self, address: ir.Value, words: list[ir.Value], space: int) -> None:
        word_size = words[0].type.width // 8
        for first in range(0, len(words), WIDEST_ACCESS // word_size):
            access = vector(self.builder, words[first : first + WIDEST_ACCESS // word_size])
            pointer = self._pointer(address, first * word_size, access.type, space)
            self.builder.store(access, pointer, align=self._align(len(words) * word_size))

    def _align(self, size: int) -> int:
        return min(size, self.alignment)

    def _pointer(self, address: ir.Value, offset: int, kind: ir.Type, space: int = GLOBAL) -> ir.Value:
        return self.builder.inttoptr(self.bitwise("add", address, offset), kind.as_pointer(space))

    def _decode_pair(self, word: ir.Value, dtype: np.dtype) -> list[ir.Value]:
        if dtype == BFLOAT16:
            halves = self.bitwise("shl", word, 16), self.bitwise("and_", word, -0x10000)
            return [self.builder.bitcast(half, self.real) for half in halves]
        pair = self.builder.bitcast(word, ir.VectorType(I16, 2))
        return [self.decode_float16(self.builder.extract_element(pair, I32(lane))) for lane in range(2)]

    def _encode_pair(self, low: ir.Value, high: ir.Value, dtype: np.dtype) -> ir.Value:
        if self.has_ampere:
            return self._ptx(f"cvt.rn.{'bf16' if dtype == BFLOAT16 else 'f16'}x2.f32", I32, high, low)
        return self.builder.bitcast(vector(self.builder, [self.encode(x, dtype) for x in (low, high)]), I32)

    # A thread's share of a mask is one whole byte, or one bit.

    def _load_mask(self, address: ir.Value) -> Value:
        builder = self.builder
        byte = builder.zext(builder.load(self._pointer(self.bitwise("lshr", address, 3), 0, I8)), I32)
        if self.parts == 1:
            byte = builder.lshr(byte, builder.trunc(self.bitwise("and_", address, 7), I32))
        return Value(self, [builder.trunc(self.bitwise("lshr", byte, bit), I1) for bit in range(self.parts)])

    def _store_mask(self, address: ir.Value, x: Value) -> None:
        builder, bits = self.builder, I32(0)
        for bit, part in enumerate(x.parts):
            bits = builder.or_(bits, self.select(part, I32(1 << bit), I32(0)))
        if self.parts > 1:
            builder.store(builder.trunc(bits, I8), self._pointer(self.bitwise("lshr", address, 3), 0, I8))
            return
        word = self._pointer(builder.shl(self.bitwise("lshr", address, 5), I64(2)), 0, I32)
        position = builder.trunc(self.bitwise("and_", address, 31), I32)
        builder.atomic_rmw("and", word, builder.not_(builder.shl(I32(1), position)), "monotonic")
        builder.atomic_rmw("or", word, builder.shl(bits, position), "monotonic")
