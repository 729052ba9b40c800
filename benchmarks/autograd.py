"""gpuact and PyTorch's own ops as a model calls them: on tensors, recorded by autograd."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

import gpuact
from benchmarks.cells import Cell, Contender, Entrant
from benchmarks.data import operands
from benchmarks.ops import OPS, gpuact_op
from benchmarks.peers import TORCH, compile_in_torch
from benchmarks.vocabulary import Array, Kernel


def _record(function: Kernel, cell: Cell) -> Contender:
    *inputs, dy = operands(cell, "torch")
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    leaves = [x for x in inputs if x.requires_grad]

    def train() -> tuple[Array, ...]:
        y = function(*inputs)
        return y, torch.autograd.grad(y, leaves, dy)

    return Contender(partial(function, *inputs) if cell.direction == "forward" else train)


def _pytorchs_op(name: str) -> Kernel:
    return getattr(OPS[name], "trainable", None) or OPS[name].kernels(TORCH).forward


def ours(cell: Cell, package: ModuleType = gpuact) -> Contender:
    return _record(gpuact_op(cell.op, package), cell)


def theirs(cell: Cell) -> Contender:
    return _record(_pytorchs_op(cell.op), cell)


def ours_compiled(cell: Cell) -> Contender:
    return _record(compile_in_torch(gpuact_op(cell.op)), cell)


def theirs_compiled(cell: Cell) -> Contender:
    return _record(compile_in_torch(_pytorchs_op(cell.op)), cell)


def in_place(function: Callable[[Array], Array]) -> Entrant:
    """A leaf cannot be overwritten, so each call gets a copy of one, made off the clock."""

    def entrant(cell: Cell) -> Contender:
        x, dy = operands(cell, "torch")
        leaf, fresh = x.detach().requires_grad_(), []

        def call() -> Array:
            y = function(fresh.pop())
            return y if cell.direction == "forward" else (y, torch.autograd.grad(y, leaf, dy))

        def restore() -> None:
            fresh[:] = [leaf.clone()]

        restore()
        return Contender(call, restore=restore)

    return entrant
