"""From a method and the layouts of its arrays to a program. Whatever is refused is refused here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuact.kernels.sizes import is_between
from gpuact.kernels.views import Shape, View
from gpuact.runtime import methods, overlap
from gpuact.runtime.backend import Array, Backend
from gpuact.runtime.methods import Method
from gpuact.runtime.program import Layout, Plan, Program

Reaches = Sequence[tuple[int, int, int, int]]
"""For each array and later `out`: their slots, and the open range of distances at which they meet."""

Distances = Sequence[tuple[int, int, int]]
"""For those that do meet: their slots, and the distance from the first."""


class Planned(NamedTuple):
    program: Program
    results: list[View]
    kept_bytes: int
    """What a vjp keeps beyond its inputs."""


def views_of(backend: Backend, arrays: Sequence[Array]) -> list[Any]:
    return [None if array is None else backend.view(array, slot) for slot, array in enumerate(arrays)]


def reaches_of(method: Method, views: Sequence[View | None]) -> Reaches:
    present = [view for view in views if view]
    pairs = [(a, b) for b in present if b.slot >= len(method.inputs) for a in present if a.slot < b.slot]
    return [(a.slot, b.slot, *overlap.reach(a, b)) for a, b in pairs]


def distances_of(reaches: Reaches, starts: Sequence[int]) -> Distances:
    return tuple(
        [
            (a, b, int(starts[b] - starts[a]))
            for a, b, low, high in reaches
            if is_between(low, starts[b] - starts[a], high)
        ]
    )


def out_name(method: Method, arrays: Sequence[Array], slot: int) -> str:
    count = len(method.inputs)
    if len(arrays) > count + 1:
        return f"out[{slot - count}]"
    names = [spec.name for spec, array in zip(method.inputs, arrays, strict=False) if array is arrays[slot]]
    return f"{names[-1]}, which is written," if names else "out"


def plan_call(
    method: Method,
    backend: Backend,
    arrays: Sequence[Array],
    views: list[Any],
    misalignments: Shape,
    distances: Distances,
) -> Planned:
    """The inputs come first, and then any outs. `arrays` serve only to name them in errors."""
    count = len(method.inputs)
    given, outs = views[:count], dict(enumerate(views[count:]))
    for spec, view in zip(method.inputs, given, strict=True):
        if view is None and not spec.is_optional:
            raise TypeError(f"{spec.name} is None; pass an array")
    places = [view for view in outs.values() if view]
    plan = Plan(backend, misalignments, places, {(a, b): distance for a, b, distance in distances})
    results: list[Any] = []
    for k, layout in enumerate(method.layouts(given)):
        if out := outs.get(k):
            methods.require_place(out_name(method, arrays, count + k), out, layout)
        results.append(out or (layout and plan.new(layout)))
    if any(plan.overlaps(a, b) for a in places for b in places):
        raise ValueError("two arrays in out overlap; give each result its own memory")
    returned = method.plan(plan, given, results)
    plan.program.results.extend(view and view.slot for view in returned)
    kept = returned[1:] if isinstance(method, methods.Vjp) else []
    return Planned(plan.program, results, sum(Layout.like(x).nbytes for x in kept if x and x.slot >= count))
