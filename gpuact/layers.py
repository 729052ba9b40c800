"""The built-in ops that have several inputs, or an output of another shape."""

from __future__ import annotations

from gpuact.builtin import activations
from gpuact.fused import BiasAct, Gated, Glu, PRelu
from gpuact.matmul import Dense
from gpuact.op import REQUIRED

bias_act = BiasAct(
    "bias_act",
    """activation(x + bias), where bias is a vector along `axis`.

    >>> ga.bias_act([[1.0, -1.0]], [0.5, 0.5], activation="relu")
    array([[1.5, 0. ]])
    """,
    {"activation": REQUIRED, "axis": -1},
)

gated = Gated(
    "gated",
    """activation(gate)·up. The two may be halves of one array.

    >>> ga.gated([2.0, -2.0], [3.0, 3.0], activation="squared_relu")
    array([12.,  0.])
    """,
    {"activation": REQUIRED},
)

swiglu = gated.named(
    "swiglu",
    """silu(gate)·up (Shazeer, 2020).

    >>> ga.swiglu([1.0], [2.0])
    array([1.46211716])
    """,
    activations["silu"],
)

geglu = gated.named(
    "geglu",
    """gelu(gate)·up (Shazeer, 2020).

    >>> ga.geglu([1.0], [2.0], approximate="tanh")
    array([1.68238398])
    """,
    activations["gelu"],
)

reglu = gated.named(
    "reglu",
    """relu(gate)·up (Shazeer, 2020).

    >>> ga.reglu([2.0, -2.0], [3.0, 3.0])
    array([6., 0.])
    """,
    activations["relu"],
)

glu = Glu(
    "glu",
    """The first half of x along `axis`, times σ(the second half).

    >>> ga.glu([4.0, 6.0, 0.0, 0.0])
    array([2., 3.])
    """,
    {"axis": -1},
)

prelu = PRelu(
    "prelu",
    """x above 0, else weight·x. `weight` is a vector along `axis`, has one element, or has x's shape.

    >>> ga.prelu([[-2.0, -2.0]], [0.25, 0.5])
    array([[-0.5, -1. ]])
    """,
    {"axis": -1},
)

dense = Dense(
    "dense",
    """activation(x @ w + b), where x is (..., K), w is (K, N) and b is (N,) or None.

    >>> ga.dense([[1.0, 2.0]], [[1.0], [1.0]], [1.0], activation="cube")
    array([[64.]])
    """,
    {"activation": REQUIRED},
)

relu_layer = dense.named(
    "relu_layer",
    """relu(x @ w + b), where x is (..., K), w is (K, N) and b is (N,) or None.

    >>> ga.relu_layer([[1.0, 2.0]], [[1.0, -1.0], [1.0, -1.0]])
    array([[3., 0.]])
    """,
    activations["relu"],
)
