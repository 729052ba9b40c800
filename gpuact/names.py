"""Ops by name, as model configurations spell them."""

from __future__ import annotations

import difflib
from typing import Any

from gpuact import builtin, layers, parameters
from gpuact.elementwise import Activation
from gpuact.op import Op

_OURS: dict[str, Op] = {
    **builtin.activations,
    **{name: op for name, op in (vars(builtin) | vars(layers)).items() if isinstance(op, Op)},
}

_TANH_GELU, _SIGMOID_GELU = (_OURS["gelu"].bind(approximate=form) for form in ("tanh", "sigmoid"))

_HUGGING_FACE = {
    "gelu_fast": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "gelu_python": _OURS["gelu"],
    "gelu_pytorch_tanh": _TANH_GELU,
    "linear": _OURS["identity"],
    "quick_gelu": _SIGMOID_GELU,
    "relu2": _OURS["squared_relu"],
    "swish": _OURS["silu"],
}

_AS_IN_ND4J = (
    *("cube", "elu", "hardtanh", "identity", "leaky_relu", "mish", "rational_tanh", "rectified_tanh"),
    *("relu", "relu6", "selu", "sigmoid", "softmax", "softplus", "softsign", "tanh"),
)

_ND4J = {name.replace("_", ""): _OURS[name] for name in _AS_IN_ND4J} | {
    "gelu": _SIGMOID_GELU,
    "hardsigmoid": _OURS["hardsigmoid"].bind(slope=0.2),
    "rrelu": _OURS["leaky_relu"].bind(negative_slope=11 / 48),
    "swish": _OURS["silu"],
    "thresholdedrelu": _OURS["thresholded_relu"].bind(cutoff=1.0),
}


def get(name: str, dialect: str | None = None) -> Any:
    """The op of that name, in any case: ours or Hugging Face's, or ND4J's with `dialect="nd4j"`.

    >>> ga.get("gelu_new")
    gelu(approximate='tanh')
    """
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; pass a string")
    if dialect is not None:
        parameters.choice("dialect", dialect, ("nd4j",))
    ops = _ND4J if dialect else _OURS | _HUGGING_FACE
    if name.lower() not in ops:
        (nearest,) = difflib.get_close_matches(name.lower(), ops, n=1, cutoff=0)
        raise ValueError(f"no activation is named {name!r}; did you mean {nearest!r}?")
    return ops[name.lower()]


def as_activation(given: object) -> Activation:
    activation = get(given) if isinstance(given, str) else given
    if not isinstance(activation, Activation):
        raise TypeError(
            f"the activation {given!r} is not an elementwise op; pass one, or its name, "
            "or put @gpuact.activation on your function"
        )
    return activation
