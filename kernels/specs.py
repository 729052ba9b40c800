"""What a kernel computes and how its operands are stored: everything that is fixed at compile time."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from .graph.graph import Graph
from .graph.rows import Combine, RowProgram

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = FLOATS = tuple(
    np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
)
NATIVE_FLOATS = {dtype.type: dtype for dtype in FLOATS}


class Virtual(enum.Enum):
    """The types of operands whose addresses and strides do not count bytes."""

    BIT = enum.auto()
    """A packed mask. They count bits."""
    INDEX = enum.auto()
    """No memory at all: an element's address is its value, which fits 32 bits."""
    LONG_INDEX = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python

    @property
    def itemsize(self) -> int:
        return 1


BIT, INDEX, LONG_INDEX = Virtual

Dtype: TypeAlias = Any
"""A NumPy dtype, or a `Virtual`."""


def compute_type(dtype: Dtype) -> np.dtype:
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def is_float(dtype: Dtype) -> bool:
    return not isinstance(dtype, Virtual) and dtype.type in NATIVE_FLOATS


class Recipe(NamedTuple):
    """The arithmetic of a kernel, whatever the arrays."""

    map: Graph
    """From one element of each input, then the summary of `rows`, to one element of each output."""
    may_flush: bool = False
    """Whether subnormal results may become zero. Processors are many times slower at producing them."""
    rows: RowProgram | None = None
    combine: Combine = Combine.SUM
    """For outputs of the map that are smaller than its inputs."""

    @property
    def numbers(self) -> int:
        """How many run-time numbers it reads."""
        return _needs(self)[0]

    @property
    def inputs(self) -> frozenset[int]:
        """The numbers of the inputs that it reads."""
        return _needs(self)[1]


@functools.lru_cache(maxsize=1024)
def _needs(recipe: Recipe) -> tuple[int, frozenset[int]]:
    rows, graphs = recipe.rows, [recipe.map]
    if rows:
        graphs += [rows.summary, *(stage.terms for stage in rows.stages)]
    inputs = frozenset(k for graph in graphs for k in graph.inputs if not rows or k < rows.inputs)
    return max(graph.numbers for graph in graphs), inputs


class Access(enum.Enum):
    """How an operand follows the innermost loop."""

    EACH = enum.auto()
    """One element after another."""
    SAME = enum.auto()
    """An input that stays on one element."""
    ROW_TOTAL = enum.auto()
    """An output that combines the elements along the loop's first axis."""
    COLUMN_TOTAL = enum.auto()
    """An output that combines them along its second."""

    __hash__ = object.__hash__


TOTALS = (Access.ROW_TOTAL, Access.COLUMN_TOTAL)
"""By the axis that they fold."""


class Operand(NamedTuple):
    dtype: Dtype
    access: Access = Access.EACH

    @property
    def pitch(self) -> int:
        """The distance between the addresses of neighbours in a row."""
        return 0 if self.access in (Access.SAME, Access.ROW_TOTAL) else self.dtype.itemsize

    @property
    def fold(self) -> int | None:
        """The axis along which it is a total."""
        return TOTALS.index(self.access) if self.access in TOTALS else None

    @property
    def is_virtual(self) -> bool:
        return isinstance(self.dtype, Virtual)

    @property
    def is_index(self) -> bool:
        return self.is_virtual and self.dtype is not BIT

    @property
    def address_scale(self) -> int:
        return 8 if self.dtype is BIT else 1


@functools.lru_cache(maxsize=1024)
def _narrowest_float(operands: tuple[Operand, ...]) -> np.dtype:
    floats = [operand.dtype for operand in operands if is_float(operand.dtype)]
    return min(floats, key=lambda dtype: dtype.itemsize)


class Spec(NamedTuple):
    recipe: Recipe
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    axis: int = 0
    """The axis of the loop that the recipe's row program runs along."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def storage(self) -> np.dtype:
        """The narrowest float type among the operands."""
        return _narrowest_float(self.operands)

    @property
    def compute(self) -> np.dtype:
        return compute_type(self.storage)

    @property
    def index_bits(self) -> int:
        """The width at which integers are compared."""
        dtypes = [operand.dtype for operand in self.operands]
        stored = [dtype for dtype in dtypes if isinstance(dtype, np.dtype) and dtype.kind in "iu"]
        is_long = any(dtype is LONG_INDEX for dtype in dtypes)
        return 64 if is_long or not all(np.can_cast(dtype, np.int32) for dtype in stored) else 32

    @property
    def has_mask(self) -> bool:
        return any(operand.dtype is BIT for operand in self.operands)

    @property
    def totals(self) -> dict[int, Operand]:
        """The outputs that are reduced, by their position among the operands."""
        outputs = enumerate(self.outputs, len(self.inputs))
        return {position: output for position, output in outputs if output.access is not Access.EACH}
