"""What the planner tells a kernel: a `Variant` at compile time, and a `Walk` at the launch.

A *run* is the elements along a loop's innermost axes. A thread takes a *pack* of neighbours in a run at a
time, which is 16 bytes of the narrowest array. A *team* of threads shares a total.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from ..specs import Spec
from ..views import Shape

WARP = 32
WIDEST_ACCESS = 16

MOST_THREADS = 512
"""In a block. With more, a second block could not load while the first one computes."""


class Route(enum.Enum):
    """How an operand's part of a pack gets to or from memory."""

    WHOLE = enum.auto()
    """In one aligned access, except at the edges of a run."""
    SHIFTED = enum.auto()
    """Misaligned. An input is cut from the aligned accesses around it. An output is joined to the pack of the
    warp's next thread."""
    COLUMNS = enum.auto()
    """A transposed input, beside runs that start at different places. A warp's threads all load the same
    columns, which lie together, and each picks its own."""
    LANES = enum.auto()
    """Element by element."""
    SAME = enum.auto()
    """It has one element for the whole run. Such an output is a total along the run."""

    __hash__ = object.__hash__


class Variant(NamedTuple):
    """A spec as one kernel runs it."""

    spec: Spec
    capability: tuple[int, int]
    lanes: int
    """Elements in a pack."""
    routes: tuple[Route, ...]
    is_ragged: bool = False
    """Whether a run may start or end inside a pack."""
    is_aligned: bool = True
    """Whether every element lies on a multiple of its size."""
    is_wide: bool = False
    """Whether indices, and distances within a run, take 64 bits."""
    threads: int = MOST_THREADS
    """The most in a block."""
    packs: int = 1
    """How many a thread loads before it waits for any."""
    summed: tuple[int, ...] = ()
    """The outputs that a thread adds up over its steps."""
    held: tuple[int, ...] = ()
    """The inputs that stay in shared memory."""
    has_memo: bool = False
    """Whether a row program's remembered value stays there too."""

    @property
    def total_lanes(self) -> int:
        """How many rows of a row program a thread works on."""
        return self.lanes if self.spec.axis else 1

    @property
    def totals_at_once(self) -> int:
        """The most numbers that a thread shares with its team at a time."""
        if (rows := self.spec.recipe.rows) is None:
            return sum(map(self.sum_lanes, self.summed))
        return max([len(stage.terms.results) for stage in rows.stages], default=0) * self.total_lanes

    def sum_lanes(self, position: int) -> int:
        return 1 if self.routes[position] is Route.SAME else self.lanes


class Divisor(NamedTuple):
    """An axis. The multiplier and the shift divide by its length, since a true division is very slow."""

    length: int
    multiplier: int
    shift: int
    strides: Shape


def divisors(axes: Iterable[tuple[int, Shape]], is_wide: bool) -> tuple[Divisor, ...]:
    """For these lengths and strides. They are exact for any index below 2³⁰, or below 2⁶² if wide."""
    one, found, (*inner, last) = 2**62 if is_wide else 2**30, [], axes
    for length, strides in inner:
        shift = (length - 1).bit_length()
        found.append(Divisor(length, (one << shift) // length + 1, shift, strides))
    return *found, Divisor(last[0], 0, 0, last[1])  # nothing is divided by the last


NARROW_LIMIT = 2**29
"""Below this, an index is narrow even with a few blocks added."""

COLUMN, REMAINING, PHASE, ADDRESSES = range(4)
"""A *place* is a pack's column, the elements left from the start of its run, how far that start lies past
the start of a pack, and then where the run starts in each operand."""


class Walk(NamedTuple):
    """Which packs each thread takes."""

    threads: int
    grid: tuple[Divisor, ...]
    """From a thread's index to its first place."""
    run: tuple[Divisor, ...]
    """From a column to each operand's element."""
    length: int
    """Of a run."""
    phase: int
    hop: Shape
    """From a place to the thread's next."""
    steps: int
    width: int
    """Teams that lie side by side in a warp. Their members take turns."""
    team: int
    members: int
    """The bits of a thread's index that tell a team's members apart. Its *leader* has none set."""
    exchange: int
    """Where in shared memory the warps of a team exchange totals."""
    size: int
    """The first place's remaining elements."""


class Sum(NamedTuple):
    """How one array of partial totals becomes an output."""

    grid: tuple[Divisor, ...]
    """From a thread's index to an element of the output, and its first term of that."""
    width: int
    team: int
    elements: int
    kept: tuple[Divisor, ...]
    terms: int
    reduced: tuple[Divisor, ...]
