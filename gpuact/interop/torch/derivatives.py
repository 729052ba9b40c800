"""Backward and forward-mode derivatives as differentiable calls, which gives every higher order too.

A first derivative in reverse mode needs none of this: it is one kernel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuact.interop.torch import layouts, operators, rows
from gpuact.interop.torch.operands import gradients_of, operands_of
from gpuact.interop.torch.tasks import derived
from gpuact.interop.torch.text import text_of
from gpuact.ops.elementwise import Elementwise
from gpuact.runtime.routine import Routine
from gpuact.runtime.task import Task

Known = Mapping[int, Any]
"""Inputs by their positions, and the result as `RESULT`."""


def gradients(task: Task, known: Known, dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """For the inputs that have one."""
    if not isinstance(rule := task.rule, Elementwise):
        return [rows.jacobian(task, known).transposed_times(dy)]
    inputs = [known[k] for k in range(len(rule.inputs))]
    views = layouts.views_of(inputs)
    operands = operands_of(rule, views, inputs)
    terms = [
        _term(task, k, operands, dy) if wanted[view.slot] else None
        for k, view in enumerate(rule.operands(*views)[1])
    ]
    return gradients_of(rule, views, terms)


def gradients_from_masks(
    task: Task, pullback: Routine, masks: Sequence[Tensor], dy: Tensor
) -> list[Tensor | None]:
    """Where masks are all that was kept, the slope is a constant."""
    views = pullback.method.originals
    ones = masks[0].new_ones((), dtype=dy.dtype).expand(views[0].shape)
    slope = operators.call(task, pullback, (*masks, ones))[0][0]
    assert isinstance(task.rule, Elementwise)
    return gradients_of(task.rule, views, [torch.where(slope == 0, 0, slope * dy)] * len(views))


def tangent(task: Task, known: Known, tangents: Sequence[Tensor | None]) -> Tensor:
    """The result's, from the inputs'."""
    if not isinstance(rule := task.rule, Elementwise):
        return rows.jacobian(task, known).times(tangents[0])
    inputs = [known[k] for k in range(len(rule.inputs))]
    views = layouts.views_of(inputs)
    operands, factors = (operands_of(rule, views, tensors) for tensors in (inputs, tangents))
    terms = (_term(task, k, operands, factor) for k, factor in enumerate(factors) if factor is not None)
    return functools.reduce(operator.add, terms)


def _term(task: Task, wrt: int, operands: Sequence[Tensor], factor: Tensor) -> Tensor:
    # The batches of `is_grads_batched` cannot enter an operator that takes a list.
    if torch._C._functorch.is_legacy_batchedtensor(factor):
        return (_term(task, wrt, operands, operands[0].new_ones(())) * factor).to(operands[0].dtype)
    return operators.FORWARD(text_of(derived(task, "term", wrt)), [*operands, factor])
