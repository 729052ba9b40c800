"""Joins the forward call to autograd: directly for plain tensors, and in the dispatcher for all others.

The functions here act on one level of `torch.func`, as PyTorch's own derivative formulas do. That also spares
them the wrapper around `torch.autograd.Function.apply`, which costs as much as a small kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C._autograd import CreationMeta
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from gpuact.interop.torch import derivatives, direct, layouts, operators
from gpuact.interop.torch.text import task_of
from gpuact.ops.elementwise import Elementwise
from gpuact.ops.softmax import Softmax
from gpuact.runtime.program import Layout
from gpuact.runtime.routine import Routine
from gpuact.runtime.rule import RESULT, Kept
from gpuact.runtime.task import Task

_Record = tuple[Task, Routine, Sequence[Kept]]
"""The task, the routine that is its way back, and where each saved tensor came from."""


class _Function(_SingleLevelFunction):
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class GpuactOp(_Function):
    """Records a result that has been worked out already. The last argument is for `attach` to fill."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        context.way, y, kept = arguments[-1]
        context.save_for_backward(*kept)
        if y is arguments[0]:
            context.mark_dirty(y)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(GpuactOp.backward)(context, dy)
        wanted = context.needs_input_grad
        gradients = () if dy is None else _gradients(context.way, context.saved_tensors, dy, wanted)
        # The inputs that have a gradient come before those that have none.
        return *gradients, *[None] * (len(wanted) - len(gradients))


def _gradients(
    way: _Record, saved: tuple[Any, ...], dy: Tensor, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    task, routine, sources = way
    if not torch.is_grad_enabled():
        arguments = (*saved[: len(routine.method.keeps or task.rule.inputs)], dy)
        if routine.flat_recipe and (quick := task.shortcut("backward", Tensor)(arguments, None)) is not None:
            return quick if type(quick) is tuple else (quick,)
        if direct.are_plain(arguments):
            return direct.run(task, routine, arguments)[0]
        if _suit_kernels(arguments):
            return operators.call(task, routine, arguments)[0]
    if known := {k: x for k, x in zip(sources, saved, strict=True) if not isinstance(k, Layout)}:
        return derivatives.gradients(task, known, dy, wanted)
    return derivatives.gradients_from_masks(task, routine, saved, dy)


def keeps_inputs(task: Task) -> bool:
    """Whether the way back is simply the `backward` method, whatever the layouts."""
    return isinstance(task.rule, Elementwise) and not task.rule.formula.masks


def can_overwrite(task: Task, inputs: tuple[Any, ...], x: Any) -> bool:
    """Whether no copy of x is needed, and autograd, which would object only after the write, allows it."""
    if x is not inputs[0] or keeps_inputs(task) or not isinstance(task.rule, (Elementwise, Softmax)):
        return False
    base = x if x._base is None else x._base
    if x.is_inference() or (base.is_leaf and base.requires_grad):
        return False
    return base is x or torch._C._autograd._get_creation_meta(x) == CreationMeta.DEFAULT


def record(task: Task, inputs: tuple[Any, ...], in_place: bool = False) -> Tensor:
    """The forward call on plain tensors. `in_place` has it overwrite the first."""
    if keeps_inputs(task):
        (y,), _ = direct.run(task, task.routines["forward"], inputs)
        return attach(task, task.routines["backward"], inputs, y, inputs)
    (y, *kept), way = direct.run(task, task.routines["vjp"], inputs, inputs[:in_place])
    return attach(task, way.routine, inputs, y, kept)  # type: ignore[union-attr]


def attach(
    task: Task,
    routine: Routine,
    inputs: Sequence[Any],
    y: Tensor,
    kept: Sequence[Any],
    function: Any = GpuactOp,
) -> Tensor:
    """Make y the result of these inputs. `routine` is the way back, and takes `kept`."""
    sources = routine.method.keeps or range(len(inputs))
    if not task.rule.inputs[-1].has_gradient:  # higher derivatives need such inputs too
        further = [k for k, spec in enumerate(task.rule.inputs) if not spec.has_gradient and k not in sources]
        sources, kept = (*sources, *further), (*kept, *(inputs[k] for k in further))
    return function.apply(*inputs, ((task, routine, sources), y, kept))


class GpuactOperator(GpuactOp):
    """Inside the dispatcher, where inputs may have tangents."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        y = GpuactOp.forward(context, *arguments)
        context.set_materialize_grads(False)
        context.save_for_forward(*arguments[:-1], y)
        return y

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Tensor:
        # Outer levels of torch.func must go on differentiating, and this one must not.
        with forward_ad._set_fwd_grad_enabled(True):
            *inputs, y = (x if x is None else forward_ad.unpack_dual(x).primal for x in context.saved_tensors)
            return derivatives.tangent(context.way[0], dict(enumerate(inputs)) | {RESULT: y}, tangents[:-1])


class Underivable(_Function):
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
        is_traced = isinstance(x, (FakeTensor, FunctionalTensor))
        is_wrapper = torch._C._dispatch_keys(x).has(DispatchKey.Python) and not is_traced
        if is_wrapper or torch._C._functorch.is_legacy_batchedtensor(x):
            return False
    return True


def _differentiable(operator: Any, text: str, tensors: list[Tensor], *outline: str) -> Any:
    """The autograd kernel of `FORWARD`, and of `VJP`, which also has an outline."""
    if not _is_differentiated(tensors):
        with torch._C._AutoDispatchBelowAutograd():
            return operator(text, tensors, *outline)
    task, sizes = task_of(text), [size for x in tensors for size in x.shape]
    inputs = operators.padded(task.rule.inputs, tensors)
    views = operators.outlined(outline[0], sizes) if outline else layouts.views_of(inputs)
    routine = operators.way_back(task.rule, views, tensors[0].device).routine
    keeps = routine.method.keeps
    with torch._C._AutoDispatchBelowAutograd():
        if outline or (any(isinstance(item, Layout) for item in keeps) and _suit_kernels(inputs)):
            y, *further = operators.VJP(text, tensors, operators.outline_of(views))
        else:
            y, further = operators.FORWARD(text, tensors), []
    if further or RESULT in keeps:
        kept = operators.kept(keeps, inputs, y, further)
    else:
        routine, kept = task.routines["backward"], list(inputs)
    with enable_single_level_autograd_function():
        y = attach(task, routine, inputs, y, kept, GpuactOperator)
    return [y, *further] if outline else y


def _underivable(operator: Any, text: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        results = operator(text, tensors, *rest)
    return tied(results, tensors) if _is_differentiated(tensors) else results


for _operator in (operators.FORWARD, operators.VJP):
    operators.LIBRARY.impl(_operator, functools.partial(_differentiable, _operator), "Autograd")
for _operator in (operators.PULLBACK, operators.METHOD):
    operators.LIBRARY.impl(_operator, functools.partial(_underivable, _operator), "Autograd")
