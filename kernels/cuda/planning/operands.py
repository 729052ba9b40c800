"""What the layouts of a loop's operands allow."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...graph.graph import NOTHING
from ...plan import Axis
from ...specs import BIT, Dtype, Operand, Recipe, Spec, Virtual
from ...views import View
from ..variant import WIDEST_ACCESS

LONG_RUN = 2048
"""In bytes. From here a run's edges cost less than an index for each lane of a broadcast operand."""


class Operands(NamedTuple):
    """A spec, and where its operands lie."""

    spec: Spec
    views: Sequence[View]
    starts: Sequence[int]
    """Their addresses, but for some multiple of 16 bytes."""
    large: Sequence[int]
    """Those that have an element in memory for each of the loop's."""
    itemsize: int
    """Of the narrowest float array."""
    lanes: int
    """In a whole pack."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        inputs: list[View],
        outputs: list[View],
        axes: Sequence[Axis],
        residues: Sequence[int],
    ) -> Operands:
        views, residue = inputs + outputs, dict(enumerate(residues)).get
        read, written, itemsize, lanes = _described(len(inputs), *[view.dtype for view in views])
        starts = [v.offset if v.dtype is BIT else v.offset + residue(v.slot, 0) for v in views]
        large = [k for k, view in enumerate(views) if view.dtype is BIT or type(view.dtype) is not Virtual]
        for length, strides in axes:
            large = [k for k in large if strides[k] or length == 1]
        return cls(Spec(recipe, read, written), views, starts, large, itemsize, lanes)

    def with_outputs(self, places: dict[int, View]) -> Operands:
        """With scratch arrays at those positions."""
        views, count = [places.get(k, view) for k, view in enumerate(self.views)], len(self.spec.inputs)
        spec = self.spec._replace(outputs=tuple([Operand(view.dtype) for view in views[count:]]))
        starts = [0 if k in places else start for k, start in enumerate(self.starts)]
        return self._replace(spec=spec, views=views, starts=starts)

    @property
    def writes_mask(self) -> bool:
        return self.views[-1].dtype is BIT

    @property
    def are_aligned(self) -> bool:
        """Whether every element lies on a multiple of its size."""
        pairs = zip(self.starts, self.views, strict=True)
        return not any(n % view.dtype.itemsize for start, view in pairs for n in (start, *view.strides))

    def is_contiguous(self, k: int, axes: Sequence[Axis]) -> bool:
        expected = self.views[k].dtype.itemsize
        for length, strides in axes:
            if strides[k] != expected:
                return False
            expected *= length
        return True

    def are_contiguous(self, axes: Sequence[Axis]) -> bool:
        return all(self.is_contiguous(k, axes) for k in self.large)

    def transposed_axis(self, axes: Sequence[Axis]) -> int:
        """An axis along which a large operand's elements lie closer together than along the first, or 0."""
        for k in self.large:
            if axes[0].strides[k] != self.views[k].dtype.itemsize:
                stepping = [j for j, axis in enumerate(axes) if axis.strides[k]]
                if nearest := min(stepping, key=lambda j: abs(axes[j].strides[k]), default=0):
                    return nearest
        return 0

    def run_axes(self, axes: Sequence[Axis]) -> int:
        """How many axes make a run. Rows are joined where their edges would be many, or split a byte."""
        count, length = 1, axes[0].length
        is_offset = any(self.starts[k] % WIDEST_ACCESS for k in self.large)
        while count < len(axes):
            is_ragged = length % self.lanes != 0
            has_many_edges = (is_ragged or is_offset) and length * self.itemsize < LONG_RUN
            if not (
                is_ragged if self.writes_mask else has_many_edges and self.are_contiguous(axes[: count + 1])
            ):
                break
            count, length = count + 1, length * axes[count].length
        return count


@functools.lru_cache(maxsize=256)
def _described(inputs: int, *dtypes: Dtype) -> tuple[tuple[Operand, ...], tuple[Operand, ...], int, int]:
    operands = tuple(map(Operand, dtypes))
    spec = Spec(Recipe(NOTHING), operands[:inputs], operands[inputs:])
    itemsize = spec.storage.itemsize
    return spec.inputs, spec.outputs, itemsize, 8 if spec.has_mask else WIDEST_ACCESS // itemsize
