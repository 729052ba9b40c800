"""Turns a kernel, a variant and their arguments into a `Launch`."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..plan import Launch
from ..specs import BIT
from ..views import View
from . import compiler
from .driver import Device, Start
from .variant import Variant


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0


def launch_of(
    device: Device, name: str, variant: Variant, grid: Grid, views: Sequence[View], *arguments: Any
) -> Launch:
    """That one of `kernels.py` takes the views' addresses, the numbers, and then `arguments`.

    The launch starts nothing: it gives the call that would, for a script to make.
    """
    fixed: list[int] = []
    start, count = _load(device, name, variant, len(views), _flatten(arguments, fixed))

    def launch(numbers: Any, buffers: Sequence[Any]) -> Any:
        addresses = [
            view.offset + (0 if view.slot is None else buffers[view.slot] * (8 if view.dtype is BIT else 1))
            for view in views
        ]
        rounded = functools.partial(_rounded, numbers, variant.spec.compute.char) if count else b""
        return functools.partial(start, buffers[-1], *grid, *addresses, rounded, *fixed)

    return launch


def _flatten(item: Any, flat: list[int]) -> Any:
    """Append the integers to `flat`, and give the same structure with zeros, which serves every size."""
    if isinstance(item, tuple):
        return tuple.__new__(type(item), [_flatten(part, flat) for part in item])
    flat.append(item)
    return 0


def _rounded(numbers: np.ndarray, dtype: str) -> bytes:
    return _in_cells(numbers.tobytes(), dtype)


@functools.lru_cache(maxsize=512)
def _in_cells(numbers: bytes, dtype: str) -> bytes:
    with np.errstate(all="ignore"):
        return b"".join(x.tobytes().ljust(8, b"\0") for x in np.frombuffer(numbers).astype(dtype))


@functools.cache
def _load(
    device: Device, name: str, variant: Variant, operands: int, example: tuple[Any, ...]
) -> tuple[Start, int]:
    """With how many numbers it takes."""
    count, compute = variant.spec.recipe.numbers, variant.spec.compute
    fixed: list[int] = []
    arguments = (0,) * operands, (compute.type(0),) * count, *_flatten(example, fixed)
    ptx = compiler.ptx(name, variant, arguments)
    entry, parameters = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)[0]
    # The driver checks nothing.
    widths = [int(width) // 8 for width in re.findall(r"\.param\s+\.[a-z](\d+)", parameters)]
    assert widths == [8] * operands + [compute.itemsize] * count + [8] * len(fixed)
    layout = struct.Struct(f"{operands}q{8 * count}s{len(fixed)}q")
    return device.load(compiler.link(ptx, variant.capability), entry, layout), count
