"""From a recipe and the views of its operands to launches: what the two backends' planners share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .graph.values import REAL, Builder, trace
from .specs import Dtype, Recipe
from .views import Shape, View, integer, memory_order

Launch = Callable[[np.ndarray, Sequence[Any]], None]
"""Runs one loop, given the run-time numbers and the call's buffers as the backend presents them.

On a GPU it gives the call that would, for a script to make.
"""

Allocate = Callable[[Dtype, Shape, Sequence[int]], View]
"""A packed scratch array of that shape, with its axes in that order from the innermost."""

COPY = Recipe(trace(lambda x: [x], [REAL]))


def filling(value: float) -> Recipe:
    return Recipe(Builder().graph(value))


class Axis(NamedTuple):
    length: int
    strides: Shape
    """By operand."""


class Planner(abc.ABC):
    """Turns work into launches. A subclass knows its backend's kernels."""

    def __init__(self, allocate: Allocate, launch: Callable[[Launch], None]) -> None:
        self.allocate, self.launch = allocate, launch

    def add(
        self,
        recipe: Recipe,
        shape: Shape,
        inputs: Sequence[View],
        outputs: Sequence[View],
        axis: int | None = None,
    ) -> None:
        """Plan `recipe` over `shape`, with its row program along `axis`.

        Where an operand has length 1, an input is broadcast and an output is reduced.
        """
        used = recipe.inputs
        inputs = [(view if k in used else integer(0)).over(len(shape)) for k, view in enumerate(inputs)]
        outputs = [view.over(len(shape)) for view in outputs]
        if 0 in shape:
            for total in outputs:
                if total.size:
                    self.add(filling(0.0), total.shape, [], [total])
        elif recipe.rows is not None:
            assert axis is not None
            self.add_rows(recipe, shape, inputs, outputs, axis)
        else:
            self.add_map(recipe, shape, inputs, outputs)

    @abc.abstractmethod
    def add_map(self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View]) -> None: ...

    @abc.abstractmethod
    def add_rows(
        self, recipe: Recipe, shape: Shape, inputs: list[View], outputs: list[View], axis: int
    ) -> None: ...


def loop_order(shape: Shape, views: Sequence[View]) -> Shape:
    """The memory order of the first operand that spans the loop."""
    lead = next((view for view in views if view.shape == shape), views[0])
    return memory_order(shape, lead.strides)


def merged_axes(shape: Shape, views: Sequence[View], order: Sequence[int]) -> list[Axis]:
    """The axes in `order`, with neighbours joined wherever every operand allows it."""
    axes: list[Axis] = []
    for axis in order:
        if shape[axis] == 1:
            continue
        strides = tuple([view.strides[axis] for view in views])
        if axes and strides == tuple([axes[-1].length * stride for stride in axes[-1].strides]):
            axes[-1] = Axis(axes[-1].length * shape[axis], axes[-1].strides)
        else:
            axes.append(Axis(shape[axis], strides))
    return axes
