"""How an op is written down for the peers.

A formula takes `m`, a library's vocabulary, so one line serves NumPy, CuPy, and whichever of PyTorch and
JAX has no kernel of its own for the op.
"""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

Array = Any
Kernel = Callable[..., Array]
Shape = tuple[int, ...]
Math = SimpleNamespace
Getter = Callable[[ModuleType], Any]
"""Takes the gpuact package and gives an op."""


def vocabulary(xp: ModuleType, **own: Any) -> Math:
    """What formulas may call: NumPy's names as `xp` has them, and the library's `own` versions."""
    names = "abs amax clip concatenate exp expm1 log log1p maximum minimum sign sin tanh where".split()  # noqa: SIM905
    defaults = {
        "relu": lambda x: xp.maximum(x, 0),
        "sigmoid": lambda x: 1 / (1 + xp.exp(-x)),
        "copy": lambda x: xp.copy(x),
        "cast": lambda x, dtype: x.astype(dtype, copy=False),
        "arange": lambda length, like: xp.arange(length),
        "float32": xp.float32,
        "fuses": False,  # whether a compiler will merge the steps
    }
    return Math(library=xp.__name__, **{name: getattr(xp, name) for name in names} | defaults | own)


class Kernels(NamedTuple):
    """An op in one library."""

    forward: Kernel
    backward: Kernel
    from_output: Kernel | None = None
    saving: Kernel | None = None  # (*inputs) -> y, *saved
    from_saved: Kernel | None = None  # (*inputs, y, *saved, dy)
    vjp: Kernel | None = None  # returns a closure, so it cannot be compiled


class Uniform(NamedTuple):
    """An operand that is not N(0, 1) noise, or has a dtype of its own."""

    shape: Shape
    low: float
    high: float
    dtype: str | None = None
