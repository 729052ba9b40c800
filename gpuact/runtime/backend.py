"""What a call needs from a kind of array and the place where it lives."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpuact.kernels.plan import Allocate, Launch, Planner
from gpuact.kernels.specs import Recipe
from gpuact.kernels.views import Shape, View

Array: TypeAlias = Any
"""One of a backend's arrays; at the public surface, anything that converts to one."""

BACKENDS: dict[type, Callable[[Array], Backend]] = {}
"""By the exact type of an array that needs no conversion."""


class Backend(abc.ABC):
    """The defaults suit a library that has NumPy's interface."""

    library: Any
    is_host = False
    strides_count_bytes = True

    @abc.abstractmethod
    def __str__(self) -> str:
        """Completes "x is ..."."""

    @abc.abstractmethod
    def key(self, arrays: Sequence[Array]) -> tuple[Any, ...] | None:
        """All that a plan may depend on; None unless each is None or an array of ours.

        On a GPU, that is None or (dtype, shape, strides, address) for each array, and then the stream.
        """

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    def buffers(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """The arrays, as launches on the host take them."""
        raise NotImplementedError

    @abc.abstractmethod
    def planner(
        self, allocate: Allocate, launch: Callable[[Launch], None], misalignments: Shape
    ) -> Planner: ...

    @abc.abstractmethod
    def matmul_type(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which the library multiplies matrices of `dtype`."""

    def view(self, array: Array, slot: int) -> View:
        return View(array.dtype, array.shape, array.strides, slot)

    def is_read_only(self, array: Array) -> bool:
        return False

    def as_current(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` so that what it allocates and launches lands here."""
        return function(*arguments)

    def upload(self, array: np.ndarray) -> Array:
        return self.as_current(self.library.asarray, array)

    def allocator(self, dtype: np.dtype, shape: Shape, order: Sequence[int]) -> Callable[[], Array]:
        """Makes packed arrays whose axes lie in that order, from the innermost."""
        outermost_first, empty = list(order)[::-1], self._empty_for(dtype, shape)
        stored = tuple(shape[axis] for axis in outermost_first)
        if outermost_first == sorted(outermost_first):
            return functools.partial(empty, stored, dtype)
        back = [outermost_first.index(axis) for axis in range(len(shape))]
        return functools.partial(_transposed, empty, stored, dtype, back)

    def _empty_for(self, dtype: np.dtype, shape: Shape) -> Callable[[Shape, np.dtype], Array]:
        return self.library.ndarray

    # On the host, contiguous arrays that are alike need no planning, whatever their size.

    def flat_size(self, arrays: Sequence[Array]) -> int:
        """The size of arrays of ours that have one shape and dtype, and suit a `flat` launch; otherwise 0."""
        return 0

    def flat(self, recipe: Recipe, dtype: np.dtype, inputs: int) -> Launch:
        """For the buffers of such arrays, followed by their size."""
        raise NotImplementedError

    def empty_like(self, array: Array) -> Array:
        raise NotImplementedError


def _transposed(empty: Callable[..., Array], shape: Shape, dtype: np.dtype, axes: Sequence[int]) -> Array:
    return empty(shape, dtype).transpose(*axes)
