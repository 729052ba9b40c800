"""`python -m gpuact`: find the backends, check a few activations on each, and show their speed."""

from __future__ import annotations

import argparse
import math
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import gpuact as ga

_ROOT = math.sqrt(2 / math.pi)


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _gelu_gate(xp: Any, x: Any) -> Any:
    return 0.5 + 0.5 * xp.tanh(_ROOT * (x + 0.044715 * x * x * x))


def _gelu_slope(xp: Any, x: Any) -> Any:
    gate = _gelu_gate(xp, x)
    return gate + 2 * _ROOT * x * gate * (1 - gate) * (1 + 3 * 0.044715 * x * x)


def _silu_slope(xp: Any, x: Any) -> Any:
    gate = _sigmoid(xp, x)
    return gate * (1 + x * (1 - gate))


# Each op, with its value and derivative as one would write them with an array library `xp`.
_PLAIN: dict[ga.Activation, tuple[Callable[..., Any], Callable[..., Any]]] = {
    ga.relu: (lambda xp, x: xp.maximum(x, 0), lambda xp, x: x > 0),
    ga.gelu.bind(approximate="tanh"): (lambda xp, x: x * _gelu_gate(xp, x), _gelu_slope),
    ga.silu: (lambda xp, x: x * _sigmoid(xp, x), _silu_slope),
}


def _backends() -> Iterator[tuple[Any, int, Callable[[], None]]]:
    """Each array library that works, a size that suits it, and how to wait for it."""
    print(f"CPU: NumPy {np.__version__}, {ga.get_num_threads()} threads")
    yield np, 2**20, lambda: None
    try:
        from gpuact.runtime.cuda import cupy

        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    except (ImportError, RuntimeError) as reason:
        print(f"\nGPU: none ({reason})")
        return
    print(f"\nGPU: {name}, CuPy {cupy.__version__}")
    yield cupy, 2**25, cupy.cuda.Device().synchronize


def _seconds(call: Callable[[], Any], wait: Callable[[], Any]) -> float:
    return min(timeit.repeat(lambda: (call(), wait()), number=1, repeat=20))


def _compare(label: str, ours: Callable[[], Any], plain: Callable[[], Any], wait: Callable[[], None]) -> bool:
    is_right = bool(abs(ours() - plain()).max() < 1e-4)
    fast, slow = _seconds(ours, wait), _seconds(plain, wait)
    verdict = "ok" if is_right else "WRONG"
    print(f"  {label:<36}{verdict:<7}{fast * 1e6:>9.0f} us{slow * 1e6:>12.0f} us{slow / fast:>9.1f}x")
    return is_right


def _demonstrate(op: ga.Activation, xp: Any, x: Any, dy: Any, wait: Callable[[], None]) -> bool:
    value, slope = _PLAIN[op]
    forward = _compare(f"{op}", lambda: op(x), lambda: value(xp, x), wait)
    return _compare(f"{op}.backward", lambda: op.backward(x, dy), lambda: dy * slope(xp, x), wait) and forward


def main() -> int:
    argparse.ArgumentParser(
        prog="python -m gpuact",
        description="Find the backends, check a few activations on each, and show their speed.",
        epilog="The exit status is 1 if a check fails. GPUACT_NUM_THREADS limits the CPU's threads, and "
        "GPUACT_CACHE_DIR says where compiled kernels are kept.",
    ).parse_args()
    checks = []
    for xp, size, wait in _backends():
        x, dy = xp.asarray(np.random.default_rng(0).standard_normal((2, size), np.float32))
        print(f"  {f'{size:,} float32':<36}{'check':<7}{'gpuact':>12}{'plain formula':>15}{'speed-up':>10}")
        checks += [_demonstrate(op, xp, x, dy, wait) for op in _PLAIN]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
