"""The built-in ops that have one input and an output of its shape."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from gpuact.elementwise import Activation, BuiltInActivation
from gpuact.kernels.math import activations as formulas
from gpuact.kernels.math.formula import BuiltIn
from gpuact.kernels.math.softmax import LOG_SOFTMAX, SOFTMAX
from gpuact.rowwise import Softmax

activations: Mapping[str, Activation] = MappingProxyType(
    {
        name: BuiltInActivation(item)
        for name, item in sorted(vars(formulas).items())
        if isinstance(item, BuiltIn)
    }
)

softmax = Softmax(
    "softmax",
    """exp(x) / sum(exp(x)) along an axis.

    A row of all −inf gives zeros, entries at +inf share the whole mass, and a NaN makes its row NaN.

    >>> ga.softmax([0.0, -np.inf, 0.0])
    array([0.5, 0. , 0.5])
    """,
    SOFTMAX,
)

log_softmax = Softmax(
    "log_softmax",
    """x − log(sum(exp(x))) along an axis. A confident winner keeps its small log-probability.

    >>> ga.log_softmax([0.0, -50.0])
    array([-1.92874985e-22, -5.00000000e+01])
    """,
    LOG_SOFTMAX,
)
