"""The `@cuda.jit` kernels. They take a raw address for each operand, and all indices have 64 bits."""

from __future__ import annotations

from typing import Any

from numba import from_dtype

from ..llvm.intrinsics import advance
from . import intrinsics as cuda_steps
from .compiler import load_numba_cuda
from .intrinsics import Variant, divide, locate

cuda = load_numba_cuda()

WARP, WHOLE_WARP = 32, 0xFFFFFFFF


def contiguous(variant: Variant, threads: int, packs: int) -> Any:
    """Blocks of `packs` 16-byte accesses per thread, then blocks of single elements for what is left."""
    lanes, tile = variant.lanes, threads * packs * variant.lanes
    map_packs = cuda_steps.map_packs(variant, packs, spacing=threads * lanes)
    map_element = cuda_steps.map_packs(variant._replace(lanes=1))

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, tiles: int, size: int) -> None:
        block, thread = cuda.blockIdx.x, cuda.threadIdx.x
        if block < tiles:
            map_packs(addresses, numbers, block * tile + thread * lanes)
        else:
            index = tiles * tile + (block - tiles) * threads + thread
            if index < size:
                map_element(addresses, numbers, index)

    return kernel


def strided(variant: Variant) -> Any:
    """A thread for each pack of any grid."""
    map_pack = cuda_steps.map_packs(variant)

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, size: int, divisors: Any, strides: Any) -> None:
        index = cuda.grid(1)
        if index < size:
            map_pack(locate(addresses, index, divisors, strides), numbers, 0)

    return kernel


def folding(variant: Variant, axis: int) -> Any:
    """Like `strided`, but a thread hops along `axis` and leaves its own partial totals: no atomics."""
    fold_pack, store_totals = cuda_steps.fold_pack(variant), cuda_steps.store_totals(variant)
    no_totals = variant.no_totals

    @cuda.jit
    def kernel(
        addresses: Any, numbers: Any, size: int, divisors: Any, strides: Any, hop: Any, end: int
    ) -> None:
        index = cuda.grid(1)
        if index < size:
            addresses, totals = locate(addresses, index, divisors, strides), no_totals
            position = divide(divide(index, divisors[0])[0] if axis else index, divisors[axis])[1]
            for _ in range(divide(end - 1 - position, divisors[axis])[0] + 1):
                totals = fold_pack(totals, addresses, numbers)
                addresses = advance(addresses, hop, 1)
            store_totals(addresses, totals)

    return kernel


def rowwise(variant: Variant) -> Any:
    """A team of 2^team_bits threads reads a row once, into shared memory, and runs every stage from there."""
    stages = [variant._replace(spec=stage) for stage in variant.spec.stages]
    first, last, has_two_stages = _reduce_row(stages[0]), _reduce_row(stages[-1]), len(stages) == 2
    stash, finish = cuda_steps.stash_pack(variant), cuda_steps.use_stashed_pack(variant)
    await_stash, lanes, inputs = cuda_steps.await_stash(variant), variant.lanes, len(variant.spec.inputs)

    @cuda.jit
    def kernel(
        addresses: Any, numbers: Any, rows: int, divisors: Any, strides: Any, columns: int, team_bits: int
    ) -> None:
        team, row = 1 << team_bits, cuda.grid(1) >> team_bits
        addresses, member = locate(addresses, row, divisors, strides), cuda.threadIdx.x & team - 1
        # Threads past the last row have no packs, but still take part in shuffles and barriers.
        packs = (columns // lanes - member + team - 1) >> team_bits if row < rows else 0
        share = member * lanes, team * lanes, (cuda.threadIdx.x >> team_bits) * inputs * columns, columns
        for pack in range(packs):
            stash(addresses, share, pack)
        await_stash()
        known = numbers + first(addresses, numbers, share, packs, team)
        if has_two_stages:
            known = known + last(addresses, known, share, packs, team)
        for pack in range(packs):
            finish((), addresses, known, share, pack)

    return kernel


def _reduce_row(stage: Variant) -> Any:
    fold_pack, merge = cuda_steps.use_stashed_pack(stage), cuda_steps.merge(stage)
    no_totals, real = stage.no_totals, from_dtype(stage.spec.compute)

    @cuda.jit(device=True)
    def across_warp(total: float, width: int) -> float:
        while width > 1:
            width >>= 1
            total = merge(total, cuda.shfl_xor_sync(WHOLE_WARP, total, width))
        return total

    @cuda.jit(device=True)
    def across_team(total: float, team: int) -> float:
        total = across_warp(total, min(team, WARP))
        if team > WARP:  # such a team has the block to itself
            warp_totals = cuda.shared.array(WARP, real)
            if cuda.laneid == 0:
                warp_totals[cuda.threadIdx.x // WARP] = total
            cuda.syncthreads()
            total = across_warp(warp_totals[cuda.laneid & team // WARP - 1], team // WARP)
            cuda.syncthreads()
        return total

    @cuda.jit(device=True)
    def reduce_row(addresses: Any, known: Any, share: Any, packs: int, team: int) -> Any:
        totals = no_totals
        for pack in range(packs):
            totals = fold_pack(totals, addresses, known, share, pack)
        for _ in range(len(totals)):
            totals = totals[1:] + (across_team(totals[0], team),)  # noqa: RUF005
        return totals

    return reduce_row
