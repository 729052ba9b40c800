"""Runs a recipe on arrays that have been checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuact.backend import Array, Backend
from gpuact.kernels.cpu import entry as cpu_entry
from gpuact.kernels.cpu import launch as cpu_launch
from gpuact.kernels.math import forms
from gpuact.kernels.plan import Launch, Shape, dense_strides, memory_order, plan
from gpuact.kernels.spec import BIT, FLOATS, Recipe, compute_type

_WORD = np.dtype(np.int32)

Launched = tuple[Launch, np.ndarray, tuple[Array, ...]]


class Memo(dict[Any, Any]):
    """A dict that works out what it lacks. A hit runs no Python code."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __missing__(self, key: Any) -> Any:
        self[key] = value = self._make(key)
        return value


class Task:
    """A recipe with the values of its run-time parameters."""

    def __init__(self, recipe: Recipe, numbers: Sequence[float] = ()) -> None:
        self.recipe, self.numbers = recipe, np.array(numbers, np.float64)

    def shortcuts(self, inputs: int) -> Memo:
        """By dtype, a function that runs on plain inputs and one output, and declines all others."""

        def make(dtype: np.dtype) -> Callable[[tuple[Array, ...]], int]:
            if dtype not in FLOATS:
                return lambda arrays: cpu_entry.DECLINED
            return functools.partial(
                cpu_entry.entry(), cpu_launch.plain_job(self.recipe, dtype, inputs), self.numbers
            )

        return Memo(make)


class Mask(NamedTuple):
    """One bit for each element of an array. Strides count bits."""

    words: Array
    shape: Shape
    strides: Shape
    dtype: np.dtype = BIT

    @classmethod
    def like(cls, backend: Backend, array: Array) -> Mask:
        strides = dense_strides(array.shape, memory_order(array.shape, array.strides), 1)
        return cls(backend.allocator((-(-array.size // 32),), _WORD)(), array.shape, strides)


def run(
    backend: Backend, task: Task, inputs: Sequence[Array], outputs: Sequence[Array], axis: int | None = None
) -> list[Launched] | None:
    """Fill `outputs` over the first input's shape: see `plan`. Any overlap must be element for element.

    Return the launches that did it, unless they were too many to keep.
    """
    if 0 in inputs[0].shape:
        for total in outputs:
            if 0 not in total.shape:
                run(backend, COPY, [backend.library.zeros(total.shape, compute_type(total.dtype))], [total])
        return []
    arrays, layouts = [], []
    for operand in (*inputs, *outputs):
        arrays.append(operand.words if type(operand) is Mask else operand)
        layouts.append((operand.dtype, operand.shape, operand.strides))
    passes, scratch = plan(backend.launcher(arrays), task.recipe, len(inputs), axis, *layouts)
    if scratch and axis is not None and (slabs := _slabs(backend, outputs[0], axis)):
        for slab in slabs:
            run(backend, task, [x[slab] for x in inputs], [y[slab] for y in outputs], axis)
        return None
    for size, dtype in scratch:
        arrays.append(backend.allocator((size,), dtype)())
    launched = [(launch, task.numbers, pick(arrays)) for launch, pick in passes]
    for launch, numbers, picked in launched:
        launch(numbers, picked)
    return launched


def _slabs(backend: Backend, array: Array, axis: int) -> list[tuple[slice, ...]]:
    """Pieces with few enough rows that a total for each row takes little memory; none if it is so already."""
    rows = array.size // array.shape[axis]
    if rows <= backend.most_rows:
        return []
    others = [k for k in memory_order(array.shape, array.strides) if k != axis and array.shape[k] > 1]
    length = array.shape[others[-1]]
    step = max(1, length * backend.most_rows // rows)
    return [(slice(None),) * others[-1] + (slice(start, start + step),) for start in range(0, length, step)]


COPY = Task(Recipe(forms.copy))


def copy(backend: Backend, array: Array, dtype: np.dtype | None = None) -> Array:
    """A packed copy in native byte order. `dtype` may be another that has the same type of computation."""
    result = backend.allocator(array.shape, dtype or np.dtype(array.dtype.type), array.strides)()
    run(backend, COPY, [array], [result])
    return result
