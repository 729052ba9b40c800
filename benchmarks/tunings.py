"""Other values for the CUDA planner's choices, to be timed beside its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from unittest import mock

Tuning = dict[str, int]
"""Values, by their names under `kernels/cuda/planning`."""

_PACKS = "runs.Runs.packs_in_flight"

MAPS: dict[str, Tuning] = {
    f"{threads}×{packs}": {"maps.THREADS": threads, _PACKS: packs}
    for threads, packs in product((128, 256, 512), (1, 2, 4))
}
SUMS: dict[str, Tuning] = {
    f"{steps} steps of {packs}": {"sums.MOST_STEPS": steps, _PACKS: packs}
    for steps, packs in product((8, 16, 32), (1, 2, 4))
}
ROWS: dict[str, Tuning] = {f"{steps} steps": {"rows.STEPS": steps} for steps in (2, 4, 16, 32)}


@contextmanager
def applied(tuning: Tuning) -> Iterator[None]:
    """Plans are kept by backend, so those made inside get a backend of their own."""
    from gpuact.runtime import cuda

    with ExitStack() as stack:
        for name, value in tuning.items():
            stack.enter_context(mock.patch(f"gpuact.kernels.cuda.planning.{name}", value))
        cuda.device.cache_clear()
        stack.callback(cuda.device.cache_clear)
        yield
