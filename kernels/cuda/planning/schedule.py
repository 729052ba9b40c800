"""Where a plan's scratch arrays come from, and where its launches go."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan import Allocate, Launch
from ...views import Shape, View, dense_strides
from ..driver import Device
from ..launch import Grid, Kernel, launch_of
from ..shared import cell_size, inbox_size, slot_size, slots
from ..variant import WARP, Variant, Walk
from .runs import Tiling


class Schedule(NamedTuple):
    device: Device
    allocate: Allocate
    launch: Callable[[Launch], None]

    def scratch(self, dtype: np.dtype, shape: Shape) -> View:
        """With its first axis innermost. The array is a vector, which is the quickest kind to make."""
        vector = self.allocate(dtype, (math.prod(shape),), (0,))
        return vector._replace(shape=shape, strides=dense_strides(shape, range(len(shape)), dtype.itemsize))

    def add(self, kernel: Kernel, grid: Grid, views: Sequence[View], *arguments: Any) -> None:
        self.launch(launch_of(self.device, kernel, grid, views, *arguments))

    def launch_teams(
        self, kernel: Kernel, views: Sequence[View], walk: Walk, tiling: Tiling, *arguments: Any
    ) -> None:
        walk = walk._replace(exchange=_held_bytes(kernel.variant, tiling))
        grid = Grid(-(-walk.threads // tiling.threads), tiling.threads, shared_bytes(kernel.variant, tiling))
        self.add(kernel, grid, views, walk, *arguments)


def shared_bytes(variant: Variant, tiling: Tiling) -> int:
    """For one block."""
    return _held_bytes(variant, tiling) + _exchange_bytes(variant, tiling)


def _held_bytes(variant: Variant, tiling: Tiling) -> int:
    rows = variant.spec.recipe.rows
    inboxes = len(rows.stages if rows else ()) * tiling.width * inbox_size(variant)
    return tiling.steps * tiling.threads * slots(variant)[1] * slot_size(variant) + inboxes


def _exchange_bytes(variant: Variant, tiling: Tiling) -> int:
    if tiling.width * tiling.team <= WARP:
        return 0
    return tiling.threads // WARP * tiling.width * cell_size(variant)
