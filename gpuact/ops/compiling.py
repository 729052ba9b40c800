"""What lets `torch.compile` read the code that makes and calls ops, without this importing PyTorch."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_loaded = types.SimpleNamespace()


def run_while_compiling(function: F) -> F:
    """As `torch.compiler.assume_constant_result`: it is called there and then, instead of being read."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiler() -> Any:
    """The adapter if `torch.compile` is reading this call; None if it is being run."""
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        _load()
        return _loaded.adapter
    return None


@run_while_compiling
def _load() -> bool:
    _loaded.adapter = importlib.import_module("gpuact.interop.torch.dynamo")  # no module can be a constant
    return True
