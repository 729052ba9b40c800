"""The one route from checked kinds of array to kernels: find the program for their layouts, and run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuact.kernels.cpu import entry
from gpuact.kernels.cpu.launch import CpuLaunch, flat_job
from gpuact.kernels.float_mode import default_float_mode
from gpuact.kernels.plan import Launch
from gpuact.kernels.specs import FLOATS
from gpuact.kernels.views import View
from gpuact.runtime import methods, overlap
from gpuact.runtime.backend import Array, Backend
from gpuact.runtime.host import HOST
from gpuact.runtime.methods import Method
from gpuact.runtime.program import Layout, Plan, Program
from gpuact.runtime.rule import Rule

_MOST_PROGRAMS = 512


class WayBack(NamedTuple):
    """The way back from a vjp."""

    routine: Routine
    nbytes: int
    """Of what is kept beyond the inputs."""


class Routine:
    """One method of one rule, with its programs."""

    def __init__(self, method: Method) -> None:
        self.method, self.flat_recipe = method, method.rule.flat(method.name)
        self.shortcut = entry.Shortcut() if method.name in ("forward", "backward") else None
        self._programs: dict[Any, tuple[Program, WayBack | None]] = {}
        self._reaches: dict[Any, list[tuple[int, int, int, int]]] = {}
        self.flat_launches: dict[Any, Launch | None] = {}

    def run(
        self, backend: Backend, numbers: np.ndarray, inputs: tuple[Array, ...], outs: tuple[Array, ...] = ()
    ) -> tuple[list[Array], WayBack | None] | None:
        """The results and, for a vjp, the way back; None if any array is not one of this backend's.

        `outs` is empty, or has an array or None for each of the method's places.
        """
        arrays = inputs + outs
        size = self.flat_recipe and backend is not HOST and backend.flat_size(arrays)
        if (key := () if size else backend.key(arrays)) is None:
            return None
        for out in outs:
            if out is not None and backend.is_read_only(out):
                raise ValueError(
                    f"{self._out_name(inputs, outs, out)} is read-only; pass an array that can be written"
                )
        if size and (results := backend.as_current(self._run_flat, backend, numbers, inputs, outs, size)):
            return results, None
        key = key or backend.key(arrays) or ()
        if outs:
            key += (self._distances(backend, key, arrays, len(inputs)),)
        if (found := self._programs.get(key)) is None:
            found = backend.as_current(self._plan, backend, inputs, outs, key[-1] if outs else ())
            _remember(self._programs, key, found)
        program, way = found
        if backend.is_host:
            return program.run(numbers, arrays), way
        return backend.as_current(program.run, numbers, arrays), way

    def _distances(
        self, backend: Backend, key: Any, arrays: tuple[Array, ...], inputs: int
    ) -> tuple[tuple[int, int, int], ...]:
        """For each array and `out` whose extents meet: their slots, and the distance from the first."""
        if (reaches := self._reaches.get(key)) is None:
            views = [backend.view(array, slot) for slot, array in enumerate(arrays) if array is not None]
            pairs = [(a, b) for b in views if b.slot >= inputs for a in views if a.slot < b.slot]
            _remember(
                self._reaches, key, reaches := [(a.slot, b.slot, *overlap.reach(a, b)) for a, b in pairs]
            )
        starts = [0 if array is None else backend.address(array) for array in arrays]
        return tuple(
            [
                (a, b, starts[b] - starts[a])
                for a, b, low, high in reaches
                if low < starts[b] - starts[a] < high
            ]
        )

    @default_float_mode()
    def _plan(
        self,
        backend: Backend,
        inputs: tuple[Array, ...],
        outs: tuple[Array, ...],
        distances: Sequence[tuple[int, int, int]],
    ) -> tuple[Program, WayBack | None]:
        method, arrays = self.method, inputs + outs
        for spec, array in zip(method.inputs, inputs, strict=True):
            if array is None and not spec.is_optional:
                raise TypeError(f"{spec.name} is None; pass an array")
        views: list[Any] = [
            None if array is None else backend.view(array, slot) for slot, array in enumerate(arrays)
        ]
        given, places = views[: len(inputs)], [view for view in views[len(inputs) :] if view]
        misalignments = tuple([0 if array is None else backend.misalignment(array) for array in arrays])
        plan = Plan(backend, misalignments, places, {(a, b): distance for a, b, distance in distances})
        layouts, results = method.layouts(given), []
        for k, layout in enumerate(layouts):
            if k < len(outs) and outs[k] is not None:
                methods.require_place(self._out_name(inputs, outs, outs[k]), views[len(inputs) + k], layout)
                results.append(views[len(inputs) + k])
            else:
                results.append(layout and plan.new(layout))
        if any(plan.overlaps(a, b) for a in places for b in places):
            raise ValueError("two arrays in out overlap; give each result its own memory")
        returned = method.plan(plan, given, results)
        plan.program.results.extend(view and view.slot for view in returned)
        if backend is HOST and self.shortcut:
            self._offer_shortcut(plan.program, [view for view in given if view], results)
        if not isinstance(method, methods.Vjp):
            return plan.program, None
        extra = [view for view in returned[1:] if view and view not in given]
        nbytes = sum(Layout.like(view).nbytes for view in extra)
        return plan.program, WayBack(pullback_routine(method.rule, backend, tuple(given)), nbytes)

    def _offer_shortcut(self, program: Program, inputs: list[View], results: list[View]) -> None:
        """Hand a program to compiled code if it is one launch on arrays that are alike and contiguous."""
        first, views = inputs[0], inputs + results
        if not all(view and view[:3] == first[:3] for view in views) or first.dtype not in FLOATS:
            return
        is_packed = first.over(first.ndim) == Layout.like(first).at(first.slot).over(first.ndim)
        if not (self.shortcut and is_packed and 0 < first.size * first.dtype.itemsize < entry.FAR_BYTES):
            return
        counts, (launch, *others) = (len(inputs), len(results)), [step for step, _ in program.steps]
        if self.flat_recipe:
            self.shortcut.add(
                flat_job(self.flat_recipe, first.dtype, len(inputs)), first.dtype, None, *counts
            )
        elif isinstance(launch, CpuLaunch) and not others and first.is_in_c_order:
            self.shortcut.add(
                launch.job_for([view.slot for view in views]), first.dtype, first.shape, *counts
            )

    def _out_name(self, inputs: tuple[Array, ...], outs: tuple[Array, ...], out: Array) -> str:
        if len(outs) > 1:
            return f"out[{[place is out for place in outs].index(True)}]"
        names = [spec.name for spec, array in zip(self.method.inputs, inputs, strict=True) if array is out]
        return f"{names[-1]}, which is written," if names else "out"

    def _run_flat(
        self,
        backend: Backend,
        numbers: np.ndarray,
        inputs: tuple[Array, ...],
        outs: tuple[Array, ...],
        size: int,
    ) -> list[Array] | None:
        first = inputs[0]
        if (launch := self.flat_launches.get((backend, first.dtype))) is None:
            if (dtype := backend.view(first, 0).dtype) not in FLOATS:
                return None
            launch = backend.flat(self.flat_recipe, dtype, len(inputs))  # type: ignore[arg-type]
            self.flat_launches[backend, first.dtype] = launch
        results = outs or [backend.empty_like(first) for _ in range(self.method.places)]
        buffers = backend.buffers((*inputs, *results))
        for k in range(len(inputs), len(inputs) + len(outs)):
            for earlier in range(k):
                distance = abs(buffers[k] - buffers[earlier])
                if distance < size * first.itemsize and (distance or earlier >= len(inputs)):
                    return None
        launch(numbers, (*buffers, size))
        return list(results)


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_PROGRAMS:
        cache.clear()
    cache[key] = value


class _Routines(dict[str, Routine]):
    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def __missing__(self, name: str) -> Routine:
        with default_float_mode():  # differentiating works out constants
            return self.setdefault(name, Routine(methods.METHODS[name](self._rule)))


routines: Callable[[Rule], dict[str, Routine]] = functools.lru_cache(maxsize=512)(_Routines)
"""A rule's routines, by the name of the method."""


@functools.lru_cache(maxsize=512)
def pullback_routine(rule: Rule, backend: Backend, originals: tuple[View, ...]) -> Routine:
    """The way back from a vjp on inputs with these layouts. It takes what was kept, then dy."""
    return Routine(methods.Pullback(rule, originals, rule.keeps(backend, *originals)))
