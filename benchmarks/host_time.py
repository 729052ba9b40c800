"""The host's share of a call on CUDA arrays, over a mock driver: python -m benchmarks.host_time

The mocks launch nothing and allocate nothing, so this is gpuact's own Python and no more. It needs the CUDA
compiler, but neither a GPU nor CuPy.
"""

import itertools
import math
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import gpuact as ga

TARGET = 1.5
"""Times a plain warm call."""

CALLS, ROUNDS = 30, 40
ROWS, WIDTH, VOCABULARY = 2048, 4096, 128_256

_addresses = itertools.count(2**40, 2**36)


class ndarray:
    """What gpuact reads of a contiguous `cupy.ndarray`."""

    __module__ = "cupy"

    def __init__(self, shape: tuple[int, ...], dtype: Any = np.float16) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.data, size = SimpleNamespace(ptr=next(_addresses) % 2**59, device_id=0), self.dtype.itemsize
        self.strides = (size * shape[1], size) if len(shape) == 2 else (size,) * len(shape)


class MockDriver:
    """An H100 on which every call succeeds at once."""

    def cuDeviceGetAttribute(self, attribute: Any, device: Any) -> tuple[int, int]:
        values = {"MAJOR": 9, "MINOR": 0, "COUNT": 132, "OPTIN": 227 * 1024}
        return 0, values[attribute.name.rpartition("_")[2]]

    def cuLaunchKernel(self, *arguments: Any) -> tuple[int]:
        return (0,)

    def __getattr__(self, name: str) -> Callable[..., tuple[int, int]]:
        return vars(self).setdefault(name, lambda *arguments: (0, 0))


def install_mocks() -> None:
    from gpuact.kernels.cuda import driver

    stream = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(
        get_current_stream=lambda device: stream, runtime=SimpleNamespace(getDevice=lambda: 0)
    )
    sys.modules["cupy"] = SimpleNamespace(ndarray=ndarray, cuda=cuda)
    driver.api = MockDriver()
    import gpuact.runtime.cuda  # noqa: F401


def _like(count: int) -> Callable[[int], list[ndarray]]:
    return lambda rows: [ndarray((rows, WIDTH)) for _ in range(count)]


def _with_bias(count: int) -> Callable[[int], list[ndarray]]:
    return lambda rows: [*_like(1)(rows), ndarray((WIDTH,)), *_like(count - 1)(rows)]


def _with_labels(rows: int) -> list[ndarray]:
    return [ndarray((rows, VOCABULARY)), ndarray((rows,), np.int64)]


BIAS_GELU = ga.bias_act.bind(activation="gelu")

# A call, its inputs for some number of rows, and the inputs that its results can replace.
CASES = {
    "gelu": (ga.gelu, _like(1), [0]),
    "gelu.backward": (ga.gelu.backward, _like(2), [1]),
    "swiglu": (ga.swiglu, _like(2), [0]),
    "swiglu.backward": (ga.swiglu.backward, _like(3), [0, 1]),
    "bias_act": (BIAS_GELU, _with_bias(1), [0]),
    "bias_act.backward": (BIAS_GELU.backward, _with_bias(2), [2, 1]),
    "softmax": (ga.softmax, _like(1), [0]),
    "softmax.backward": (ga.softmax.backward, _like(2), [1]),
    "softmax.vjp and its pullback": (lambda x, out: ga.softmax.vjp(x, out=out)[1](x), _like(1), [0]),
    "cross_entropy.value_and_grad": (ga.cross_entropy.value_and_grad, _with_labels, [0]),
}


def measure(
    call: Callable[..., Any], make: Callable[[int], list[ndarray]], replaced: list[int]
) -> dict[str, float]:
    """Microseconds for each way to call: the best of several rounds, which take the ways in turn."""

    def out(arrays: list[ndarray]) -> Any:
        return arrays[replaced[0]] if len(replaced) == 1 else tuple(arrays[k] for k in replaced)

    inputs, new_rows, best = make(ROWS), itertools.count(ROWS + 1), {}
    for _ in range(ROUNDS):
        ways = {
            "plain": [(inputs, None)] * CALLS,
            "out=": [(inputs, out(make(ROWS)))] * CALLS,
            "in place": [(inputs, out(inputs))] * CALLS,
            "new size": [(make(next(new_rows)), None) for _ in range(CALLS)],
        }
        for way, calls in ways.items():
            call(*calls[0][0], out=calls.pop(0)[1])
            start = time.perf_counter()
            for arrays, place in calls:
                call(*arrays, out=place)
            best[way] = min(best.get(way, math.inf), (time.perf_counter() - start) / len(calls) * 1e6)
    return best


def main() -> None:
    install_mocks()
    print(f"Host time over a mock driver. The target is {TARGET}x a plain warm call; ! marks a miss.\n")
    for name, case in CASES.items():
        times = measure(*case)
        plain = times.pop("plain")
        cells = (f"{way} {t / plain:5.2f}x{'!' if t > TARGET * plain else ' '}" for way, t in times.items())
        print(f"{name:<30}plain {plain:5.1f} µs   ", "   ".join(cells))


if __name__ == "__main__":
    main()
