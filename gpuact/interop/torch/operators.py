"""The operators that PyTorch's dispatcher knows, with their kernels for real and for fake tensors.

Each names its task by `text_of`. Their lists leave out what is None, since jit.trace could not record it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuact.interop.torch import direct, layouts
from gpuact.interop.torch.backend import Tensors
from gpuact.interop.torch.text import task_of, text_of
from gpuact.kernels.views import View
from gpuact.runtime import methods
from gpuact.runtime.program import Layout
from gpuact.runtime.routine import Routine, WayBack, pullback_routine, routines
from gpuact.runtime.rule import RESULT, Input, Kept, Rule
from gpuact.runtime.task import Task

LIBRARY = torch.library.Library("gpuact", "DEF")


def _define(name: str, schema: str) -> Any:
    LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    return getattr(torch.ops.gpuact, name).default


FORWARD = _define("forward", "(str task, Tensor[] inputs) -> Tensor")

VJP = _define("vjp", "(str task, Tensor[] inputs, str originals) -> Tensor[]")
"""The result, and the further arrays that the pullback needs. `originals` is as `outline_of` gives it."""

PULLBACK = _define("pullback", "(str task, Tensor[] inputs, str originals, SymInt[] sizes) -> Tensor[]")

METHOD = _define("method", "(str task, Tensor[] inputs, str name) -> Tensor[]")
"""`backward` or `value_and_grad`."""


def call(task: Task, routine: Routine, inputs: Sequence[Tensor | None]) -> tuple[list[Any], WayBack | None]:
    """As `direct.run`, through the dispatcher."""
    method, text, tensors = routine.method, text_of(task), present(inputs)
    if method.name == "forward":
        return [FORWARD(text, tensors)], None
    if isinstance(method, methods.Pullback):
        sizes = [size for view in method.originals if view for size in view.shape]
        results = PULLBACK(text, tensors, outline_of(method.originals), sizes)
        return _spread(results, _gradient_inputs(task.rule, method.originals)), None
    if method.name == "backward":
        return _spread(METHOD(text, tensors, method.name), _gradient_inputs(task.rule, inputs)), None
    if method.name != "vjp":
        return METHOD(text, tensors, method.name), None
    views = layouts.views_of(inputs)
    y, *further = VJP(text, tensors, outline_of(views))
    way = way_back(task.rule, views, y.device)
    return [y, *kept(way.routine.method.keeps, inputs, y, further)], way


def kept(keeps: Sequence[Kept], inputs: Sequence[Any], y: Tensor, further: Sequence[Tensor]) -> list[Any]:
    """What a pullback takes, from the inputs and the results of `VJP`."""
    remaining = iter(further)
    return [
        next(remaining) if isinstance(item, Layout) else y if item == RESULT else inputs[item]
        for item in keeps
    ]


def way_back(rule: Rule, views: Sequence[View], device: torch.device) -> WayBack:
    """From a vjp on inputs with these layouts, which may be symbolic."""
    result, keeps = methods.Forward(rule).result(views), rule.keeps(Tensors(device), *views)
    held = [result if item == RESULT else item for item in keeps]
    nbytes = sum(item.nbytes for item in held if isinstance(item, Layout))
    return routines(rule).way_back(methods.Pullback(rule, tuple(views), keeps), nbytes)


def present(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _spread(values: Sequence[Any], pattern: Sequence[Any]) -> list[Any]:
    """The opposite of `present`: with None wherever `pattern` has it."""
    remaining = iter(values)
    return [None if item is None else next(remaining) for item in pattern]


def padded(specs: Sequence[Input], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """An item for each of the inputs, of which at most one is optional."""
    if len(tensors) == len(specs):
        return tuple(tensors)
    return tuple(_spread(tensors, [None if spec.is_optional else spec for spec in specs]))


def _gradient_inputs(rule: Rule, inputs: Sequence[Any]) -> list[Any]:
    return [x for spec, x in zip(rule.inputs, inputs, strict=False) if spec.has_gradient]


def outline_of(views: Sequence[View | None]) -> str:
    """The dtypes and the orders of axes. Sizes travel apart from it, so that they can stay symbolic."""
    return json.dumps([view and (view.dtype.name, view.order) for view in views])


def outlined(outline: str, sizes: Sequence[Any]) -> tuple[Any, ...]:
    remaining, views = iter(sizes), []
    for slot, item in enumerate(json.loads(outline)):
        dtype, order = item or (None, ())
        shape = [next(remaining) for _ in order]
        strides = [order.index(axis) + 1 for axis in range(len(order))]  # only their order matters
        views.append(dtype and layouts.view(np.dtype(dtype), shape, strides, slot))
    return tuple(views)


# Kernels. Each is written once, in terms of a function that runs a routine on real tensors or on fake ones.

Run = Callable[[Task, Routine, tuple[Any, ...]], tuple[list[Any], Any]]


def _method(run: Run, text: str, tensors: list[Tensor], name: str) -> list[Tensor]:
    task = task_of(text)
    routine = task.routines[name]
    return present(run(task, routine, padded(routine.method.inputs, tensors))[0])


def _forward(run: Run, text: str, tensors: list[Tensor]) -> Tensor:
    return _method(run, text, tensors, "forward")[0]


def _vjp(run: Run, text: str, tensors: list[Tensor], outline: str) -> list[Tensor]:
    task = task_of(text)
    # A mask's bits follow the order of the input's axes, which must be the order that was recorded.
    orders = [tuple(order) for _, order in present(json.loads(outline))]
    inputs = list(map(_in_order, tensors, orders))
    (y, *held), way = run(task, task.routines["vjp"], padded(task.rule.inputs, inputs))
    pairs = zip(held, way.routine.method.keeps, strict=True)
    return [y, *(x for x, item in pairs if isinstance(item, Layout))]


def _in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    layout = Layout.like(layouts.view_of(x))
    return x if layout.order == order else layouts.empty(layout._replace(order=order), x).copy_(x)


def _pullback(run: Run, text: str, tensors: list[Tensor], outline: str, sizes: list[Any]) -> list[Tensor]:
    task, views, device = task_of(text), outlined(outline, sizes), tensors[0].device
    if run is _pretend:  # symbolic sizes cannot be the key of a cache
        routine = way_back(task.rule, views, device).routine
    else:
        routine = pullback_routine(task.rule, direct.backend_on(device), views)
    expected = [views[k] if isinstance(k, int) and k != RESULT else k for k in routine.method.keeps]
    return present(run(task, routine, (*_spread(tensors, expected), tensors[-1]))[0])


def _pretend(task: Task, routine: Routine, inputs: tuple[Any, ...]) -> tuple[list[Any], WayBack | None]:
    """As `direct.run`, with its checks and the layouts of its results, but with no values."""
    device, views, like = direct.device_of(routine, inputs), layouts.views_of(inputs), present(inputs)[0]
    results = [layout and layouts.empty(layout, like) for layout in routine.method.layouts(views)]
    if routine.method.name != "vjp":
        return results, None
    way = way_back(task.rule, views, device)
    held = [layouts.empty(k, like) if isinstance(k, Layout) else None for k in way.routine.method.keeps]
    return results + held, way


def _register(operator: Any, kernel: Callable[..., Any]) -> None:
    for device in ("CPU", "CUDA"):
        LIBRARY.impl(operator, lambda *arguments: kernel(direct.run, *arguments), device)
    torch.library.register_fake(operator, lambda *arguments: kernel(_pretend, *arguments), lib=LIBRARY)


_register(FORWARD, _forward)
_register(VJP, _vjp)
_register(PULLBACK, _pullback)
_register(METHOD, _method)
