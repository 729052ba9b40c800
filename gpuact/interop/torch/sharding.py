"""DTensors: an elementwise op runs on each rank's own shard. Importing this imports `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from gpuact.interop.torch import layouts, operators
from gpuact.interop.torch.operands import operands_of
from gpuact.interop.torch.tasks import derived
from gpuact.interop.torch.text import task_of, text_of
from gpuact.ops.elementwise import Elementwise


def sharded(cls: type, operator: Any, types: Any, arguments: tuple[Any, ...], keywords: Any) -> DTensor:
    text, inputs = arguments
    task, views = task_of(text), layouts.views_of(inputs)
    if not isinstance(task.rule, Elementwise):
        raise TypeError(
            f"{task.name} is not elementwise, so it takes no DTensor; use to_local() or full_tensor()"
        )
    result = task.routines["forward"].method.result(views)
    mesh = next(x.device_mesh for x in inputs if isinstance(x, DTensor))
    for spec, x in zip(task.rule.inputs, inputs, strict=True):
        if x.device_mesh != mesh if isinstance(x, DTensor) else x.ndim:
            raise TypeError(
                f"{spec.name} is not a DTensor on {mesh}, as another input is; distribute it there"
            )
    inputs = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, run_check=False) for x in inputs]
    operands = operands_of(task.rule, views, inputs)
    placements = [_of_result(operands, result.shape, k) for k in range(mesh.ndim)]
    shards = [
        x.redistribute(mesh, [_of_operand(x, result.shape, p) for p in placements]).to_local()
        for x in operands
    ]
    local = operators.FORWARD(text_of(derived(task, "over operands")), shards)
    # The whole has to claim the order of axes that the shard has.
    whole = result._replace(order=layouts.view_of(local).order)
    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(result.shape), stride=layouts.strides_of(whole)
    )


def _of_result(operands: list[DTensor], shape: tuple[int, ...], mesh_axis: int) -> Placement:
    """As the first operand that is sharded there. Partial sums have to be completed first."""
    candidates = (_of_operand(x, shape, x.placements[mesh_axis]) for x in operands)
    return next((placement for placement in candidates if isinstance(placement, Shard)), Replicate())


def _of_operand(x: DTensor, shape: tuple[int, ...], placement: Placement) -> Placement:
    return (
        placement
        if isinstance(placement, Shard) and x.shape[placement.dim] == shape[placement.dim]
        else Replicate()
    )


torch.library.register_torch_dispatch(operators.FORWARD, DTensor, sharded, lib=operators.LIBRARY)
