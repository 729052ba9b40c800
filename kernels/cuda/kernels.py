"""The `@cuda.jit` kernels. They take a raw address for each operand. `variant.py` explains their terms."""

from __future__ import annotations

from typing import Any

from numba import int64

from . import intrinsics, stages
from .loading import load_numba_cuda
from .variant import Sum, Variant, Walk

cuda = load_numba_cuda()

CHAIN = 64
"""The most partial totals that are added one after another."""


def mapping(variant: Variant) -> Any:
    """A thread maps a few packs, a block's width apart."""
    map_packs = intrinsics.map_packs(variant)
    block = variant.threads * variant.packs

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, walk: Walk) -> None:
        map_packs(addresses, numbers, walk, cuda.blockIdx.x * block + cuda.threadIdx.x)

    return kernel


def summing(variant: Variant) -> Any:
    """A map in which each team also leaves partial totals of its own, so there are no atomics."""
    first_place, fold_packs = intrinsics.first_place(variant), intrinsics.fold_packs(variant)
    across_team, store_sums = intrinsics.across_team(variant), intrinsics.store_sums(variant)
    no_sums, packs = intrinsics.no_sums(variant), variant.packs

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, walk: Walk) -> None:
        thread, sums, step = cuda.grid(1), no_sums, 0
        place = first_place(addresses, walk, thread)
        while step < walk.steps:  # Numba's `range` costs ten instructions a step
            sums, step = fold_packs(sums, place, step, numbers, walk), step + packs
        is_leader = (thread & walk.members == 0) & (thread < walk.threads)
        store_sums(across_team(sums, walk.width, walk.team), place, walk, is_leader)

    return kernel


def finishing(variant: Variant) -> Any:
    """A team adds up the partial totals of one element. Blocks take the outputs in turn."""
    locate, add_partial = intrinsics.locate(variant), intrinsics.add_partial(variant)
    merge, across_team = intrinsics.merge(variant), intrinsics.across_team(variant)
    store_output, outputs = intrinsics.store_output(variant), len(variant.spec.outputs)
    nothing = (variant.spec.compute.type(variant.spec.recipe.combine.value),)

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, sums: tuple[Sum, ...]) -> None:
        block, which = cuda.blockIdx.x // outputs, cuda.blockIdx.x % outputs
        job, total = sums[which], nothing
        element, term = locate((0, 0), block * cuda.blockDim.x + cuda.threadIdx.x, job.grid)
        source, target = locate((addresses[which], addresses[outputs + which]), element, job.kept)
        is_leader = (term == 0) & (element < job.elements)
        while (term < job.terms) & (element < job.elements):
            chain, stop = nothing, min(job.terms, term + CHAIN * job.team)
            while term < stop:
                chain, term = add_partial(chain, locate((source,), term, job.reduced)[0]), term + job.team
            total = merge(total, chain)
        total = across_team(total, job.width, job.team)
        if is_leader:
            store_output(which, target, total)

    return kernel


def whole_rows(variant: Variant) -> Any:
    """A team reads its row once, into shared memory, and runs the whole program from there."""
    first_place, stash_packs = intrinsics.first_place(variant), stages.stash_packs(variant)
    totals_of_held, summarise = stages.totals_of_held(variant), stages.summarise(variant)
    map_packs = stages.map_packs(variant)

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, walk: Walk) -> None:
        place = first_place(addresses, walk, cuda.grid(1))
        stash_packs(place, walk)
        totals = totals_of_held(place, numbers, walk)
        summary = summarise(totals, place, numbers, walk, cuda.threadIdx.x & walk.members == 0)
        map_packs(summary, place, numbers, walk)

    return kernel


def row_parts(variant: Variant) -> Any:
    """A block takes the totals of one part of its rows, as if that were all of them."""
    first_place, stash_packs = intrinsics.first_place(variant), stages.stash_packs(variant)
    totals_of_held, store_part = stages.totals_of_held(variant), stages.store_part(variant)

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, walk: Walk) -> None:
        place = first_place(addresses[:-1], walk, cuda.grid(1))
        stash_packs(place, walk)
        totals = totals_of_held(place, numbers, walk)
        if cuda.threadIdx.x < walk.width:
            store_part(addresses[-1], cuda.blockIdx.x * walk.width + cuda.threadIdx.x, totals)

    return kernel


def merged_rows(variant: Variant) -> Any:
    """A block merges all `parts` of its rows, which is little work, and then maps its own share of them."""
    first_place, locate = intrinsics.first_place(variant), intrinsics.locate(variant)
    totals_of_parts, summarise = stages.totals_of_parts(variant), stages.summarise(variant)
    map_packs = stages.map_packs(variant)

    @cuda.jit
    def kernel(addresses: Any, numbers: Any, walk: Walk, blocks: Any, parts: int) -> None:
        place = first_place(addresses[:-1], walk, cuda.grid(1))
        share, first = locate((0, 0), int64(cuda.blockIdx.x), blocks)
        own = first + cuda.threadIdx.x, first + parts, int64(cuda.blockDim.x)
        totals = totals_of_parts(addresses[-1], own, numbers, walk)
        is_leader = (share == 0) & (cuda.threadIdx.x & walk.members == 0)
        summary = summarise(totals, place, numbers, walk, is_leader)
        map_packs(summary, place, numbers, walk)

    return kernel
