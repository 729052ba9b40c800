"""Instructions and memory accesses on the CPU's SIMD registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ..graph.rows import Combine
from ..llvm.target import I1, I8, I16, I32, I64, Registers, Target, call, vector
from ..specs import BFLOAT16, BIT, Access, Operand, Spec
from .compiler import MACHINE


class Processor(NamedTuple):
    avx512: bool
    avx2: bool
    fma: bool
    float16: bool
    bfloat16: bool

    @property
    def register_bytes(self) -> int:
        return 64 if self.avx512 else 32

    def masks(self, itemsize: int) -> bool:
        """Whether one instruction moves some lanes of this size to or from memory."""
        return self.avx512 or (self.avx2 and itemsize >= 4)

    def width(self, storage: np.dtype) -> int:
        """Lanes in a register: at least 8, so that a register's mask fills whole bytes."""
        return 16 if self.avx512 and storage.itemsize < 8 else 8

    def parts(self, spec: Spec) -> int:
        """Registers to work on side by side: enough to hide latency, too few to spill or compile slowly."""
        steps = len(spec.recipe.map.steps)
        if not self.avx512:
            return min(16 // spec.compute.itemsize, 2 if steps > 64 else 4)
        return 2 if steps > 64 else 4 if steps > 16 or spec.totals or spec.recipe.rows else 6


@functools.cache
def processor() -> Processor:
    """The processor that Numba compiles for."""
    triple, _, features = MACHINE
    has = set(features.split(","))
    is_arm = triple.startswith(("aarch64", "arm64"))
    return Processor(
        {"+avx512f", "+avx512bw"} <= has,
        "+avx2" in has,
        is_arm or "+fma" in has,
        is_arm or "+f16c" in has,
        "+avx512bf16" in has,
    )


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def lanes_below(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    first = vector(builder, [builder.trunc(count, I32)])
    counts = shuffle(builder, first, first, [0] * lanes)
    return builder.icmp_signed("<", ir.Constant(counts.type, list(range(lanes))), counts)


def masked_load(builder: ir.IRBuilder, pointer: ir.Value, mask: ir.Value) -> ir.Value:
    kind = pointer.type.pointee
    return call(builder, f"llvm.masked.load.{_suffix(kind)}.p0", kind, pointer, I32(1), mask, kind(None))


def masked_store(builder: ir.IRBuilder, bits: ir.Value, pointer: ir.Value, mask: ir.Value) -> None:
    call(builder, f"llvm.masked.store.{_suffix(bits.type)}.p0", ir.VoidType(), bits, pointer, I32(1), mask)


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    line, for_reading, into_level_2, as_data = (
        builder.inttoptr(address, I8.as_pointer()),
        I32(0),
        I32(2),
        I32(1),
    )
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_level_2, as_data)


class Cpu(Target):
    """With `count`, only that many lanes touch memory. With `stream`, stores bypass the cache."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        spec: Spec,
        parts: int,
        count: ir.Value | None = None,
        stream: bool = False,
    ) -> None:
        self.width, self.count, self.stream = processor().width(spec.storage), count, stream
        avx512 = processor().avx512
        super().__init__(builder, spec, parts, has_tables=avx512 and self.width == 16, has_exact_ldexp=avx512)

    def register(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.width)

    def splat(self, scalar: ir.Value) -> ir.Value:
        return self._shuffle(vector(self.builder, [scalar]), [0] * self.width)

    def any(self, condition: ir.Value) -> ir.Value:
        lanes = self.builder.bitcast(condition, ir.IntType(self.width))
        return self.builder.icmp_unsigned("!=", lanes, lanes.type(0))

    def library(self, *arguments: ir.Value, detail: str) -> ir.Value:
        kind, module = arguments[0].type, self.builder.module
        name = f"llvm.{detail}.{_suffix(kind)}"
        if detail not in ("sin", "cos", "pow"):
            return call(self.builder, name, kind, *arguments)
        # These become a call for each lane. Inlined at every use, a long formula takes minutes to compile.
        if (function := module.globals.get(f"each.{name}")) is None:
            function = ir.Function(module, ir.FunctionType(kind, [kind] * len(arguments)), f"each.{name}")
            function.linkage = "internal"
            function.attributes.add("noinline")
            body = ir.IRBuilder(function.append_basic_block())
            body.ret(call(body, name, kind, *function.args))
        return self.builder.call(function, arguments)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        if processor().fma or self.info.bits == 64:
            return super().fma(a, b, c)
        # The product is exact in float64, and unlike the library's fmaf this stays vectorised.
        a, b, c = (self.builder.fpext(x, self.register(ir.DoubleType())) for x in (a, b, c))
        return self.builder.fptrunc(self.add(self.multiply(a, b), c), self.real)

    def ldexp(self, x: ir.Value, n: ir.Value) -> ir.Value:
        if not processor().avx512:
            return super().ldexp(x, n)
        name = f"llvm.x86.avx512.mask.scalef.{'pd' if self.info.bits == 64 else 'ps'}.512"
        every_lane, current_rounding = ir.IntType(self.width)(-1), I32(4)
        return call(self.builder, name, self.real, x, n, x, every_lane, current_rounding)

    def take(self, address: ir.Value, index: ir.Value) -> ir.Value:
        builder = self.builder
        table = builder.inttoptr(builder.extract_element(address, I32(0)), self.scalar.as_pointer())
        places = (builder.gep(table, [builder.extract_element(index, I32(k))]) for k in range(self.width))
        return vector(builder, [builder.load(place) for place in places])

    def look_up(self, row: ir.Value, *, detail: Sequence[float]) -> ir.Value:
        """The entries that the low bits of `row` name."""
        low, high = ir.Constant(self.real, list(detail[:16])), ir.Constant(self.real, list(detail[16:]))
        index = self.builder.bitcast(row, self.integer)
        return call(self.builder, "llvm.x86.avx512.vpermi2var.ps.512", self.real, low, index, high)

    def total(self, x: Registers, combine: Combine) -> ir.Value:
        """All lanes combined into one scalar, in a fixed order."""
        merged, distance = self.merge_parts(x, combine), self.width
        while distance := distance // 2:
            partners = self._shuffle(merged, [lane ^ distance for lane in range(self.width)])
            merged = self.merge(merged, partners, combine)
        return self.builder.extract_element(merged, I32(0))

    def _shuffle(self, x: ir.Value, lanes: list[int]) -> ir.Value:
        return shuffle(self.builder, x, x, lanes)

    def encode_bfloat16(self, x: ir.Value) -> ir.Value:
        # The processor's own conversion flushes subnormals.
        if not (processor().avx512 and processor().bfloat16 and self.spec.recipe.may_flush):
            return super().encode_bfloat16(x)
        bits = call(self.builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", self.register(_BFloat()), x)
        return self.builder.bitcast(bits, self.register(I16))

    # float16. Without hardware for it, LLVM calls helpers that Numba does not have.

    def decode_float16(self, bits: ir.Value) -> ir.Value:
        builder = self.builder
        if processor().float16:
            return builder.fpext(builder.bitcast(bits, self.register(ir.HalfType())), self.real)
        wide = builder.sext(bits, self.integer)
        moved = self.bitwise("shl", self.bitwise("and_", wide, 0x7FFF), 13)
        magnitude = self.multiply(builder.bitcast(moved, self.real), self.constant(self.real, 2.0**112))
        is_special = self.compare(magnitude, self.constant(self.real, 2.0**16), detail=">=")
        special = builder.bitcast(self.bitwise("or_", moved, 0x7F800000), self.real)
        return self.copysign(self.select(is_special, special, magnitude), builder.bitcast(wide, self.real))

    def encode_float16(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        if processor().float16:
            return builder.bitcast(builder.fptrunc(x, self.register(ir.HalfType())), self.register(I16))
        magnitude = self.at_most(self.absolute(x), self.constant(self.real, 2.0**16))
        # Adding a number whose last place is float16's rounds to it, subnormals included.
        binade = self.bitwise("and_", builder.bitcast(magnitude, self.integer), 0x7F800000)
        rounder = self.multiply(builder.bitcast(binade, self.real), self.constant(self.real, 2.0**13))
        rounder = self.at_least(rounder, self.constant(self.real, 0.5))
        total, rounder = (builder.bitcast(y, self.integer) for y in (self.add(magnitude, rounder), rounder))
        exponent = self.bitwise("lshr", self.bitwise("sub", rounder, 0x3F000000), 13)
        bits = builder.add(exponent, builder.sub(total, rounder))
        bits = self.select(self.compare(x, x, detail="=="), bits, self.constant(self.integer, 0x7E00))
        sign = self.bitwise("and_", self.bitwise("lshr", builder.bitcast(x, self.integer), 16), 0x8000)
        return builder.trunc(builder.or_(bits, sign), self.register(I16))

    # Memory

    def live(self) -> ir.Value:
        """Which lanes hold elements."""
        return lanes_below(self.builder, self.count, self.width)

    def load(self, operand: Operand, address: ir.Value) -> Registers:
        builder, dtype = self.builder, operand.dtype
        if operand.is_index:
            first, kind = self.splat(builder.trunc(address, self.index)), self.register(self.index)
            lanes = np.arange(self.parts * self.width).reshape(self.parts, -1) * operand.pitch
            return [builder.add(first, ir.Constant(kind, row)) for row in lanes.tolist()]
        parts = []
        for pointer, mask in self._places(operand, address):
            bits = builder.load(pointer, align=1) if mask is None else masked_load(builder, pointer, mask)
            if dtype is BIT:
                parts.append(builder.bitcast(bits, self.register(I1)))
            else:
                bits = self._shuffle(bits, [0] * self.width) if operand.access is Access.SAME else bits
                parts.append(self.decode(self._in_byte_order(bits, dtype), dtype))
        return parts

    def store(self, operand: Operand, address: ir.Value, x: Registers, is_exact: bool = False) -> None:
        """`is_exact` says that the operand's type holds x without rounding."""
        builder, dtype = self.builder, operand.dtype
        for (pointer, mask), part in zip(self._places(operand, address), x, strict=True):
            kind = pointer.type.pointee
            if dtype is BIT:
                bits = builder.bitcast(part, kind)
            elif is_exact and dtype == BFLOAT16:
                upper = self.bitwise("lshr", builder.bitcast(part, self.integer), 16)
                bits = builder.trunc(upper, self.register(I16))
            else:
                bits = self._in_byte_order(self.encode(part, dtype), dtype)
            if mask is not None:
                masked_store(builder, bits, pointer, mask)
            elif self.stream and operand.access is Access.EACH and dtype is not BIT:
                store = builder.store(bits, pointer, align=self.width * dtype.itemsize)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            else:
                builder.store(bits, pointer, align=1)

    def prefetch(self, operand: Operand, address: ir.Value) -> None:
        for offset in range(0, 0 if operand.is_virtual else self.parts * self.width * operand.pitch, 64):
            prefetch(self.builder, self.bitwise("add", address, offset))

    def _places(self, operand: Operand, address: ir.Value) -> list[tuple[ir.Value, ir.Value | None]]:
        """For each part, a pointer and the lanes that may be touched (None for all)."""
        builder, count = self.builder, self.count
        element, lanes = ir.IntType(8 * operand.dtype.itemsize), self.width
        if operand.dtype is BIT:
            address, element, lanes = builder.lshr(address, I64(3)), I8, lanes // 8
            count = count and builder.lshr(builder.add(count, I64(7)), I64(3))
        elif operand.access is Access.SAME:
            lanes, count = 1, None
        kind = ir.VectorType(element, lanes).as_pointer()
        mask = count and lanes_below(builder, count, lanes)
        starts = (builder.add(address, I64(part * lanes * operand.pitch)) for part in range(self.parts))
        return [(builder.inttoptr(start, kind), mask) for start in starts]

    def _in_byte_order(self, bits: ir.Value, dtype: np.dtype) -> ir.Value:
        return bits if dtype.isnative else self.library(bits, detail="bswap")
