"""What a kernel computes and how its operands are stored: everything that is fixed at compile time."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from .graph.values import Value, at_least

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = FLOATS = tuple(
    np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
)
# A packed mask. Its addresses and strides count bits, not bytes.
BIT = np.dtype(np.bool_)

Curve = tuple[Value, Value]
"""An activation's value and derivative. A kernel keeps only the work that it uses."""

Form = Callable[..., Sequence[Value]]
"""Maps one element of each input to one element of each output."""


def compute_type(dtype: np.dtype) -> np.dtype:
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


class Formula(Protocol):
    """A built-in or traced activation. Its repr identifies it in the kernel cache."""

    @property
    def piecewise(self) -> bool: ...

    def __call__(self, x: Value, **params: Any) -> Curve: ...

    def __hash__(self) -> int: ...


class Act(NamedTuple):
    """A formula with its parameters, as a form receives it."""

    formula: Formula
    params: dict[str, Any]

    def __call__(self, x: Value) -> Curve:
        return self.formula(x, **self.params)


class Combine(enum.Enum):
    """How a reduction merges its terms. The value is the total of no terms."""

    SUM = 0.0
    MAX = -math.inf

    __hash__ = object.__hash__  # Enum's own is written in Python, and every call hashes a recipe

    def __call__(self, total: Value, term: Value) -> Value:
        return total + term if self is Combine.SUM else at_least(total, term)


class Stage(NamedTuple):
    """A reduction along each row, whose `totals` results are further inputs to what follows it."""

    form: Form
    combine: Combine
    totals: int


class Recipe(NamedTuple):
    """The arithmetic of a kernel, whatever the arrays."""

    form: Form
    formula: Formula | None = None
    choices: tuple[tuple[str, Any], ...] = ()
    """Parameters that pick a kernel."""
    numbers: tuple[str, ...] = ()
    """Names of the parameters that are passed at run time."""
    combine: Combine = Combine.SUM
    """For outputs that are smaller than the inputs."""
    stages: tuple[Stage, ...] = ()
    may_flush: bool = False
    """Whether subnormal results may become zero. Processors are many times slower at producing them."""

    def apply(self, inputs: Sequence[Value], known: Sequence[Value]) -> Sequence[Value]:
        """`known` holds the run-time parameters, then the totals of the stages so far."""
        params = dict(self.choices) | dict(zip(self.numbers, known, strict=False))
        act = [] if self.formula is None else [Act(self.formula, params)]
        return self.form(*act, *inputs, *known[len(self.numbers) :])

    def of_stage(self, stage: Stage) -> Recipe:
        return self._replace(form=stage.form, combine=stage.combine, stages=())


class Access(enum.Enum):
    """How an operand follows the innermost loop."""

    EACH = enum.auto()
    """One element after another."""
    SAME = enum.auto()
    """An input that stays on one element."""
    ROW_TOTAL = enum.auto()
    """An output that combines the elements of a row."""
    COLUMN_TOTAL = enum.auto()
    """An output that combines successive rows."""


class Operand(NamedTuple):
    dtype: np.dtype
    access: Access = Access.EACH

    @property
    def pitch(self) -> int:
        """The distance between the addresses of neighbours in a row."""
        return 0 if self.access in (Access.SAME, Access.ROW_TOTAL) else self.dtype.itemsize

    @property
    def address_scale(self) -> int:
        return 8 if self.dtype == BIT else 1


class Spec(NamedTuple):
    recipe: Recipe
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def storage(self) -> np.dtype:
        """The narrowest float type among the operands."""
        floats = [operand.dtype for operand in self.operands if operand.dtype != BIT]
        return min(floats, key=lambda dtype: dtype.itemsize)

    @property
    def compute(self) -> np.dtype:
        return compute_type(self.storage)

    @property
    def has_mask(self) -> bool:
        return any(operand.dtype == BIT for operand in self.operands)

    @property
    def totals(self) -> dict[int, Operand]:
        """The outputs that are reduced, by their position among the operands."""
        outputs = enumerate(self.outputs, len(self.inputs))
        return {position: output for position, output in outputs if output.access is not Access.EACH}

    @property
    def stages(self) -> list[Spec]:
        total = Operand(self.compute, Access.ROW_TOTAL)
        return [Spec(self.recipe.of_stage(s), self.inputs, (total,) * s.totals) for s in self.recipe.stages]
