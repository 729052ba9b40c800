"""A call on tensors: straight to the kernels if they are plain, and otherwise through the dispatcher."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuact.interop.torch import arguments, autograd, direct, layouts, operators
from gpuact.interop.torch.tasks import derived
from gpuact.ops.dense import Dense
from gpuact.runtime.routine import Routine, WayBack
from gpuact.runtime.task import Pullback, Task, answer_of


def apply(task: Task, routine: Routine, values: tuple[Any, ...], outs: tuple[Any, ...]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(apply)(task, routine, values, outs)
    inputs, is_plain = values, direct.are_plain(values + outs)
    if not is_plain:
        inputs = arguments.gather(routine, values, outs)
        is_plain = direct.are_plain(inputs + outs)
    return on_tensors(task, routine, inputs, outs, is_plain)


def on_tensors(
    task: Task, routine: Routine, inputs: tuple[Any, ...], outs: tuple[Any, ...], is_plain: bool
) -> Any:
    is_forward = routine.method.name == "forward"
    is_recorded = autograd.needs_gradient(inputs + outs)
    if outs and is_recorded and not (is_forward and any(outs[0] is x for x in inputs)):
        raise RuntimeError("out= cannot join autograd, and a tensor here requires grad; use torch.no_grad()")
    if is_forward and type(task.rule) is Dense:
        return _dense(task, routine, inputs, outs, is_recorded)
    if is_plain and is_recorded and is_forward and (not outs or autograd.can_overwrite(task, inputs, *outs)):
        return autograd.record(task, inputs, in_place=bool(outs))
    if is_plain and not (outs and is_recorded):
        results, way = _directly(task, routine, inputs, outs, is_recorded)
    else:
        results, way = _through_dispatcher(task, routine, inputs, outs, is_recorded)
    kept = results[1:]
    for k, out in enumerate(outs):
        results[k] = results[k] if out is None else out
    if way:
        return results[0], Pullback(task, way.routine, tuple(kept), way.nbytes)
    return answer_of(routine, results)


def _directly(
    task: Task, routine: Routine, inputs: tuple[Any, ...], outs: tuple[Any, ...], is_recorded: bool
) -> tuple[list[Any], WayBack | None]:
    if is_recorded:
        with torch.no_grad():
            results, way = direct.run(task, routine, inputs)
        return autograd.tied(results, inputs), way
    places = operators.present(outs)
    if places and not torch.is_inference_mode_enabled() and any(out.is_inference() for out in places):
        raise RuntimeError("an inference tensor cannot be written outside inference mode; clone it")
    answer = direct.run(task, routine, inputs, outs)
    if places:
        torch._C._increment_version(places)
    return answer


def _through_dispatcher(
    task: Task, routine: Routine, inputs: Sequence[Any], outs: tuple[Any, ...], is_recorded: bool
) -> tuple[list[Any], WayBack | None]:
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module("gpuact.interop.torch.sharding")
    if outs and routine.method.name == "vjp":
        inputs = [x if x is None else x.clone() for x in inputs]  # `out` may overlap what is kept
    elif outs and is_recorded:
        inputs = [x.clone() if x is outs[0] else x for x in inputs]
    results, way = operators.call(task, routine, inputs)
    arguments.write(results, outs)
    return results, way


def _dense(
    task: Task, routine: Routine, inputs: tuple[Any, ...], outs: tuple[Any, ...], is_recorded: bool
) -> Tensor:
    """With torch's own matmul, which also sees to sharding and skips the gradients that nobody needs."""
    if outs and is_recorded:
        y = _dense(task, routine, tuple(x.clone() if x is outs[0] else x for x in inputs), (), is_recorded)
        arguments.write([y], outs)
        return outs[0]
    x, w, b = arguments.gather(routine, inputs, outs)
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, w = _autocast(x, dtype), _autocast(w, dtype)
        b = b if b is None or b.dtype is torch.float32 else _autocast(b, dtype)
    routine.method.result(layouts.views_of((x, w, b)))
    epilogue = derived(task, "after matmul", b is not None)
    return apply(epilogue, epilogue.routines["forward"], (x @ w,) if b is None else (x @ w, b), outs)


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype is not torch.float64 else x
