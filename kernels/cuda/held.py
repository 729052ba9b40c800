"""A pack's accesses to shared memory."""

from __future__ import annotations

from llvmlite import ir

from ..llvm.intrinsics import Scalars
from ..llvm.target import I32, Registers
from ..specs import Dtype
from .indexing import stepped
from .packs import Pack
from .shared import slot_size, slots
from .target import SHARED, Gpu
from .variant import Route, Walk


def _copy_size(target: Gpu, k: int) -> int:
    return min(slot_size(target.variant), target.parts * target.spec.operands[k].dtype.itemsize)


def is_copied(target: Gpu, k: int) -> bool:
    """Whether whole packs of that input go to shared memory without passing through registers."""
    variant = target.variant
    is_one_access = variant.routes[k] is Route.WHOLE or (target.parts == 1 and variant.is_aligned)
    return target.has_ampere and is_one_access and _copy_size(target, k) >= 4


class HeldPack(Pack):
    """The pack of one step, with room in shared memory. That room is one thread's, so it needs no barrier."""

    def __init__(
        self, target: Gpu, place: Scalars, walk: Walk, step: ir.Value, may_overrun: bool = False
    ) -> None:
        super().__init__(target, stepped(target.builder, place, walk, step, may_overrun), walk)
        builder, self._size = self.builder, slot_size(self.variant)
        self._slots, count = slots(self.variant)
        self._slot_stride = target.bitwise("mul", target.special("ntid.x"), self._size)
        own = builder.add(target.shared_memory(), target.bitwise("mul", target.special("tid.x"), self._size))
        self._base = builder.add(own, builder.mul(step, target.bitwise("mul", self._slot_stride, count)))

    def _places(self, key: int | None) -> Scalars:
        return [
            self.builder.add(self._base, self.target.bitwise("mul", self._slot_stride, n))
            for n in self._slots[key]
        ]

    def _put(self, key: int | None, words: Scalars) -> Scalars:
        places = self._places(key)
        share = len(words) // len(places)
        for n, place in enumerate(places):
            self.target.store_words(place, words[n * share : (n + 1) * share], SHARED)
        return []

    def _get(self, key: int | None, dtype: Dtype) -> Scalars:
        target, places = self.target, self._places(key)
        kind = target.word(dtype)
        count = 8 * target.parts * dtype.itemsize // kind.width // len(places)
        return [word for place in places for word in target.load_words(place, kind, count, SHARED)]

    def start_stash(self) -> None:
        for k in self.variant.held:
            if is_copied(self.target, k):
                with self.builder.if_then(self.is_live):
                    self._copy(k)
            else:
                self.prefetch([k])

    def finish_stash(self) -> None:
        """For the inputs that pass through registers."""
        for k in self.variant.held:
            if not is_copied(self.target, k):
                with self.builder.if_then(self.is_live):
                    self._put(k, super().words(k))

    def _copy(self, k: int) -> None:
        target, size = self.target, _copy_size(self.target, k)

        def directly() -> Scalars:
            source = (
                self.address(k) if self.variant.routes[k] is Route.WHOLE else self.lane_address(k, I32(0))
            )
            for n, place in enumerate(self._places(k)):
                target.start_copy(place, target.bitwise("add", source, n * size), size)
            return []

        if self.is_ragged:
            target.when(self.is_whole, directly, lambda _: self._put(k, Pack.words(self, k)))
        else:
            directly()

    def words(self, k: int) -> Scalars:
        if k in self.variant.held:
            return self._get(k, self.variant.spec.operands[k].dtype)
        return super().words(k)

    def remember(self, x: Registers) -> None:
        self._put(None, self.target.encode_words(x, self.variant.spec.compute))

    def recall(self) -> Registers:
        compute = self.variant.spec.compute
        return self.target.decode_words(self._get(None, compute), compute)
