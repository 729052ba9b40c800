"""An op as one call sees it, and the way from there to a backend or to another framework's adapter."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gpuact.kernels.cpu import entry
from gpuact.runtime import arguments
from gpuact.runtime.backend import BACKENDS, Array
from gpuact.runtime.routine import Routine, routines
from gpuact.runtime.rule import Rule

Shortcut = Callable[[tuple[Any, ...], Any], Any]
"""Takes the inputs, of which the first has the type that it is for, and `out`.

It gives the results, or None to decline.
"""

_ADAPTERS = {
    "torch.Tensor": "gpuact.interop.torch:apply",
    "dask.array.core.Array": "gpuact.interop.dask:apply",
    "dask.array._array_expr._collection.Array": "gpuact.interop.dask:apply",
}
"""By name, so that no framework is imported before one of its arrays arrives."""

_SHORTCUTS = {
    "torch.Tensor": "gpuact.interop.torch:shortcut",
    "torch.nn.parameter.Parameter": "gpuact.interop.torch:shortcut",
    "cupy.ndarray": "gpuact.interop.cupy:shortcut",
}
"""By the name of an exact type. Each takes a task and a method's name, and gives a `Shortcut`."""


@functools.lru_cache(maxsize=256)
def shortcut_maker(kind: type) -> Callable[[Task, str], Shortcut] | None:
    if kind is ndarray:
        return _compiled_shortcut
    name = _SHORTCUTS.get(f"{kind.__module__}.{kind.__name__}")
    return name and pkgutil.resolve_name(name)  # type: ignore[return-value]


def _compiled_shortcut(task: Task, method: str) -> Shortcut:
    jobs = task.routines[method].shortcut
    return functools.partial(entry.shortcut(), jobs.table, task.numbers) if jobs else decline


@functools.lru_cache(maxsize=256)
def _adapter_of(kind: type) -> Callable[..., Any] | None:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next((pkgutil.resolve_name(_ADAPTERS[name]) for name in names if name in _ADAPTERS), None)


def decline(inputs: tuple[Any, ...], out: Any) -> None:
    return None


class Task:
    """A rule with the values of its run-time numbers. It never changes, and it pickles."""

    __slots__ = ("_shortcuts", "name", "numbers", "params", "routines", "rule")

    def __init__(
        self, name: str, rule: Rule, numbers: Sequence[float], params: Mapping[str, Any] | None = None
    ) -> None:
        """With `params`, it is what the op of this name does when it has those."""
        self.name, self.rule, self.numbers = name, rule, np.array(numbers, np.float64)
        self.params, self.routines = params, routines(rule)
        self._shortcuts: dict[tuple[str, type], Shortcut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.name, self.rule, self.numbers.tolist())

    def shortcut(self, method: str, kind: type = ndarray) -> Shortcut:
        """The whole of a familiar call on arrays of that type. `run` makes it familiar."""
        if (found := self._shortcuts.get((method, kind))) is None:
            make = shortcut_maker(kind)
            found = self._shortcuts[method, kind] = make(self, method) if make else decline
        return found

    def call(self, method: str, values: tuple[Any, ...], out: Any = None) -> Any:
        """`values` has an item for each of the method's inputs."""
        routine = self.routines[method]
        if routine.shortcut:
            present = routine.method.present(values) if routine.method.has_options else values
            if (results := self.shortcut(method, type(values[0]))(present, out)) is not None:
                return results
        return self.run(routine, values, out)

    def run(self, routine: Routine, values: tuple[Any, ...], out: Any) -> Any:
        outs = () if out is None else arguments.places(out, routine.method.places)
        backend_of = BACKENDS.get(type(values[0]))
        if not (answer := backend_of and routine.run(backend_of(values[0]), self.numbers, values, outs)):
            for value in values + outs:
                if adapter := _adapter_of(value.__class__):
                    return adapter(self, routine, values, outs)
            backend, inputs, places = arguments.gather(routine.method, values, outs)
            answer = routine.run(backend, self.numbers, inputs, places)
        results, way = answer  # type: ignore[misc]
        if way:
            return outs[0] if outs else results[0], Pullback(
                self, way.routine, tuple(results[1:]), way.nbytes
            )
        for k, place in enumerate(outs) if outs else ():
            results[k] = results[k] if place is None else place
        return answer_of(routine, results)


def answer_of(routine: Routine, results: Sequence[Array]) -> Any:
    """A method's results, as its caller expects them."""
    if len(results) == 1:
        return results[0]
    return tuple(results[::-1] if routine.method.name == "value_and_grad" else results)


class Pullback:
    """Call it with dy for one gradient per input. It can be called again."""

    __slots__ = ("__weakref__", "_kept", "_routine", "_task", "nbytes")

    nbytes: int
    """The bytes that it holds beyond the op's inputs."""

    def __init__(self, task: Task, routine: Routine, kept: tuple[Array, ...], nbytes: int) -> None:
        self._task, self._routine, self._kept, self.nbytes = task, routine, kept, nbytes

    def __call__(self, dy: Array, *, out: Any = None) -> Any:
        return self._task.run(self._routine, (*self._kept, dy), out)

    def __repr__(self) -> str:
        return f"<pullback holding {self.nbytes} bytes>"
