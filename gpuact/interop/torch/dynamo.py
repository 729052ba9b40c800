"""Ops inside `torch.compile`. Dynamo reads the functions here, where an op is a constant known by a handle.

A call becomes one node. The later stages run it on fake tensors, and so record the operators that it uses.
"""

from __future__ import annotations

import pkgutil
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gpuact.interop.torch.tasks import COMPILED_OPS, Live
from gpuact.ops.compiling import run_while_compiling
from gpuact.ops.op import Op


def call(op: Op, method: str, inputs: tuple[Any, ...], out: Any, from_output: bool = False) -> Any:
    if method == "vjp" or not any(isinstance(x, torch.Tensor) for x in inputs):
        return _call_outside_the_graph(_handle(op), method, inputs, out, from_output)
    return _call(_handle(op), method, tuple([_fixed(x) for x in inputs]), out, from_output)


def make(function: str, /, *arguments: Any, **keywords: Any) -> Op:
    """The op that the function of this name gives."""
    keywords = {name: _constant(value) for name, value in keywords.items()}
    return getattr(COMPILED_OPS, _make(function, *[_constant(value) for value in arguments], **keywords))


def _handle(op: Op) -> str:
    id(op)  # has Dynamo check on every call that it is the same op
    return op.visit(_remember)


def _fixed(value: Any) -> Any:
    """With dynamic shapes, Dynamo would keep a number symbolic."""
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _constant(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and not value.ndim:
        value = value.item()  # Dynamo would make a tensor of it
    return {"handle": _handle(value)} if isinstance(value, Op) else _fixed(value)


def _remember(op: Op) -> str:
    setattr(COMPILED_OPS, handle := f"op_{id(op)}", op)
    return handle


@run_while_compiling
def _make(function: str, /, *arguments: Any, **keywords: Any) -> str:
    def given(value: Any) -> Any:
        return getattr(COMPILED_OPS, value["handle"]) if isinstance(value, dict) else value

    keywords = {name: given(value) for name, value in keywords.items()}
    return _remember(pkgutil.resolve_name(function)(*map(given, arguments), **keywords))


@torch.compiler.allow_in_graph
def _call(handle: str, method: str, inputs: tuple[Any, ...], out: Any, from_output: bool) -> Any:
    op = getattr(COMPILED_OPS, handle)
    task = op.task_from_output if from_output else op.task()
    if not (from_output or task.params is not None or torch.compiler.is_exporting()):
        task = Live(task, handle)
    return task.call(method, tuple(inputs), out)


_call_outside_the_graph = torch.compiler.disable(_call)
