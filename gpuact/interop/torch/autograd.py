"""Joins the forward call to autograd: directly for plain tensors, and in the dispatcher for all others.

The functions here act on one level of `torch.func`, as PyTorch's own derivative formulas do. That also spares
them the wrapper around `torch.autograd.Function.apply`, which costs as much as a small kernel.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from gpuact.interop.torch import derivatives, direct, layouts, operators
from gpuact.interop.torch.text import task_of
from gpuact.ops.elementwise import Elementwise
from gpuact.runtime.program import Layout
from gpuact.runtime.routine import Routine
from gpuact.runtime.rule import RESULT
from gpuact.runtime.task import Task


class _Recorded(_SingleLevelFunction):
    """The inputs come first among the arguments. A subclass's `forward` calls `_keep`."""

    @staticmethod
    def backward(context: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_Recorded.backward)(context, dy)
        task, routine, saved, wanted = (
            context.task,
            context.routine,
            context.saved_tensors,
            context.needs_input_grad,
        )
        arguments = (*saved[: len(routine.method.inputs) - 1], dy)
        if dy is None:
            gradients = []
        elif not torch.is_grad_enabled() and direct.are_plain(arguments):
            gradients = direct.run(task, routine, arguments)[0]
        elif not torch.is_grad_enabled() and _suit_kernels(arguments):
            gradients = operators.call(task, routine, arguments)[0]
        elif known := {
            k: x for k, x in zip(context.sources, saved, strict=True) if not isinstance(k, Layout)
        }:
            gradients = derivatives.gradients(task, known, dy, wanted)
        else:
            gradients = derivatives.gradients_from_masks(task, routine, saved, dy)
        # The inputs that have a gradient come before those that have none.
        return *gradients, *[None] * (len(wanted) - len(gradients))


def _keep(context: Any, task: Task, routine: Routine, inputs: Sequence[Any], kept: Sequence[Any]) -> None:
    """`routine` is the way back, and takes `kept`. Higher derivatives also need the inputs that have none."""
    sources = routine.method.keeps if routine.method.name == "pullback" else range(len(inputs))
    if not task.rule.inputs[-1].has_gradient:
        further = [k for k, spec in enumerate(task.rule.inputs) if not spec.has_gradient and k not in sources]
        sources, kept = (*sources, *further), (*kept, *(inputs[k] for k in further))
    context.task, context.routine, context.sources = task, routine, sources
    context.set_materialize_grads(False)
    context.save_for_backward(*kept)


class GpuactOp(_Recorded):
    """On plain tensors. With `in_place`, the result overwrites the first input."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        inputs, (task, in_place) = arguments[:-1], arguments[-1]
        if isinstance(task.rule, Elementwise) and not task.rule.formula.masks:
            (y,), _ = direct.run(task, task.routines["forward"], inputs)
            _keep(context, task, task.routines["backward"], inputs, inputs)
            return y
        (y, *kept), way = direct.run(task, task.routines["vjp"], inputs, inputs[:in_place])
        if in_place:
            context.mark_dirty(y)
        _keep(context, task, way.routine, inputs, kept)  # type: ignore[union-attr]
        return y


class GpuactOperator(_Recorded):
    """Inside the dispatcher. `further` is filled with what the `vjp` operator gives beside its result."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        inputs, (task, modes, is_vjp, further) = arguments[:-1], arguments[-1]
        pullback = operators.way_back(task.rule, layouts.views_of(inputs), inputs[0].device).routine
        keeps = pullback.method.keeps
        with _below_autograd(modes):
            if is_vjp or (any(isinstance(item, Layout) for item in keeps) and _suit_kernels(inputs)):
                (y, *kept), _ = operators.call(task, task.routines["vjp"], inputs)
                further += [x for x, item in zip(kept, keeps, strict=True) if isinstance(item, Layout)]
            else:
                (y,), _ = operators.call(task, task.routines["forward"], inputs)
                if RESULT in keeps:
                    kept = [y if item == RESULT else inputs[item] for item in keeps]
                else:
                    pullback, kept = task.routines["backward"], inputs
        _keep(context, task, pullback, inputs, kept)
        context.save_for_forward(*inputs, y)
        return y

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Tensor:
        # Outer levels of torch.func must go on differentiating, and this one must not.
        with forward_ad._set_fwd_grad_enabled(True):
            *inputs, y = (x if x is None else forward_ad.unpack_dual(x).primal for x in context.saved_tensors)
            return derivatives.tangent(context.task, dict(enumerate(inputs)) | {RESULT: y}, tangents[:-1])


class Underivable(_SingleLevelFunction):
    """Ties a result to what it depends on, so that differentiating it fails instead of giving zero."""

    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "the results of backward, vjp and value_and_grad cannot be differentiated; call the op itself"
        )

    jvp = backward


def tied(results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """The results of an explicit method, with each new one made `Underivable`."""
    with enable_single_level_autograd_function():
        return [
            Underivable.apply(x, *inputs)
            if x is not None and x.is_floating_point() and all(x is not given for given in inputs)
            else x
            for x in results
        ]


def needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _is_differentiated(tensors: Sequence[Tensor]) -> bool:
    return needs_gradient(tensors) or _have_tangents(tensors)


def _have_tangents(tensors: Sequence[Tensor]) -> bool:
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors if x.is_floating_point())


def _suit_kernels(values: Sequence[Any]) -> bool:
    """Whether operators that have no derivative, batching or sharding rule can take them."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for x in operators.present(values):
        is_wrapper = torch._C._dispatch_keys(x).has(DispatchKey.Python) and not isinstance(
            x, (FakeTensor, FunctionalTensor)
        )
        if is_wrapper or torch._C._functorch.is_legacy_batchedtensor(x):
            return False
    return True


@contextlib.contextmanager
def _below_autograd(modes: tuple[bool, bool]) -> Iterator[None]:
    """Differentiation is off inside a function's `forward`, but outer levels of torch.func need it."""
    reverse, forward = modes
    with (
        torch._C._AutoDispatchBelowAutograd(),
        torch.set_grad_enabled(reverse),
        forward_ad._set_fwd_grad_enabled(forward),
    ):
        yield


def _differentiable(operator: Any, text: str, tensors: list[Tensor], *rest: Any) -> Any:
    if not _is_differentiated(tensors):
        with torch._C._AutoDispatchBelowAutograd():
            return operator(text, tensors, *rest)
    task, further, is_vjp = task_of(text), [], operator is operators.VJP
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    with enable_single_level_autograd_function():
        y = GpuactOperator.apply(*operators.padded(task.rule.inputs, tensors), (task, modes, is_vjp, further))
    return [y, *further] if is_vjp else y


def _underivable(operator: Any, text: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        results = operator(text, tensors, *rest)
    return tied(results, tensors) if _is_differentiated(tensors) else results


for _operator in (operators.FORWARD, operators.VJP):
    operators.LIBRARY.impl(_operator, functools.partial(_differentiable, _operator), "Autograd")
for _operator in (operators.PULLBACK, operators.METHOD):
    operators.LIBRARY.impl(_operator, functools.partial(_underivable, _operator), "Autograd")
