"""The layout of a block's shared memory: its threads' held packs, then its warps' totals."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..graph.graph import Graph
from ..graph.rows import keeping
from ..specs import Dtype, Recipe
from .variant import WIDEST_ACCESS, Variant


@functools.lru_cache(maxsize=256)
def memo_graphs(recipe: Recipe) -> tuple[Graph, Graph] | None:
    """The last stage, writing the remembered value, and the map, reading it after the summary."""
    rows = recipe.rows
    assert rows is not None
    return keeping(rows.stages[-1].terms, recipe.map, rows.inputs + len(rows.summary.results))


def cell_size(variant: Variant) -> int:
    """Room for the totals that a warp shows to others: an odd number of accesses, which spreads the banks."""
    return (-(-variant.totals_at_once * variant.spec.compute.itemsize // WIDEST_ACCESS) | 1) * WIDEST_ACCESS


def slot_size(variant: Variant) -> int:
    """A thread's shared memory comes in slots, which alternate with its neighbours' so that banks do too."""
    return min(WIDEST_ACCESS, variant.lanes * variant.spec.compute.itemsize)


@functools.lru_cache(maxsize=256)
def slots(variant: Variant) -> tuple[dict[int | None, Sequence[int]], int]:
    """A held pack's slots by input, with the memo's under None, and how many there are in all."""
    spec, count = variant.spec, 0
    found: dict[int | None, Sequence[int]] = {}

    def needed(dtype: Dtype) -> int:
        return -(-variant.lanes * dtype.itemsize // slot_size(variant))

    for k in variant.held:
        found[k] = range(count, count := count + needed(spec.operands[k].dtype))
    if not (variant.has_memo and (graphs := memo_graphs(spec.recipe))):
        return found, count
    # The memo takes the place of inputs that the map no longer reads.
    free = [n for k in variant.held if k not in graphs[1].inputs for n in found[k]]
    memo = [*free, *range(count, count + needed(spec.compute))][: needed(spec.compute)]
    return {**found, None: memo}, max(count, memo[-1] + 1)
