"""Totals along a row, and the transform that cuts a graph with such totals into passes over the row."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .graph import Graph, Step, needed
from .values import CONDITIONS, Builder, Function

row_sum, row_max = Function("row_sum"), Function("row_max")

part = Function("part")
"""In a rule for `merged`: a total over one part of the row alone."""

merged = Function("merged")
"""merged(total, rule): `total`, for which `rule` gives each part's term when a row is taken in parts.

Without a rule, the term is the part's own total. That is wrong where the terms depend on an earlier total.
"""

remembered = Function("remembered", lambda x: x)
"""A costly value that the last stage and the map both need. A kernel that holds the row keeps it."""


class Combine(enum.Enum):
    """How a reduction merges its terms. The value is the total of no terms."""

    SUM = 0.0
    MAX = -math.inf


_COMBINES = {"row_sum": Combine.SUM, "row_max": Combine.MAX}


class Stage(NamedTuple):
    """Reductions that one pass along a row can take together."""

    combine: Combine
    terms: Graph
    """From the inputs, then the totals of earlier stages."""
    merging: Graph
    """The same for a whole part of the row: from all totals of that part, then earlier ones of the row."""


class RowProgram(NamedTuple):
    """What happens to a row before its elements are mapped: stages, then work on the totals."""

    inputs: int
    stages: tuple[Stage, ...]
    summary: Graph
    """From the inputs and all totals to the row's results, then whatever else the map needs."""
    results: int
    """How many results a row has. They go to the last outputs."""

    @property
    def totals(self) -> int:
        return sum(len(stage.terms.results) for stage in self.stages)

    def of_part(self) -> RowProgram:
        """For a part of a row: its results are its totals."""
        builder = Builder()
        totals = builder.graph(*(builder.input(self.inputs + k) for k in range(self.totals)))
        return self._replace(summary=totals, results=self.totals)

    def of_parts(self) -> RowProgram:
        """For a row of such totals, which follow the inputs: its results are all of the summary."""
        stages = tuple(stage._replace(terms=stage.merging.shifted(0, self.inputs)) for stage in self.stages)
        summary = self.summary.shifted(self.inputs, self.totals)
        return RowProgram(self.inputs + self.totals, stages, summary, len(summary.results))


def split(graph: Graph, inputs: int, per_row: Collection[int] = ()) -> tuple[RowProgram, Graph]:
    """The row program, and the map from the inputs and the summary to the results that vary along a row.

    Those results must come first. `per_row` names the inputs that do not vary.
    """
    steps, varies = graph.steps, []  # type: ignore[var-annotated]
    for step in steps:
        is_element = step[0] == "input" and step[1][0] not in per_row
        varies.append(is_element or (step[0] not in _COMBINES and any(varies[k] for k in _sources(step))))

    groups = _schedule(steps)
    totals = [k for group in groups for k in group]
    rules = {step[2]: step[3] for step in steps if step[0] == "merged"}
    aliases = {k: step[2] for k, step in enumerate(steps) if step[0] == "merged"} | {k: k for k in totals}
    # A total with no rule stands for its own part, under a position that no step has.
    parts = {k: step[2] for k, step in enumerate(steps) if step[0] == "part"} | {~k: k for k in totals}

    def numbered(positions: dict[int, int], first: int) -> dict[int, int]:
        return {k: first + totals.index(total) for k, total in positions.items()}

    stages = tuple(
        Stage(
            _COMBINES[steps[group[0]][0]],
            _cut(steps, [steps[k][2] for k in group], numbered(aliases, inputs)),
            _cut(
                steps, [rules.get(k, ~k) for k in group], numbered(parts, 0) | numbered(aliases, len(totals))
            ),
        )
        for group in groups
    )
    mapped = [k for k in graph.results if varies[k]]
    results = graph.results[len(mapped) :]
    constant = {k for k in range(len(steps)) if not varies[k]}
    used = dict.fromkeys(j for k in needed(steps, mapped, constant) for j in steps[k][2:])
    handed_on = [k for k in used if k in constant and _is_worked_out(steps, k)]
    summary = _cut(steps, [*results, *handed_on], numbered(aliases, inputs))
    given = {k: place for place, k in enumerate(handed_on, inputs + len(results))}
    return RowProgram(inputs, stages, summary, len(results)), _cut(steps, mapped, given)


def _sources(step: Step) -> Sequence[int]:
    """Its operands, when a row is taken whole."""
    return step[2:3] if step[0] == "merged" else step[2:]


def _schedule(steps: Sequence[Step]) -> list[list[int]]:
    """The totals in stages. Each comes as late as it can, so that it shares a pass with others."""
    lateness = {k: 0 for k, step in enumerate(steps) if step[0] in _COMBINES}
    for k in reversed(lateness):
        for earlier in lateness.keys() & needed(steps, steps[k][2:], operands=_sources):
            lateness[earlier] = min(lateness[earlier], lateness[k] - 1)
    stages = sorted({(level, steps[k][0]) for k, level in lateness.items()})
    return [[k for k, level in lateness.items() if (level, steps[k][0]) == stage] for stage in stages]


def _cut(steps: tuple[Step, ...], results: Sequence[int], given: dict[int, int]) -> Graph:
    """The graph of `results`, where each step in `given` is an input. Conditions cross as 1 or 0."""
    builder = Builder()
    known = {k: builder.input(number) for k, number in given.items()}
    known |= {k: known[k] != 0 for k in known if k >= 0 and steps[k][0] in CONDITIONS}
    values = builder.inline(Graph(steps, tuple(results)), known=known)
    return builder.graph(*map(builder.real, values)).pruned()


def _is_worked_out(steps: Sequence[Step], position: int) -> bool:
    """Whether a step comes from the inputs, and is not simply one of them."""
    return steps[position][0] != "input" and any(steps[k][0] == "input" for k in needed(steps, [position]))


def keeping(terms: Graph, map: Graph, spare_input: int) -> tuple[Graph, Graph] | None:
    """If both have a `remembered` value: the first with it as a further result, and the second reading it."""
    marks = [[k for k, step in enumerate(graph.steps) if step[0] == "remembered"] for graph in (terms, map)]
    if not all(marks):
        return None
    (written,), (read,) = marks
    return terms._replace(results=(*terms.results, written)), _cut(
        map.steps, map.results, {read: spare_input}
    )
