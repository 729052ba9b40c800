"""The last step for a graph: its functions expand for one machine, and its instructions become LLVM IR."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from llvmlite import ir

from ..graph.graph import Graph, Step, needed
from ..graph.values import Builder, Machine
from .target import I1, Registers, Target


@functools.lru_cache(maxsize=64)
def _expanded(graph: Graph, machine: Machine) -> Graph:
    builder = Builder(machine)
    return builder.graph(*builder.inline(graph))


def lower(
    graph: Graph,
    target: Target,
    inputs: Sequence[Registers] | Mapping[int, Registers],
    numbers: Sequence[ir.Value],
) -> list[Registers]:
    """Emit `graph` on these registers. `numbers` are scalars in the type of the computation."""
    steps, results = _expanded(graph, target.machine)

    def evaluate(roots: Sequence[int], values: dict[int, Registers]) -> list[Registers]:
        for position in needed(steps, roots, values, _always_needed):
            name, detail, *operands = steps[position]
            if name == "input":
                values[position] = inputs[detail[0]]
            elif name == "rarely":
                values[position] = rarely(values, *operands)
            elif not operands:
                values[position] = [_leaf(target, name, detail, numbers)] * target.parts
            else:
                apply = functools.partial(
                    getattr(target, name), **{} if detail is None else {"detail": detail}
                )
                values[position] = list(map(apply, *(values[k] for k in operands)))
        return [values[position] for position in roots]

    def rarely(values: dict[int, Registers], condition: int, costly: int, usual: int) -> Registers:
        builder = target.builder
        is_needed, before = target.any(functools.reduce(target.either, values[condition])), builder.block
        with builder.if_then(is_needed, likely=False):
            (rare,) = evaluate([costly], dict(values))
            mended, inside = list(map(target.select, values[condition], rare, values[usual])), builder.block
        merged = [builder.phi(part.type) for part in mended]
        for phi, old, new in zip(merged, values[usual], mended, strict=True):
            phi.add_incoming(old, before)
            phi.add_incoming(new, inside)
        return merged

    return evaluate(results, {})


def instructions(graph: Graph, machine: Machine) -> int:
    """How many it usually takes."""
    steps, results = _expanded(graph, machine)
    return sum(len(steps[k]) > 2 for k in needed(steps, results, operands=_always_needed))


def only_picks(graph: Graph, machine: Machine, inputs: Collection[int]) -> list[bool]:
    """For each result, whether it is always one of these inputs or a small whole number."""
    steps, results = _expanded(graph, machine)
    picks: list[bool] = []
    for name, detail, *operands in steps:
        if name in ("select", "at_least", "at_most"):
            picks.append(all(picks[k] for k in operands[-2:]))
        else:
            is_small = name == "constant" and float.fromhex(detail) in range(-128, 129)
            picks.append(is_small or (name == "input" and detail[0] in inputs))
    return [picks[k] for k in results]


def _always_needed(step: Step) -> Sequence[int]:
    return step[2::2] if step[0] == "rarely" else step[2:]


def _leaf(target: Target, name: str, detail: object, numbers: Sequence[ir.Value]) -> ir.Value:
    match name, detail:
        case "number", (int(k), _):
            return target.splat(numbers[k])
        case "constant", str(text):
            return target.constant(target.real, float.fromhex(text))
        case "integer", int(n):
            return target.constant(target.register(target.index), n)
        case "truth", bool(holds):
            return target.constant(target.register(I1), int(holds))
    raise AssertionError(f"{name} is no leaf")
