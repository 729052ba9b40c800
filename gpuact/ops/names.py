"""Any op by name, as model configurations spell it."""

from __future__ import annotations

from typing import Any

from gpuact.ops import dense, fused, loss, parameters, softmax
from gpuact.ops.aliases import ACTIVATIONS, SIGMOID_GELU, look_up
from gpuact.ops.compiling import compiler
from gpuact.ops.op import Op

_OPS: dict[str, Op] = {
    **ACTIVATIONS,
    **{
        op.name: op
        for module in (dense, fused, loss, softmax)
        for op in vars(module).values()
        if isinstance(op, Op)
    },
}

_AS_IN_ND4J = (
    *("cube", "elu", "hardtanh", "identity", "leaky_relu", "mish", "rational_tanh", "rectified_tanh"),
    *("relu", "relu6", "selu", "sigmoid", "softmax", "softplus", "softsign", "tanh"),
)

_ND4J = {name.replace("_", ""): _OPS[name] for name in _AS_IN_ND4J} | {
    "gelu": SIGMOID_GELU,
    "hardsigmoid": _OPS["hardsigmoid"].bind(slope=0.2),
    "rrelu": _OPS["leaky_relu"].bind(negative_slope=11 / 48),
    "swish": _OPS["silu"],
    "thresholdedrelu": _OPS["thresholded_relu"].bind(cutoff=1.0),
}


def get(name: str, dialect: str | None = None) -> Any:
    """The op of that name, in any case: ours or Hugging Face's, or ND4J's with `dialect="nd4j"`.

    >>> ga.get("gelu_new")
    gelu(approximate='tanh')
    """
    if adapter := compiler():
        return adapter.make("gpuact:get", name, dialect)
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; pass a string")
    return look_up(
        name, _ND4J if parameters.optional(parameters.choice("nd4j"))("dialect", dialect) else _OPS
    )
