"""Where a plan's scratch arrays come from, and where its launches go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan import Allocate, Launch
from ...views import Shape, View
from ..driver import Device
from ..launch import Grid, launch_of
from ..shared import cell_size, slot_size, slots
from ..variant import WARP, WIDEST_ACCESS, Variant, Walk
from .runs import Tiling


class Schedule(NamedTuple):
    device: Device
    allocate: Allocate
    launch: Callable[[Launch], None]

    def scratch(self, dtype: np.dtype, shape: Shape, inner: int = 0) -> View:
        """With its first axis innermost. Each run of its `inner` axes starts on 16 bytes."""
        strides, size = [], dtype.itemsize
        for axis, length in enumerate(shape):
            strides.append(-(-size // WIDEST_ACCESS) * WIDEST_ACCESS if axis == inner > 0 else size)
            size = strides[-1] * length
        vector = self.allocate(dtype, (size // dtype.itemsize,), (0,))  # the quickest kind of array to make
        return vector._replace(shape=shape, strides=tuple(strides))

    def add(self, name: str, variant: Variant, grid: Grid, views: Sequence[View], *arguments: Any) -> None:
        self.launch(launch_of(self.device, name, variant, grid, views, *arguments))

    def launch_teams(
        self, name: str, variant: Variant, views: Sequence[View], walk: Walk, tiling: Tiling, *arguments: Any
    ) -> None:
        walk = walk._replace(exchange=_held_bytes(variant, tiling))
        grid = Grid(-(-walk.threads // tiling.threads), tiling.threads, shared_bytes(variant, tiling))
        self.add(name, variant, grid, views, walk, *arguments)


def shared_bytes(variant: Variant, tiling: Tiling) -> int:
    """For one block."""
    return _held_bytes(variant, tiling) + _exchange_bytes(variant, tiling)


def _held_bytes(variant: Variant, tiling: Tiling) -> int:
    return tiling.steps * tiling.threads * slots(variant)[1] * slot_size(variant)


def _exchange_bytes(variant: Variant, tiling: Tiling) -> int:
    if tiling.width * tiling.team <= WARP:
        return 0
    return tiling.threads // WARP * tiling.width * cell_size(variant)
