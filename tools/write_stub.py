"""Write gpuact/__init__.pyi, which tells type checkers each op's parameters: python -m tools.write_stub"""

from __future__ import annotations

import inspect
import typing
from pathlib import Path
from typing import Any

import gpuact as ga
from gpuact.ops.activations import BuiltInActivation

PATH = Path(__file__).parents[1] / "gpuact" / "__init__.pyi"

HEAD = """\
# Written by tools/write_stub.py.
# mypy: disable-error-code="override, overload-cannot-match"
# ruff: noqa: E501
# fmt: off

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, ParamSpec, Protocol, Self, TypeAlias, overload

from numpy.typing import NDArray
from typing_extensions import TypeVar

from gpuact.checking import check as check
from gpuact.kernels.cpu.threads import get_num_threads as get_num_threads
from gpuact.kernels.cpu.threads import set_num_threads as set_num_threads
from gpuact.ops.op import Activation as Activation
from gpuact.ops.op import Op as Op
from gpuact.plotting import plot as plot
from gpuact.runtime.task import Pullback as Pullback

class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...

_A = TypeVar("_A", bound=_Shaped, default=NDArray[Any])
_G = TypeVar("_G")
_O = TypeVar("_O", bound=Op)
_P = ParamSpec("_P")
_Data: TypeAlias = float | Sequence[Any]

class _Pullback(Pullback, Generic[_G]):
    def __call__(self, dy: Any, *, out: Any = ...) -> _G: ...

class _AnyOp(Op):
    def __call__(self, x: _A | _Data, /, *others: Any, **keywords: Any) -> _A: ...
    def vjp(self, x: _A | _Data, /, *others: Any, **keywords: Any) -> tuple[_A, Pullback]: ...

class _UserOp(_AnyOp):
    def backward(self, x: _A | _Data, /, *others: Any, **keywords: Any) -> tuple[_A, ...]: ...
    def derivative(self, function: Callable[..., Any]) -> Self: ...

class _UserActivation(_Activation[...]):
    def derivative(self, function: Callable[..., Any]) -> Self: ...

activations: Mapping[str, _Activation[...]]

def get(name: str, dialect: Literal["nd4j"] | None = None) -> _AnyOp | Any: ...
@overload
def activation(function: Callable[[Any], Any]) -> _UserActivation: ...
@overload
def activation(function: Callable[..., Any]) -> _UserOp: ...
@overload
def grad(op: _O, wrt: int = 0) -> _O: ...
@overload
def grad(op: str, wrt: int = 0) -> _Activation[...]: ...

# A class for each list of arrays. Its decorator reads an op's keywords, `_P`, from a function's.
"""

TYPES = {bool: "bool", int: "int", float: "float", str: "str"}
TYPES_BY_NAME = {"activation": "Activation | str", "max_value": "float | None", "softcap": "float | None"}


def kind_of(op: ga.Op) -> str:
    """The name of its class in the stub."""
    return type(op).__name__ if type(op) is not ga.Op else "".join(name.title() for name in op.inputs) + "Op"


def class_of(op: ga.Op) -> str:
    kind, specs = kind_of(op), [spec for spec in op.declaration.inputs if not spec.is_keyword]
    first = f"{specs[0].name}: _A | _Data"
    required = [first, *(f"{spec.name}: Any" for spec in specs[1:])]
    inputs = [text + " = ..." * spec.is_optional for text, spec in zip(required, specs, strict=True)]
    each = ["_A | Any" if spec.is_optional else "_A" for spec in specs if spec.has_gradient]
    gradients = "_A" if len(each) == 1 else f"tuple[{', '.join(each)}]"
    methods = {
        "bind": ([], "Self"),
        "__call__": (inputs, "_A"),
        "backward": ([*required, "dy: Any"], gradients),
        "vjp": (inputs, f"tuple[_A, _Pullback[{gradients}]]"),
        "value_and_grad": (inputs, "tuple[_A, _A]"),
        "inplace": (["x: _A"], "_A"),
        "backward_inplace": (["x: Any", "dy: _A"], "_A"),
    }
    if hasattr(op, "inplace"):
        methods["backward_from_output"] = (["y: _A | _Data", "dy: Any"], "_A")
    lines = [f"class _{kind}({'Activation' if kind == 'Activation' else 'Op'}, Generic[_P]):"]
    for name, (arrays, result) in methods.items():
        if hasattr(op, name):
            arguments = ", ".join(["self", *arrays, "*_: _P.args", "**keywords: _P.kwargs"])
            lines.append(f"    def {name}({arguments}) -> {result}: ...")
    return "\n".join([*lines, f"\ndef _as_{kind}(keywords: Callable[_P, None]) -> _{kind}[_P]: ...\n"])


def keywords_of(op: Any) -> dict[str, str]:
    """Each keyword's type. An op with an activation takes that one's keywords too."""
    is_activation = isinstance(op.declaration, BuiltInActivation)
    hints = typing.get_type_hints(op.declaration.formula.curve) if is_activation else {}
    keywords = {}
    for name, parameter in inspect.signature(op).parameters.items():
        if typing.get_origin(hints.get(name)) is typing.Literal:
            keywords[name] = str(hints[name]).removeprefix("typing.").replace("'", '"')
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords[name] = TYPES_BY_NAME.get(name) or TYPES.get(type(parameter.default), "Any")
    is_named_form = op.name != op.declaration.name
    return keywords | keywords_of(op.params["activation"]) if is_named_form else keywords


def declaration_of(op: ga.Op) -> str:
    keywords = [f"{name}: {kind} = ..." for name, kind in keywords_of(op).items()]
    takes_any_activation = "activation" in op.declaration.parameters and op.name == op.declaration.name
    keywords += ["**params: Any"] * takes_any_activation
    return f"@_as_{kind_of(op)}\ndef {op.name}(*, {', '.join(keywords)}) -> None: ..."


def stub() -> str:
    ops = [op for name in ga.__all__ if isinstance(op := getattr(ga, name), ga.Op)]
    return "\n".join([HEAD, *dict.fromkeys(map(class_of, ops)), *map(declaration_of, ops), ""])


if __name__ == "__main__":
    PATH.write_text(stub())
