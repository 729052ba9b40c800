"""A task as text: what a recorded graph holds, and another process rebuilds the task from. It is only data.

A built-in op is its public name and parameters, so saved programs outlive changes behind them. A user's
formula is its graph, since no other process need have its function.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from typing import Any

from gpuact.interop.torch.tasks import COMPILED_OPS, Derived, Live, derived
from gpuact.kernels.graph.graph import Graph
from gpuact.kernels.graph.values import FUNCTIONS
from gpuact.kernels.math.gradients import Formula
from gpuact.ops import dense, elementwise, softmax
from gpuact.ops.names import get
from gpuact.ops.op import Op
from gpuact.runtime.rule import Dtypes, Input
from gpuact.runtime.task import Task

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Dtypes, Formula, Graph, Input, dense.Dense, softmax.FromOutput, softmax.Softmax),
        *(elementwise.Elementwise, elementwise.Broadcast, elementwise.EqualShapes),
        *(elementwise.Halves, elementwise.Vector, elementwise.Weights),
    )
}
"""All that loading may construct."""

_PLAIN_STEPS = "input", "constant", "truth", "both", "either", "invert", "fmod", "as_stored"
_DETAILS = {"compare": ("<", "<=", ">", ">=", "=="), "library": ("floor", "ceil", "rint")}


@functools.lru_cache(maxsize=512)
def text_of(task: Task) -> str:
    steps: list[Any] = []
    while isinstance(task, Derived):
        steps, task = [task.step, *steps], task.base
    return json.dumps(_described(task) | ({"then": steps} if steps else {}), separators=(",", ":"))


def task_of(text: str) -> Task:
    base, steps = _parsed(text)
    task = Live(getattr(COMPILED_OPS, base).task(), base) if isinstance(base, str) else base
    for step in steps:
        task = derived(task, *step)
    return task


def _described(task: Task) -> dict[str, Any]:
    if isinstance(task, Live):
        return {"op": task.name, "live": task.handle}
    if task.params is not None:
        with contextlib.suppress(ValueError):  # a derivative has no name to look up
            _named(description := _by_name(task.name, task.params))
            return description
    return {"op": task.name, "rule": _encoded(task.rule), "numbers": task.numbers.tolist()}


def _by_name(name: str, params: Any) -> dict[str, Any]:
    values = {key: _by_name(v.name, v.params) if isinstance(v, Op) else v for key, v in params.items()}
    return {"op": name, "params": values}


def _named(description: dict[str, Any]) -> Op:
    params = description["params"].items()
    return get(description["op"]).bind(**{key: _named(v) if isinstance(v, dict) else v for key, v in params})


@functools.lru_cache(maxsize=512)
def _parsed(text: str) -> tuple[Task | str, list[Any]]:
    """The first task, or the handle of a live one, and the steps from there."""
    description = json.loads(text)
    steps = description.get("then", [])
    if "live" in description:
        return str(description["live"]), steps
    if "params" in description:
        return _named(description).task(), steps
    numbers = [float(number) for number in description["numbers"]]
    return Task(description["op"], _decoded(description["rule"], len(numbers)), numbers), steps


def _encoded(value: Any) -> Any:
    if isinstance(value, Dtypes):
        return {"Dtypes": value.name}
    if dataclasses.is_dataclass(value):
        return {
            type(value).__name__: [
                _encoded(getattr(value, field.name)) for field in dataclasses.fields(value)
            ]
        }
    if not isinstance(value, tuple):
        return value
    items = [_encoded(item) for item in value]
    return items if type(value) is tuple else {type(value).__name__: items}


def _decoded(data: Any, numbers: int) -> Any:
    if isinstance(data, list):
        return tuple(_decoded(item, numbers) for item in data)
    if not isinstance(data, dict):
        return data
    ((name, fields),) = data.items()
    if name not in _CLASSES:
        raise ValueError(f"this is not an op that gpuact recorded: it holds a {name}")
    value = Dtypes[fields] if name == "Dtypes" else _CLASSES[name](*_decoded(fields, numbers))
    for step in value.steps if isinstance(value, Graph) else ():
        if not _is_arithmetic(numbers, *step[:2]):
            raise ValueError(f"this is not an op that gpuact recorded: it has the step {step}")
    return value


def _is_arithmetic(numbers: int, name: str, detail: Any) -> bool:
    """Whether a step reads no memory but its own, and puts no text of its own into the kernel."""
    if name == "number":
        return detail[0] in range(numbers)
    if name in _DETAILS:
        return detail in _DETAILS[name]
    function = FUNCTIONS.get(name)
    return name in _PLAIN_STEPS or bool(
        function and (function.body or (function.partials and detail is None))
    )
