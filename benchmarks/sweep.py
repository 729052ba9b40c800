"""The worst float32 error of each library, with gpuact's float64 kernels as the reference.

The tests hold those kernels to mpmath.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from types import ModuleType

import numpy as np

import gpuact as ga
from benchmarks.activations import ACTIVATIONS
from benchmarks.data import array_module, as_array, as_tensor
from benchmarks.ops import OPS, gpuact_op
from benchmarks.peers import TORCH, jax_math
from benchmarks.units import BLOCK, SMALLEST_NORMAL, Worst, worst_error
from benchmarks.vocabulary import Array, Kernel

FIRST_NON_FINITE = 0x7F800000
# Relative, and far below the spacing of float32, so a difference crosses a kink only if it starts on one.
STEP = 2.0**-30

Errors = dict[tuple[str, str, str], Worst]  # by library, case and kind of row


def array_kernels(name: str, library: str) -> tuple[Kernel, Kernel]:
    """Forward and backward, from NumPy or CuPy arrays to the same."""
    if library == "gpuact":
        op = gpuact_op(name)
        return op, op.backward

    def adapted(kernel: Kernel) -> Kernel:
        if library == "torch":
            return lambda *xs: as_array(kernel(*map(as_tensor, xs)))
        jitted = jax_math().jit(kernel)
        return lambda *xs: np.asarray(jitted(*xs))

    kernels = OPS[name].kernels(TORCH if library == "torch" else jax_math())
    return adapted(kernels.forward), adapted(kernels.backward)


def _finite_floats(xp: ModuleType, block: int, stride: int) -> Iterator[Array]:
    """Every `stride`th finite float32, in blocks that are sorted by magnitude."""
    for sign, start in product((0, 2**31), range(0, FIRST_NON_FINITE, block * stride)):
        stop = min(start + block * stride, FIRST_NON_FINITE)
        steps = xp.arange(len(range(start, stop, stride)), dtype=np.uint32)
        yield (steps * np.uint32(stride) + np.uint32(sign + start)).view(np.float32)


def widened(x: Array) -> Array:
    # CuPy's own conversion flushes subnormals to zero.
    return x.astype(np.float64) if isinstance(x, np.ndarray) else as_array(as_tensor(x).double())


def _at_kinks(x: Array, kinks: tuple[float, ...]) -> Array | None:
    """A mask, if the block has any. Subnormals count as zero, since XLA reads them so."""
    low, high = sorted((float(x[0]), float(x[-1])))
    near = [
        kink for kink in kinks if low - SMALLEST_NORMAL < kink < high + SMALLEST_NORMAL or kink in (low, high)
    ]
    return sum(abs(x - kink) < SMALLEST_NORMAL for kink in near) > 0 if near else None


def _sensitivity(backward: Kernel, x: Array, ones: Array, value: Array, kinks: Array | None) -> Array:
    """x·g′(x), where g is what `backward` gives and `value` is g(x)."""
    difference = backward(x * (1 - STEP), ones)
    difference -= value
    difference *= 1 / STEP
    if kinks is not None:
        difference[kinks] = 0
    return difference


def sweep_activation(name: str, libraries: list[str], device: str, stride: int) -> Errors:
    xp, block = array_module(device), BLOCK if device == "cpu" else 2**26
    op = gpuact_op(name)
    reference = op.bind(**{k: float(np.float32(v)) for k, v in op.params.items() if isinstance(v, float)})
    second, exact_second = ga.grad(op).backward, ga.grad(reference).backward
    kernels = {library: array_kernels(name, library) for library in libraries}
    ones, wide_ones = xp.ones(block, np.float32), xp.ones(block)
    errors: Errors = defaultdict(Worst)
    for x in _finite_floats(xp, block, stride):
        wide, wide_dy = widened(x), wide_ones[: x.size]
        value, slope = reference(wide), reference.backward(wide, wide_dy)
        curvature, kinks = exact_second(wide, wide_dy), _at_kinks(wide, ACTIVATIONS[name].kinks)
        value_sensitivity, slope_sensitivity = wide * slope, wide * curvature
        if "gpuact" in libraries:
            sensitivity = _sensitivity(exact_second, wide, wide_dy, curvature, kinks)
            got = second(x, ones[: x.size])
            errors["gpuact", "second derivative", ""] |= worst_error(x, got, curvature, sensitivity)
        for library, (forward, backward) in kernels.items():
            dx = backward(x, ones[: x.size])
            if library != "gpuact" and kinks is not None:
                dx = xp.where(kinks, slope.astype(np.float32), dx)  # a convention is no error
            errors[library, "forward", ""] |= worst_error(x, forward(x), value, value_sensitivity)
            errors[library, "backward", ""] |= worst_error(x, dx, slope, slope_sensitivity)
    return dict(errors)
