"""A program for a GPU, written out as one Python function that serves arrays of many sizes.

Batch and sequence lengths change at every step, and planning takes as long as twenty launches. So the plan is
made from `Size`s, and its script checks the conditions that they recorded. This is `bias_act`, in outline:

    def script(numbers, arrays, facts):
        match facts:
            case (dtype0, (n0_0, n0_1), (s0_0, 2), a0), (dtype1, (n1_0,), (2,), a1), stream: pass
            case _: return None
        if n0_1 - n1_0 != 0 or a0 % 16 != 0 or n0_1 % 8 != 0 ...: return None
        x2 = empty((n0_0, n0_1), dtype)
        start(stream, (n0_0 * n0_1 + 2047) // 2048, 256, a0, a1, address(x2), ...)
        return [x2], None
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuact.kernels.sizes import Size, Source, Trace
from gpuact.kernels.views import View, memory_order
from gpuact.runtime.backend import Backend
from gpuact.runtime.program import Program

Script = Callable[[Any, Sequence[Any], Sequence[Any]], Any]
"""From the numbers, the arrays and `Backend.key` to the results and the way back, or to None."""


class _Code(NamedTuple):
    text: str


class ScriptWriter:
    """It is told the facts of a call in their order, and then given the program that was planned for them."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._trace = backend, Trace()
        self._globals: dict[str, Any] = {"new": tuple.__new__}
        self._source = Source(self._trace)
        self._patterns: list[str] = []
        self._tests: list[str] = []
        self._lengths: dict[int, Any] = {}
        self.addresses: list[Any] = []

    def array(self, view: View | None, facts: Any) -> Any:
        """`view`, with sizes that may vary."""
        unit = 1 if view is None or self._backend.strides_count_bytes else view.dtype.itemsize
        name = f"a{len(self.addresses)}"
        self.addresses.append(self._trace.input(name, facts[3]) if facts else 0)
        return self._layout(facts, view, unit, name)

    def originals(self, views: Sequence[View | None]) -> tuple[Any, ...]:
        """Those of a pullback, which follow the stream."""
        self._patterns.append("stream")
        return tuple([self._layout(view, view, 1, "_, _") for view in views])

    def _layout(self, facts: Any, view: Any, unit: int, rest: str) -> View | None:
        if facts is None:
            self._patterns.append("None")
            return None
        k, (dtype, shape, strides) = len(self._patterns), facts[:3]
        shape_names = [str(n) if n < 2 else f"n{k}_{j}" for j, n in enumerate(shape)]
        lengths = [n if n < 2 else self._length(name, n) for name, n in zip(shape_names, shape, strict=True)]
        stride_names, steps, packed = ["_"] * len(shape), [0] * len(shape), None
        for j in memory_order(view.shape, view.strides):
            if shape[j] < 2:
                continue
            if packed is None or strides[j] <= 0:
                stride_names[j], steps[j] = str(strides[j]), strides[j]
            else:
                stride_names[j] = f"s{k}_{j}"
                stride = self._trace.input(stride_names[j], strides[j])
                steps[j] = packed if stride == packed else stride
            packed = steps[j] * lengths[j] if strides[j] else packed
        self._patterns.append(f"(dtype{k}, [{', '.join(shape_names)}], [{', '.join(stride_names)}], {rest})")
        self._tests.append(f"dtype{k} == {self._written(dtype)}")
        return view._replace(shape=tuple(lengths), strides=tuple([step * unit for step in steps]))

    def _length(self, name: str, value: int) -> Any:
        """Lengths that are equal are taken to stay so, which lets the plan's checks cancel out."""
        length = self._trace.input(name, value)
        first = self._lengths.setdefault(value, length)
        return first if first > 1 and first == length else length

    def finish(self, program: Program, way_back: Any) -> Script:
        """A `partial`, here or in what the launches return, is a call for the script to make."""
        lines, given = self._source.lines, len(self.addresses)
        arrays = [_Code(f"arrays[{slot}]") for slot in range(given)]
        arrays += [_Code(f"x{given + k}") for k in range(len(program.allocations))]
        made = [self._trace.input(f"a{slot}", 0) for slot in range(given, len(arrays))]
        buffers = *self.addresses, *made, _Code("stream")
        calls = [
            step(_Code("numbers"), buffers) if is_launch else functools.partial(step, tuple(arrays))
            for step, is_launch in program.steps
        ]
        self._source.check(otherwise="return None")
        for slot, allocation in enumerate(program.allocations, given):
            lines.append(f"x{slot} = {self._written(allocation)}")
            lines.append(f"a{slot} = {self._constant(self._backend.address)}(x{slot})")
        for call in calls:
            lines.append(self._written(call))
        results = [None if slot is None else arrays[slot] for slot in program.results]
        lines.append(f"return {self._written(results)}, {self._written(way_back)}")
        head = [
            "match facts:",
            f"    case [{', '.join(self._patterns)}] if {' and '.join(self._tests)}: pass",
            "    case _: return None",
        ]
        exec("\n    ".join(["def script(numbers, arrays, facts):", *head, *lines]), self._globals)
        return self._globals["script"]

    def _written(self, value: Any) -> str:
        kind = type(value)
        if kind is _Code:
            return value.text
        if kind in (int, Size):
            return self._source.name(value)
        if kind is functools.partial:
            return f"{self._constant(value.func)}({', '.join(map(self._written, value.args))})"
        if not isinstance(value, (tuple, list)):
            return self._constant(value)
        items = "".join([f"{self._written(item)}, " for item in value])
        if kind is list:
            return f"[{items}]"
        return f"({items})" if kind is tuple else f"new({self._constant(kind)}, ({items}))"

    def _constant(self, value: Any) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name
