"""Every op that is measured, by name."""

from types import ModuleType
from typing import Any

import gpuact
from benchmarks.activations import ACTIVATIONS, DERIVATIVES, TELU, Activation
from benchmarks.fused import DENSE, FUSED, LEARNABLE, Fused
from benchmarks.rows import ROW_OPS, SOFTMAXES, RowOp, softmax_along

OPS: dict[str, Activation | Fused | RowOp] = {
    **ACTIVATIONS,
    **DERIVATIVES,
    **SOFTMAXES,
    **ROW_OPS,
    **FUSED,
    **DENSE,
    **LEARNABLE,
    "softmax_axis0": softmax_along(0),
    "telu": TELU,
}


def gpuact_op(name: str, package: ModuleType = gpuact) -> Any:
    get = OPS[name].gpuact
    return get(package) if get else getattr(package, name)
