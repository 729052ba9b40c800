"""`torch.vmap`: one call on the whole batch, where the rule allows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuact.interop.torch import layouts, operators
from gpuact.interop.torch.operands import operands_of
from gpuact.interop.torch.tasks import derived
from gpuact.interop.torch.text import task_of, text_of
from gpuact.ops.elementwise import Elementwise
from gpuact.ops.softmax import LogSumExp, Softmax


def batched(info: Any, axes: Sequence[Any], text: str, tensors: list[Tensor]) -> tuple[Tensor, int]:
    task, size, is_batched = task_of(text), info.batch_size, [axis is not None for axis in axes[1]]
    inputs = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1], strict=True)]
    views = [
        view._replace(shape=view.shape[skipped:], strides=view.strides[skipped:])
        for view, skipped in zip(layouts.views_of(inputs), is_batched, strict=True)
    ]
    result = task.routines["forward"].method.result(operators.padded(task.rule.inputs, views))
    if isinstance(task.rule, Elementwise):
        return operators.FORWARD(
            text_of(derived(task, "over operands")), operands_of(task.rule, views, inputs)
        ), 0
    inputs = [
        x if has_batch else x.expand(size, *x.shape) for x, has_batch in zip(inputs, is_batched, strict=True)
    ]
    if isinstance(task.rule, (Softmax, LogSumExp)):
        aligned = [
            x.reshape(size, *view.over(views[0].ndim).shape) for x, view in zip(inputs, views, strict=True)
        ]
        return operators.FORWARD(text_of(derived(task, "batched")), aligned), 0
    samples = [operators.FORWARD(text, [x[k] for x in inputs]) for k in range(size)]
    return torch.stack(samples) if size else layouts.empty(result, inputs[0]).expand(0, *result.shape), 0


torch.library.register_vmap(operators.FORWARD, batched, lib=operators.LIBRARY)
