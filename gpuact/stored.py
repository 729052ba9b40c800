"""What stored ops refer to. These names are part of the format, so they stay where they are."""

from __future__ import annotations

import sys
import uuid
from types import ModuleType
from typing import Any

import cloudpickle

from gpuact.ops import custom
from gpuact.ops.names import get
from gpuact.ops.op import Op
from gpuact.ops.parameters import REQUIRED


def formula(functions: bytes, tokens: tuple[uuid.UUID, ...]) -> custom.UserOp:
    return custom.from_functions(cloudpickle.loads(functions), tokens)


# Version 0.1.0 stored an op's attributes, under the names of classes and modules that are gone.


def _with_old_params(op: Op, state: dict[str, Any]) -> Op:
    return op.bind(**{name: value for name, value in state["_params"].items() if value is not REQUIRED})


def _old_formula(pickled: bytes) -> Op:
    state = cloudpickle.loads(pickled)
    functions = [state[key] for key in ("_function", "_derivative") if state[key]]
    return _with_old_params(custom.from_functions(functions, state["_tokens"]), state)


class _OldObject:
    """Stands for any of those classes. A built-in op is given its attributes, and so becomes today's."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: dict[str, Any]) -> None:
        op = _with_old_params(get(state["name"]), state)
        vars(self).update(vars(op))
        self.__class__ = type(op)  # type: ignore[assignment]


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _old_formula if name == "_restore" else _OldObject


for _name in "custom elementwise fused matmul rowwise kernels.formulas kernels.softmax kernels.spec".split():  # noqa: SIM905
    sys.modules[f"gpuact.{_name}"] = _OldModule(f"gpuact.{_name}")
