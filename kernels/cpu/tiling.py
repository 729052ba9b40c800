"""A loop, and the tiles that it is cut into. They depend on layouts alone, never on the thread count."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..specs import BIT, Operand, Spec
from ..views import Shape, View
from . import kernels
from .sweep import CHAIN, lanes
from .tiles import BUFFER_BYTES

_TILE_BYTES = 32 * 1024
_MANY_TILES = 64
"""From this many, larger tiles still share out evenly."""

_ROW_TILE_BYTES = 16 * 1024
"""A row program's tile is read several times, beside its memo and its result."""

_LONGEST_ROW = 2**18
"""That is held, in the second-level cache."""

_FEW_ROWS = 4
_WORTH_SHARING = 2**16
"""Fewer rows than that, each longer than this, are cut into parts for the threads."""


class Loop(NamedTuple):
    """Two or more axes, innermost first: along a row, from row to row, then the rest."""

    spec: Spec
    shape: Shape
    views: tuple[View, ...]
    """By operand, along those axes. Along its folded axis, a total's stride leads from group to group."""

    def along(self, axis: int, steps: int = 1, totals: int = 1) -> Shape:
        """Each operand's distance for `steps` elements or, where `axis` folds it, for `totals` groups."""
        pairs = zip(self.spec.operands, self.views, strict=True)
        return tuple([v.strides[axis] * (totals if operand.fold == axis else steps) for operand, v in pairs])

    def writing_to(self, position: int, view: View) -> Loop:
        """The loop with another place for one output."""
        outputs, views = list(self.spec.outputs), list(self.views)
        k = position - len(self.spec.inputs)
        outputs[k], views[position] = outputs[k]._replace(dtype=view.dtype), view
        return Loop(self.spec._replace(outputs=tuple(outputs)), self.shape, tuple(views))


def groups(loop: Loop, axis: int) -> int:
    """How many partial totals one pass leaves along that axis. A row program's 1 means that it is held."""
    return -(-loop.shape[axis] // tile_of(loop)[axis])


def buffered_operands(loop: Loop) -> list[int]:
    """The operands whose rows the kernel cannot use where they lie. A map's totals are always packed."""

    def is_buffered(operand: Operand, view: View) -> bool:
        if not operand.pitch or (operand.fold is not None and not loop.spec.recipe.rows):
            return False
        is_strided = loop.shape[0] > 1 and view.strides[0] != operand.pitch
        return is_strided or any(stride % operand.address_scale for stride in view.strides[1:])

    return [k for k, buffered in enumerate(map(is_buffered, loop.spec.operands, loop.views)) if buffered]


def tile_of(loop: Loop) -> tuple[int, int]:
    """A tile's columns and rows."""
    (columns, rows, *_), spec, buffered = loop.shape, loop.spec, buffered_operands(loop)
    room = BUFFER_BYTES // sum(buffer_width(spec.operands[k]) for k in buffered) if buffered else 2**62
    if spec.recipe.rows:
        return _row_tile(loop, room)
    size, folds = min(room, _TILE_BYTES // spec.compute.itemsize), {output.fold for output in spec.outputs}
    if not buffered and math.prod(loop.shape) > _MANY_TILES * size:
        size *= 3
    longest = CHAIN * lanes(spec) if 0 in folds else size
    if 1 in folds:
        height = min(rows, CHAIN, room // 8)
        # Narrower tiles give the threads enough to share.
        widest = max(256, min(size // 2, columns * -(-rows // height) * math.prod(loop.shape[2:]) // 8))
        return _even_share(columns, min(widest, longest, room // height)), height
    width = _even_share(columns, min(longest, max(8, size // _rows_together(loop))))
    return width, size // width


def _rows_together(loop: Loop) -> int:
    """Where neighbouring rows share cache lines, a tile takes several."""
    strides = (loop.views[k].strides for k in buffered_operands(loop))
    return min(loop.shape[1], 16) if any(0 < abs(across) < abs(along) for along, across, *_ in strides) else 1


def _row_tile(loop: Loop, room: int) -> tuple[int, int]:
    (columns, rows, *_), itemsize = loop.shape, loop.spec.compute.itemsize
    most = kernels.PER_ROW_BYTES // itemsize
    if loop.spec.axis:
        height = min(rows, CHAIN, room // 8)
        # A width that is no power of two keeps the buffer's rows from crowding into a few sets of the cache.
        return _even_share(columns, min(most * 3 // 4, room // height)), height
    is_shared = columns > _WORTH_SHARING and math.prod(loop.shape[1:]) < _FEW_ROWS
    if is_shared or columns > min(room, _LONGEST_ROW):
        widest = min(room, _TILE_BYTES // itemsize)
        columns = _even_share(columns, max(8, widest // _rows_together(loop)))
        return columns, max(1, min(most, widest // columns))
    return columns, max(1, min(most, room // columns, _ROW_TILE_BYTES // padded(columns * itemsize)))


def padded(row_bytes: int) -> int:
    return -(-row_bytes // 64) * 64


def _even_share(columns: int, widest: int) -> int:
    """Split a row into near-equal shares that start on whole registers."""
    if columns <= widest:
        return columns
    grain = 64 if widest >= 256 else 8
    grains = -(-columns // grain)
    return -(-grains // -(-grains // (widest // grain))) * grain


def buffer_width(operand: Operand) -> int:
    """Bytes for each element. A mask's rows start on whole words, however short they are."""
    return 4 if operand.dtype is BIT else operand.pitch
