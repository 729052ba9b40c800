"""Repeats a call that has been made before on arrays of the same layouts.

The checks, the plans and the shapes of the results depend on layouts alone, and together they take longer
than a kernel on tens of thousands of elements. So the first such call is written down as a script.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from gpuact.backend import Array, Backend
from gpuact.call import Call, is_cupy
from gpuact.kernels.plan import Launch
from gpuact.runtime.overlap import overlaps

_MOST_SCRIPTS = 256


class Script(NamedTuple):
    """Positions count the inputs, then the allocations."""

    backend: Backend
    allocations: list[Callable[[], Array]]
    launches: list[tuple[Launch, ndarray, Callable[..., tuple[Array, ...]]]]
    answer: Callable[[list[Array]], Any]

    def play(self, inputs: Sequence[Array]) -> Any:
        arrays = list(inputs)
        for allocate in self.allocations:
            arrays.append(allocate())
        for launch, numbers, pick in self.launches:
            launch(numbers, pick(arrays))
        return self.answer(arrays)


class Scripts(dict[Any, Script | None]):
    def record(self, key: Any, inputs: Sequence[Array], call: Call, pullback: Any = None) -> None:
        if key is not None and key not in self:
            if len(self) >= _MOST_SCRIPTS:
                self.clear()
            self[key] = _write_down(inputs, call, pullback)


def layouts(method: str, inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """The key to a script; None unless all inputs are plain arrays."""
    key: tuple[Any, ...] = (method,)
    if len(inputs) > 1:
        # A script cannot tell which of two inputs it used if they were one array.
        identities = [*map(id, inputs)]
        key += (*map(identities.index, identities),)
    for x in inputs:
        if type(x) is ndarray:
            key += x.dtype, x.shape, x.strides
        elif is_cupy(x) and (cuda := sys.modules.get("gpuact.cuda")):
            key += x.dtype, x.shape, x.strides, cuda.device(x.device.id).launcher((x,))
        else:
            return None
    return key


def _write_down(inputs: Sequence[Array], call: Call, pullback: Any) -> Script | None:
    """A launch needs only the address of an array, so that is how a view is traced to its source."""
    backend, results = call.backend, call.answer if type(call.answer) is tuple else (call.answer,)
    arrays = [*inputs, *results]
    if not call.is_replayable or not all(array.size for array in arrays):
        return None
    positions = {backend.address(array): k for k, array in enumerate(arrays)}
    if len(positions) < len(set(map(id, arrays))):
        return None
    for array in (array for _, _, operands in call.launches for array in operands):
        if backend.address(array) not in positions:
            if any(overlaps(backend, array, known) for known in arrays):
                return None
            positions[backend.address(array)] = len(arrays)
            arrays.append(array)

    def locate(views: Sequence[Array]) -> list[int]:
        return [positions[backend.address(view)] for view in views]

    answer = pick_results = operator.itemgetter(*locate(results))
    if pullback is not None:
        kept, template = locate(pullback._kept), pullback._keeping(())

        def answer(arrays: list[Array]) -> Any:  # type: ignore[misc]
            return pick_results(arrays), template._keeping([arrays[k] for k in kept])

    return Script(
        backend,
        [backend.allocator(array.shape, array.dtype, array.strides) for array in arrays[len(inputs) :]],
        [(launch, numbers, operator.itemgetter(*locate(views))) for launch, numbers, views in call.launches],
        answer,
    )
