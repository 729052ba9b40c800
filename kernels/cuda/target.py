"""Instructions and memory accesses for one CUDA thread."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from ..graph.rows import Combine
from ..llvm.intrinsics import Scalars
from ..llvm.target import I1, I16, I32, I64, Registers, Target, call, vector
from ..specs import BFLOAT16, BIT, Dtype, Operand
from .variant import WARP, WIDEST_ACCESS, Variant

GLOBAL, SHARED = 1, 3
"""NVVM's address spaces."""

_SHUFFLES = {"up": (1, 0), "down": (2, WARP - 1), "butterfly": (3, WARP - 1)}
"""NVVM's number for each, and the last lane that it may read."""

_REGISTER_CLASSES = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


def _undefined(like: Scalars) -> Scalars:
    return [ir.Constant(x.type, ir.Undefined) for x in like]


class Gpu(Target):
    """`parts` neighbouring elements. Their stored bits travel in *words*, of 32 bits where they fill one."""

    def __init__(self, builder: ir.IRBuilder, variant: Variant, parts: int) -> None:
        super().__init__(builder, variant.spec, parts, coarse=variant.spec.storage.itemsize == 2)
        self.variant, self.has_ampere = variant, variant.capability >= (8, 0)

    def register(self, element: ir.Type) -> ir.Type:
        return element

    def splat(self, scalar: ir.Value) -> ir.Value:
        return scalar

    def any(self, condition: ir.Value) -> ir.Value:
        return condition

    def library(self, *arguments: ir.Value, detail: str) -> ir.Value:
        return call(self.builder, f"__nv_{detail}{'f' * (self.info.bits == 32)}", self.real, *arguments)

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
        return self.library(a, b, detail="fmod")

    def approximate(self, x: ir.Value, *, detail: str) -> ir.Value:
        return self._ptx(f"{detail}.approx.ftz.f32", self.real, x)

    def take(self, address: ir.Value, index: ir.Value) -> ir.Value:
        offset = self.bitwise("mul", self.builder.sext(index, I64), self.spec.compute.itemsize)
        return self.load(Operand(self.spec.compute), self.builder.add(address, offset))[0]

    def at_least(self, x: ir.Value, low: ir.Value) -> ir.Value:
        if self.has_ampere and self.info.bits == 32:
            return self._ptx("max.NaN.f32", self.real, x, low)
        return super().at_least(x, low)

    def at_most(self, x: ir.Value, high: ir.Value) -> ir.Value:
        if self.has_ampere and self.info.bits == 32:
            return self._ptx("min.NaN.f32", self.real, x, high)
        return super().at_most(x, high)

    def merge(self, total: ir.Value, term: ir.Value, combine: Combine) -> ir.Value:
        """The peak of a row with a NaN is NaN, as the newer GPUs' own instruction has it."""
        merged = super().merge(total, term, combine)
        if self.has_ampere or combine is Combine.SUM:
            return merged
        return self.select(self.builder.fcmp_unordered("uno", term, term), term, merged)

    def decode_float16(self, bits: ir.Value) -> ir.Value:
        return self._ptx("cvt.f32.f16", self.real, bits)

    def encode_float16(self, x: ir.Value) -> ir.Value:
        return self._ptx("cvt.rn.f16.f32", I16, x)

    def encode_bfloat16(self, x: ir.Value) -> ir.Value:
        return self._ptx("cvt.rn.bf16.f32", I16, x) if self.has_ampere else super().encode_bfloat16(x)

    def when(
        self,
        condition: ir.Value,
        then: Callable[[], Scalars],
        otherwise: Callable[[Scalars], Scalars] = _undefined,
    ) -> Scalars:
        """The results of one of two branches. The second is shown the first's, for their types."""
        builder = self.builder
        with builder.if_else(condition) as (holds, fails):
            with holds:
                first, first_end = then(), builder.block
            with fails:
                second, second_end = otherwise(first), builder.block
        merged = [builder.phi(x.type) for x in first]
        for phi, a, b in zip(merged, first, second, strict=True):
            phi.add_incoming(a, first_end)
            phi.add_incoming(b, second_end)
        return merged

    def pinned(self, x: ir.Value) -> ir.Value:
        """x, computed here. The compiler would otherwise repeat its arithmetic in each branch."""
        kind = _REGISTER_CLASSES[str(x.type)]
        signature = ir.FunctionType(x.type, [x.type])
        return self.builder.asm(
            signature, f"mov.b{x.type.width} $0, $1;", f"={kind},{kind}", [x], side_effect=True
        )

    def special(self, name: str) -> ir.Value:
        """A register such as tid.x."""
        return call(self.builder, f"llvm.nvvm.read.ptx.sreg.{name}", I32)

    # Between elements and words

    def word(self, dtype: Dtype) -> ir.IntType:
        bits = _bits(dtype)
        return ir.IntType(max(bits, min(32, bits * self.parts)))

    def join(self, elements: Scalars, dtype: Dtype) -> Scalars:
        kind, bits = self.word(dtype), _bits(dtype)
        words = [kind(0)] * (len(elements) * bits // kind.width)
        for lane, element in enumerate(elements):
            k, shift = divmod(lane * bits, kind.width)
            words[k] = self.builder.or_(
                words[k], self.bitwise("shl", self.builder.zext(element, kind), shift)
            )
        return words

    def split(self, words: Scalars, dtype: Dtype) -> Scalars:
        kind = ir.IntType(_bits(dtype))
        if kind == I16 and words[0].type == I32:
            pairs = [self.builder.bitcast(word, ir.VectorType(I16, 2)) for word in words]
            return [self.builder.extract_element(pair, I32(lane)) for pair in pairs for lane in range(2)]
        shifts = range(0, words[0].type.width, kind.width)
        return [
            self.builder.trunc(self.bitwise("lshr", word, shift), kind) for word in words for shift in shifts
        ]

    def decode_words(self, words: Scalars, dtype: Dtype) -> Registers:
        if not isinstance(dtype, np.dtype):
            return self.split(words, dtype)
        if dtype.type is BFLOAT16.type and words[0].type == I32:
            halves = ((self.bitwise("shl", word, 16), self.bitwise("and_", word, -0x10000)) for word in words)
            return [self.builder.bitcast(half, self.real) for pair in halves for half in pair]
        return [self.decode(bits, dtype) for bits in self.split(words, dtype)]

    def encode_words(self, x: Registers, dtype: Dtype) -> Scalars:
        if not isinstance(dtype, np.dtype):
            return self.join(x, dtype)
        if dtype.itemsize == 2 and dtype.kind != "i" and self.has_ampere and self.parts > 1:
            name = f"cvt.rn.{'bf16' if dtype.type is BFLOAT16.type else 'f16'}x2.f32"
            return [self._ptx(name, I32, high, low) for low, high in zip(x[::2], x[1::2], strict=True)]
        return self.join([self.encode(part, dtype) for part in x], dtype)

    # Memory

    def load(self, operand: Operand, address: ir.Value) -> Registers:
        """One element."""
        return self.decode_words([self.load_element(operand.dtype, address)], operand.dtype)

    def store(self, operand: Operand, address: ir.Value, x: Registers) -> None:
        self.store_words(address, [self.encode(x[0], operand.dtype)])

    def load_element(self, dtype: Dtype, address: ir.Value) -> ir.Value:
        if dtype is not BIT:
            return self.load_words(address, ir.IntType(_bits(dtype)), 1)[0]
        (byte,) = self.load_words(self.bitwise("lshr", address, 3), ir.IntType(8), 1)
        position = self.bitwise("and_", self.builder.trunc(address, byte.type), 7)
        return self.builder.trunc(self.builder.lshr(byte, position), I1)

    def load_words(self, address: ir.Value, kind: ir.IntType, count: int, space: int = GLOBAL) -> Scalars:
        words = []
        for pointer, alignment in self._accesses(address, kind, count, space):
            access = self.builder.load(pointer, align=alignment)
            words += [self.builder.extract_element(access, I32(lane)) for lane in range(access.type.count)]
        return words

    def store_words(self, address: ir.Value, words: Scalars, space: int = GLOBAL) -> None:
        for pointer, alignment in self._accesses(address, words[0].type, len(words), space):
            count = pointer.type.pointee.count
            self.builder.store(vector(self.builder, words[:count]), pointer, align=alignment)
            words = words[count:]

    def _accesses(
        self, address: ir.Value, kind: ir.IntType, count: int, space: int
    ) -> Sequence[tuple[ir.Value, int]]:
        """The widest that cover `count` words from a suitably aligned address."""
        accesses, offset, total = [], 0, count * kind.width // 8
        while offset < total:
            size = min(WIDEST_ACCESS, 1 << (total - offset).bit_length() - 1)
            pointer = ir.VectorType(kind, 8 * size // kind.width).as_pointer(space)
            alignment = size if self.variant.is_aligned or space == SHARED else 1
            accesses.append((self.builder.inttoptr(self.bitwise("add", address, offset), pointer), alignment))
            offset += size
        return accesses

    def shifted(self, words: Scalars, offset: ir.Value) -> Scalars:
        """Four words fewer, from the byte that is `offset` modulo 16."""
        for distance in (2, 1):
            skips = self.builder.icmp_unsigned("!=", self.bitwise("and_", offset, 4 * distance), I32(0))
            words = [
                self.select(skips, far, near) for near, far in zip(words, words[distance:], strict=False)
            ]
        bits = self.bitwise("shl", offset, 3)
        return [self._ptx("shf.r.wrap.b32", I32, low, high, bits) for low, high in itertools.pairwise(words)]

    def shuffle(self, x: ir.Value, mode: str, distance: ir.Value) -> ir.Value:
        """x from another thread of the warp, all of which must come here. Past its ends, x is its own."""
        builder, result = self.builder, ir.LiteralStructType([I32, I1])
        kind = ir.VectorType(I32, 2 if x.type in (I64, ir.DoubleType()) else 1)
        words = [builder.extract_element(builder.bitcast(x, kind), I32(k)) for k in range(kind.count)]
        how, end = map(I32, _SHUFFLES[mode])
        pairs = [
            call(builder, "llvm.nvvm.shfl.sync.i32", result, I32(-1), how, word, distance, end)
            for word in words
        ]
        return builder.bitcast(vector(builder, [builder.extract_value(pair, 0) for pair in pairs]), x.type)

    def shared_memory(self) -> ir.Value:
        module = self.builder.module
        if "gpuact_shared" not in module.globals:
            array = ir.GlobalVariable(
                module, ir.ArrayType(ir.IntType(8), 0), "gpuact_shared", addrspace=SHARED
            )
            array.linkage, array.align = "external", WIDEST_ACCESS
        return self.builder.trunc(self.builder.ptrtoint(module.globals["gpuact_shared"], I64), I32)

    def start_copy(self, place: ir.Value, source: ir.Value, size: int) -> None:
        """From global to shared memory. All of a thread's copies can be in flight at once."""
        self._ordered(
            f"cp.async.{'cg' if size == WIDEST_ACCESS else 'ca'}.shared.global [$0], [$1], {size};",
            place,
            source,
        )

    def await_copies(self) -> None:
        if self.has_ampere:
            self._ordered("cp.async.wait_all;")

    def _ordered(self, text: str, *arguments: ir.Value) -> None:
        kinds = [argument.type for argument in arguments]
        constraints = ",".join([*(_REGISTER_CLASSES[str(kind)] for kind in kinds), "~{memory}"])
        self.builder.asm(
            ir.FunctionType(ir.VoidType(), kinds), text, constraints, arguments, side_effect=True
        )


def _bits(dtype: Dtype) -> int:
    return 1 if dtype is BIT else 8 * dtype.itemsize
