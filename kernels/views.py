"""Where an operand lies, in terms that hold for every call with the same layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .specs import INDEX, LONG_INDEX, Dtype

Shape = tuple[int, ...]


class View(NamedTuple):
    """A strided array in one of a call's buffers."""

    dtype: Dtype
    shape: Shape
    strides: Shape
    slot: Any = None
    """The number of its buffer. With None, addresses count from 0."""
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        return memory_order(self.shape, self.strides)

    @property
    def is_in_c_order(self) -> bool:
        """Whether it is packed, with its last axis innermost."""
        packed = dense_strides(self.shape, c_order(self.ndim), self.dtype.itemsize)
        axes = zip(self.shape, self.strides, packed, strict=True)
        return not self.size or all(n == 1 or stride == wanted for n, stride, wanted in axes)

    def over(self, ndim: int) -> View:
        """With leading axes added up to `ndim`, and no stride along any axis of length 1."""
        strides = tuple([0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)])
        extra = ndim - self.ndim
        return self._replace(shape=(1,) * extra + self.shape, strides=(0,) * extra + strides)

    def with_axis(self, axis: int) -> View:
        """With a new axis of length 1 there."""
        shape, strides = self.shape, self.strides
        return self._replace(
            shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
        )

    def along(self, axis: int, ndim: int) -> View:
        """A vector, laid along that one of `ndim` axes."""
        (length,), (stride,) = self.shape, self.strides
        return self._replace(
            shape=replaced((1,) * ndim, axis, length), strides=replaced((0,) * ndim, axis, stride)
        )

    def sliced(self, axis: int, start: int, length: int) -> View:
        return self._replace(
            shape=replaced(self.shape, axis, length), offset=self.offset + start * self.strides[axis]
        )


def index(length: int, start: int = 0) -> View:
    """The integers from `start` up, as a vector."""
    return View(INDEX if abs(start) + length < 2**31 else LONG_INDEX, (length,), (1,), offset=start)


def integer(n: int) -> View:
    return View(INDEX if abs(n) < 2**31 else LONG_INDEX, (), (), offset=n)


def address_of(view: View) -> View:
    """Where `view` starts, as an integer."""
    return View(LONG_INDEX, (), (), view.slot, view.offset)


def replaced(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def c_order(ndim: int) -> Shape:
    return tuple(range(ndim))[::-1]


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """Axes from innermost to outermost. Those that take no steps keep their place in C order."""
    backwards = c_order(len(shape))
    stepping = [axis for axis in backwards if shape[axis] > 1 and strides[axis]]
    ranked = iter(sorted(stepping, key=lambda axis: abs(strides[axis])))
    return tuple(next(ranked) if axis in stepping else axis for axis in backwards)


def dense_strides(shape: Shape, order: Sequence[int], itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in order:
        strides[axis], itemsize = itemsize, itemsize * max(shape[axis], 1)
    return tuple(strides)
