"""The way back from `vjp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpuact import frameworks, replay
from gpuact.backend import Array
from gpuact.call import Call, Like, require_shape


class Pullback:
    """Call it with dy for one gradient per input. It can be called again."""

    nbytes: int
    """The bytes that it holds beyond the op's inputs."""

    _sources: Sequence[Any] = ()
    """The tensors that its results depend on besides dy, if it came from tensors that require grad."""

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Array],
        y: Array,
        kept: Sequence[Array],
        compute: Callable[..., None],
    ) -> None:
        self._kept, self._compute, self._shape = kept, compute, y.shape
        self._origin, self._scripts = ("the output", call.backend, call.dtype), replay.Scripts()
        self._gradients = [None if x is None else Like(x.shape, x.dtype, x.strides) for x in inputs]
        given = list(map(id, inputs))
        self.nbytes = sum(array.nbytes for array in kept if id(array) not in given)

    def __call__(self, dy: Array, *, out: Any = None) -> Any:
        arrays = dy, *self._kept
        key = replay.layouts("pullback", arrays) if out is None else None
        if script := self._scripts.get(key):
            return script.backend.as_current(script.play, arrays)
        if adapter := frameworks.adapter_for((dy,), out):
            return adapter(self, "__call__", (dy,), out)
        call = Call(("dy",), (dy,), out, self._origin)
        call.backend.as_current(self._run, call, *call.arrays)
        self._scripts.record(key, arrays, call)
        return call.answer

    def _run(self, call: Call, dy: Array) -> None:
        require_shape("dy", dy, "the output", self._shape)
        self._compute(call, call.results(self._gradients), *self._kept, dy)

    def _keeping(self, kept: Sequence[Array]) -> Pullback:
        """The same rule, and the same scripts, on other arrays."""
        twin = object.__new__(Pullback)
        twin.__dict__.update(self.__dict__, _kept=kept)
        return twin

    def __repr__(self) -> str:
        return f"<pullback holding {self.nbytes} bytes>"
