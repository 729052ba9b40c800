"""Calls on a GPU: find the script that covers the arrays, or plan a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuact.kernels.float_mode import default_float_mode
from gpuact.runtime import methods, planning
from gpuact.runtime.backend import Array, Backend
from gpuact.runtime.methods import Method
from gpuact.runtime.script_writer import Script, ScriptWriter

_MOST_SCRIPTS = 512


class Scripts:
    """Those of one method, with the latest in use first. Pullbacks of all sizes can share them.

    The arrays are the inputs and then any outs. Their device must be the current one.
    """

    def __init__(self, way_back: Callable[[Method, int], Any]) -> None:
        """A vjp's script calls `way_back` with its pullback, and the bytes that it keeps."""
        self._way_back = way_back
        self._scripts: dict[Backend, tuple[Script, ...]] = {}

    def replay(self, method: Method, backend: Backend, numbers: np.ndarray, arrays: Sequence[Array]) -> Any:
        """The results and the way back; None unless a script applies."""
        if (facts := backend.key(arrays)) is None:
            return None
        facts += method.originals
        for script in (scripts := self._scripts.get(backend, ())):
            if answer := script(numbers, arrays, facts):
                if script is not scripts[0]:
                    self._put_first(backend, script)
                return answer
        return None

    def run(self, method: Method, backend: Backend, numbers: np.ndarray, arrays: Sequence[Array]) -> Any:
        """The same; None only if an array is not one of this backend's."""
        if (answer := self.replay(method, backend, numbers, arrays)) or not (facts := backend.key(arrays)):
            return answer
        self._put_first(backend, script := self._write(method, backend, arrays, facts))
        return script(numbers, arrays, facts + method.originals)

    def _put_first(self, backend: Backend, script: Script) -> None:
        others = [other for other in self._scripts.get(backend, ()) if other is not script]
        self._scripts[backend] = (script, *others)[:_MOST_SCRIPTS]

    @default_float_mode()
    def _write(
        self, method: Method, backend: Backend, arrays: Sequence[Array], facts: Sequence[Any]
    ) -> Script:
        writer, rule = ScriptWriter(backend), method.rule
        views = list(map(writer.array, planning.views_of(backend, arrays), facts))
        if originals := writer.originals(method.originals):
            method = methods.Pullback(rule, originals, rule.keeps(backend, *originals))
        misalignments = tuple([int(address % 16) for address in writer.addresses])
        distances = planning.distances_of(planning.reaches_of(method, views), writer.addresses)
        program, _, nbytes = planning.plan_call(method, backend, arrays, views, misalignments, distances)
        if not isinstance(method, methods.Vjp):
            return writer.finish(program, None)
        given = tuple(views[: len(rule.inputs)])
        pullback: Any = partial(methods.Pullback, rule, given, rule.keeps(backend, *given))
        return writer.finish(program, partial(self._way_back, pullback, nbytes))
