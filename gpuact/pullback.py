"""The way back from `vjp`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from gpuact import frameworks
from gpuact.backend import Array
from gpuact.call import Call, Like, require_shape


class Pullback:
    """Call it with dy for one gradient per input. It can be called again."""

    nbytes: int
    """The bytes that it holds beyond the op's inputs."""

    def __init__(
        self, call: Call, inputs: Sequence[Array], y: Array, kept: Sequence[Array], compute: Callable[..., None]
    ) -> None:
        self._kept, self._compute, self._shape = kept, compute, y.shape
        self._origin = "the output", call.backend, call.dtype
        self._gradients = [None if x is None else Like(x.shape, x.dtype, x.strides) for x in inputs]
        given = list(map(id, inputs))
        self.nbytes = sum([array.nbytes for array in kept if id(array) not in given])

    def __call__(self, dy: Array, *, out: Any = None) -> Any:
        if adapter := frameworks.adapter_for((dy,), out):
            return adapter(self, "__call__", (dy,), out)
        call = Call(("dy",), (dy,), out, self._origin)
        call.backend.as_current(self._run, call, *call.arrays)
        return call.answer

    def _run(self, call: Call, dy: Array) -> None:
        require_shape("dy", dy, "the output", self._shape)
        self._compute(call, call.results(self._gradients), *self._kept, dy)

    def _keeping(self, kept: Sequence[Array]) -> Pullback:
        twin = copy.copy(self)
        twin._kept = kept
        return twin

    def __repr__(self) -> str:
        return f"<pullback holding {self.nbytes} bytes>"
