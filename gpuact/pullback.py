"""The way back from `vjp`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from gpuact import frameworks
from gpuact.backend import Array
from gpuact.call import Call, Like, Origin, require_shape
from gpuact.kernels.plan import Shape


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pullback:
    """Call it with dy for one gradient per input. It can be called again."""

    _compute: Callable[..., None]
    _kept: tuple[Array | None, ...]
    nbytes: int
    """The bytes that it holds beyond the op's inputs."""
    _origin: Origin
    _shape: Shape
    _gradients: Sequence[Like | None]

    def __call__(self, dy: Array, *, out: Any = None) -> Any:
        if adapter := frameworks.adapter_for((dy,), out):
            return adapter(self, "__call__", (dy,), out)
        call = Call({"dy": dy}, out, self._origin)
        call.backend.as_current(self._run, call, *call.arrays)
        return call.answer

    def _run(self, call: Call, dy: Array) -> None:
        require_shape("dy", dy, "the output", self._shape)
        self._compute(call, call.results(*self._gradients), *self._kept, dy)

    def __repr__(self) -> str:
        return f"<pullback holding {self.nbytes} bytes>"
