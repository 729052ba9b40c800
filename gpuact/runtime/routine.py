"""The one route from checked kinds of array to kernels: find the program for their layouts, and run it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuact.kernels.cpu import entry
from gpuact.kernels.cpu.launch import CpuLaunch, flat_job
from gpuact.kernels.float_mode import default_float_mode
from gpuact.kernels.plan import Launch
from gpuact.kernels.specs import FLOATS
from gpuact.kernels.views import View
from gpuact.runtime import methods, planning
from gpuact.runtime.backend import Array, Backend
from gpuact.runtime.host import HOST
from gpuact.runtime.methods import Method
from gpuact.runtime.program import Layout, Program
from gpuact.runtime.rule import Rule
from gpuact.runtime.scripts import Scripts

_MOST_PROGRAMS = 512


class WayBack(NamedTuple):
    """The way back from a vjp."""

    routine: Routine
    nbytes: int
    """Of what is kept beyond the inputs."""


Answer = tuple[list[Array], WayBack | None]
"""A call's results and, for a vjp, the way back."""


class Routine:
    """One method of one rule: with a program for each layout on the host, and with scripts on a GPU."""

    def __init__(self, method: Method, scripts: Scripts) -> None:
        self.method, self.scripts = method, scripts
        self.flat_recipe = method.rule.flat(method.name)
        self.shortcut = entry.Shortcut() if method.name in ("forward", "backward") else None
        self._programs: dict[Any, tuple[Program, WayBack | None]] = {}
        self._reaches: dict[Any, planning.Reaches] = {}
        self.flat_launches: dict[Any, Launch | None] = {}

    def run(
        self, backend: Backend, numbers: np.ndarray, inputs: tuple[Array, ...], outs: tuple[Array, ...] = ()
    ) -> Answer | None:
        """None if any array is not one of this backend's.

        `outs` is empty, or has an array or None for each of the method's places.
        """
        arrays = inputs + outs
        if not backend.is_host:
            return backend.as_current(self.scripts.run, self.method, backend, numbers, arrays)
        size = self.flat_recipe and backend is not HOST and backend.flat_size(arrays)
        if (key := () if size else backend.key(arrays)) is None:
            return None
        for slot, out in enumerate(outs, len(inputs)) if outs else ():
            if out is not None and backend.is_read_only(out):
                name = planning.out_name(self.method, arrays, slot)
                raise ValueError(f"{name} is read-only; pass an array that can be written")
        if size and (results := self._run_flat(backend, numbers, inputs, outs, size)):
            return results, None
        key = key or backend.key(arrays) or ()
        if outs:
            key += (self._distances(backend, key, arrays),)
        if (found := self._programs.get(key)) is None:
            _remember(self._programs, key, found := self._plan(backend, arrays, key[-1] if outs else ()))
        return found[0].run(numbers, arrays), found[1]

    def _distances(self, backend: Backend, key: Any, arrays: tuple[Array, ...]) -> planning.Distances:
        if (reaches := self._reaches.get(key)) is None:
            reaches = planning.reaches_of(self.method, planning.views_of(backend, arrays))
            _remember(self._reaches, key, reaches)
        return planning.distances_of(reaches, [0 if x is None else backend.address(x) for x in arrays])

    @default_float_mode()
    def _plan(
        self, backend: Backend, arrays: tuple[Array, ...], distances: planning.Distances
    ) -> tuple[Program, WayBack | None]:
        method, views, aligned = self.method, planning.views_of(backend, arrays), (0,) * len(arrays)
        program, results, nbytes = planning.plan_call(method, backend, arrays, views, aligned, distances)
        given = tuple(views[: len(method.inputs)])
        if backend is HOST and self.shortcut:
            self._offer_shortcut(program, [view for view in given if view], results)
        is_vjp = isinstance(method, methods.Vjp)
        return program, WayBack(pullback_routine(method.rule, backend, given), nbytes) if is_vjp else None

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
        self._rule, self._pullback_scripts = rule, Scripts(self.way_back)

    def __missing__(self, name: str) -> Routine:
        with default_float_mode():  # differentiating works out constants
            return self.setdefault(name, Routine(methods.METHODS[name](self._rule), Scripts(self.way_back)))

    def way_back(self, pullback: Method, nbytes: int) -> WayBack:
        return WayBack(Routine(pullback, self._pullback_scripts), nbytes)


routines: Callable[[Rule], _Routines] = functools.lru_cache(maxsize=512)(_Routines)
"""A rule's routines, by the name of the method."""


@functools.lru_cache(maxsize=512)
def pullback_routine(rule: Rule, backend: Backend, originals: tuple[View, ...]) -> Routine:
    """The way back from a vjp on inputs with these layouts. It takes what was kept, then dy."""
    method = methods.Pullback(rule, originals, rule.keeps(backend, *originals))
    return routines(rule).way_back(method, 0).routine
