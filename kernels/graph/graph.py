"""An expression as plain data. It hashes, pickles and prints, so it is its own name in any cache."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

Step = tuple[Any, ...]
"""A function's name, a detail that is fixed at compile time or None, then the positions of its operands.

The leaves are ("input", (k, kind)), ("number", (k, is_regular)), ("constant", hexadecimal),
("integer", n) and ("truth", bool). A number is given at run time; a regular one is neither 0 nor infinite.
"""


class Graph(NamedTuple):
    """Each step refers only to earlier ones."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def inputs(self) -> set[int]:
        """The numbers of the inputs that it has steps for."""
        return {step[1][0] for step in self.steps if step[0] == "input"}

    @property
    def numbers(self) -> int:
        """How many run-time numbers it must be given."""
        graphs = [step[1] for step in self.steps if step[0] == "subgraph"]
        own = [step[1][0] + 1 for step in self.steps if step[0] == "number"]
        return max([0, *own, *(graph.numbers for graph in graphs)])

    def pruned(self) -> Graph:
        """Without the steps that no result needs."""
        moved = {old: new for new, old in enumerate(needed(self.steps, self.results))}
        steps = ((*self.steps[old][:2], *(moved[k] for k in self.steps[old][2:])) for old in moved)
        return Graph(tuple(steps), tuple(moved[k] for k in self.results))

    def shifted(self, first: int, by: int) -> Graph:
        """With the inputs from `first` on numbered higher."""
        steps = (
            ("input", (step[1][0] + by, step[1][1])) if step[0] == "input" and step[1][0] >= first else step
            for step in self.steps
        )
        return Graph(tuple(steps), self.results)


NOTHING = Graph((), ())


def needed(
    steps: Sequence[Step],
    roots: Iterable[int],
    known: Container[int] = (),
    operands: Callable[[Step], Sequence[int]] = lambda step: step[2:],
) -> list[int]:
    """The positions to evaluate, in order, to reach `roots` from what is `known`."""
    found, pending = set(), list(roots)
    while pending:
        if (position := pending.pop()) not in found and position not in known:
            found.add(position)
            pending += operands(steps[position])
    return sorted(found)
