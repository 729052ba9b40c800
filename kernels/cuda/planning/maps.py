"""Launches for maps whose outputs all have the loop's shape."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...plan import Axis, Launch
from ...specs import Recipe
from ...views import View
from .. import driver
from ..launch import Kernel
from ..variant import NARROW_LIMIT, WIDEST_ACCESS, Route, Walk
from .operands import Operands
from .runs import Runs
from .schedule import Schedule


class MapShape(NamedTuple):
    """For benchmarks to vary."""

    threads: int = 256
    """In a block."""
    vectors: int = 2
    """16-byte accesses per thread, on contiguous arrays."""


DEFAULT_SHAPE = MapShape()


def add(schedule: Schedule, operands: Operands, axes: list[Axis], shape: MapShape) -> bool:
    """False, with nothing added, if no packs are aligned both in a mask and in another output."""
    runs = Runs(operands, axes, operands.run_axes(axes))
    if operands.writes_mask and Route.LANES in runs.routes[len(operands.spec.inputs) :]:
        return False
    kernel, walk, packs = _kernel(schedule.device, runs, shape)
    schedule.launch(kernel.launcher(-(-walk.threads // packs), shape.threads))
    return True


def _kernel(device: driver.Device, runs: Runs, shape: MapShape) -> tuple[Kernel, Walk, int]:
    """With its walk, and the packs of a block."""
    walk, is_one_row = runs.walk_packs(), len(runs.inner) + len(runs.outer) == 1
    # Narrow accesses need more of them in flight.
    packs = 4 if runs.lanes == 1 else shape.vectors if is_one_row else 1
    variant, options = runs.variant(device.capability, walk), (shape.threads, packs)
    return Kernel(device, "mapping", variant, options, runs.operands.views, walk), walk, shape.threads * packs


def flat(
    recipe: Recipe, dtype: np.dtype, inputs: int, device: int, shape: MapShape = DEFAULT_SHAPE
) -> Launch:
    """For contiguous arrays of one dtype and any one size but 0: the inputs, then an array for each result.

    That size follows the buffers, and so the stream.
    """
    count, longest_narrow = inputs + len(recipe.map.results), (NARROW_LIMIT - 1) // dtype.itemsize

    @functools.cache
    def launcher(is_long: bool, *residues: int) -> Launch:
        axes = [Axis(2**60 if is_long else longest_narrow, (dtype.itemsize,) * count)]
        views = [View(dtype, (axes[0].length,), (dtype.itemsize,), slot) for slot in range(count)]
        runs = Runs(Operands.of(recipe, views[:inputs], views[inputs:], axes, residues), axes)
        kernel, _, packs = _kernel(driver.device(device), runs, shape)
        return kernel.launcher_of_any_size(packs * runs.lanes, runs.phase, shape.threads)

    def launch(numbers: np.ndarray, buffers: Sequence[int]) -> None:
        residues = [address % WIDEST_ACCESS for address in buffers[:count]]
        launcher(buffers[-1] > longest_narrow, *residues)(numbers, buffers)

    return launch
