"""A meter gives a contender one turn and returns samples: seconds per call, or bytes."""

import time
import tracemalloc
from collections.abc import Callable
from itertools import pairwise, repeat

from benchmarks.cells import Contender
from gpuact.runtime import recycling

Meter = Callable[[Contender], list[float]]

WAKE_UP = 1e-3  # calls are discarded for this long, while a thread pool wakes and the caches fill
WARM_CALLS, WARM_LIMIT = 8, 8e-3  # a shared last-level cache takes several passes to give up its lines
TURN = 2e-3
SAMPLE = 2e-4  # short calls are timed in batches of this length
LONG_CALL = 2e-2  # a call this long is a turn by itself


def _time_calls(contender: Contender, calls: int) -> float:
    call, _, restore = contender
    if restore:
        restore()
    start = time.perf_counter()
    for _ in repeat(None, calls):
        call()
    return (time.perf_counter() - start) / calls


def host_time(contender: Contender) -> list[float]:
    awake = time.perf_counter() + WAKE_UP
    estimate = _time_calls(contender, 1)
    if estimate > LONG_CALL:
        return [estimate]
    ready = max(awake, time.perf_counter() + min(WARM_CALLS * estimate, WARM_LIMIT))
    while time.perf_counter() < ready:
        estimate = min(estimate, _time_calls(contender, 1))
    batch = 1 if contender.restore else max(1, int(SAMPLE / estimate))
    return [_time_calls(contender, batch) for _ in range(max(2, int(TURN / (batch * estimate))))]


def one_call(contender: Contender) -> list[float]:
    return [_time_calls(contender, 1)]


def launch_time(contender: Contender) -> list[float]:
    """The host's share of a GPU call."""
    import cupy

    cupy.cuda.Device().synchronize()
    return host_time(contender)


def device_time(contender: Contender, samples: int = 5) -> list[float]:
    """Time between CUDA events on the default stream, which CuPy and PyTorch share."""
    import cupy

    events = [cupy.cuda.Event() for _ in range(samples + 1)]
    contender.call()  # the host gets ahead, so that no launch gap is timed
    for event in events:
        contender.call()
        event.record()
    events[-1].synchronize()
    return [cupy.cuda.get_elapsed_time(start, end) / 1e3 for start, end in pairwise(events)]


def peak_bytes(contender: Contender) -> list[float]:
    """The most that one call holds at once, its results included."""
    recycling.release()  # reused memory would not be counted
    tracemalloc.start()
    try:
        contender.call()
        return [tracemalloc.get_traced_memory()[1]]
    finally:
        tracemalloc.stop()
