"""Check the entrants of one cell against each other, then measure them in turn."""

from typing import Any

import numpy as np
import torch

from benchmarks import machine
from benchmarks.cells import DTYPES, PEER_NAMES, Cell, Contender, Entrant
from benchmarks.data import as_array
from benchmarks.meters import LONG_CALL, Meter, host_time
from benchmarks.results import Record

GROSS_ERROR = {2: 0.05, 4: 1e-3, 8: 1e-6}  # by item size, relative in the 1-norm
# A peer this far behind the best one, with calls too long for it to be noise, gets no more turns.
HOPELESS_RATIO = 3
# Nor does one that was this far behind in both of its first two turns.
BEATEN_RATIO = 2


def _samples(result: Any) -> list[np.ndarray]:
    """A few thousand elements of each array in a result, on the host."""
    if isinstance(result, tuple | list):
        return [sample for part in result for sample in _samples(part)]
    array = as_array(result) if isinstance(result, torch.Tensor) else result
    on_device = type(array).__module__.startswith("cupy")
    flat = (array if on_device else np.asarray(array)).reshape(-1)
    bits = flat.view(f"i{flat.itemsize}")[:: flat.size // 4096 | 1].copy()
    return [(bits.get() if on_device else bits).view(flat.dtype)]


def _check(result: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> None:
    for got, want in zip(result, expected, strict=True):
        if got.dtype != want.dtype:
            raise TypeError(f"returns {got.dtype}")
        got, want = got.astype(float), want.astype(float)
        if not np.abs(got - want).sum() <= tolerance * np.abs(want).sum():
            raise ValueError("wrong result")


def _qualify(cell: Cell, entrants: dict[str, Entrant]) -> tuple[dict[str, Contender], dict[str, str]]:
    """Warm each entrant up. Return those that work and agree with gpuact, and why the others are out."""
    contenders, left_out, expected = {}, {}, None
    compare = not PEER_NAMES.isdisjoint(entrants)
    for name, entrant in entrants.items():
        try:
            contender = entrant(cell)
            result = contender.call_once()
            if name == "gpuact" and compare:
                expected = _samples(result)
            elif name in PEER_NAMES and expected:
                _check(_samples(result), expected, GROSS_ERROR[DTYPES[cell.dtype]])
            contenders[name] = contender
        except Exception as error:  # each library has its own errors for what it lacks
            left_out[name] = (str(error).strip() or type(error).__name__).splitlines()[0][:100]
    return contenders, left_out


def _quartiles(samples: list[float]) -> list[float]:
    return [float(f"{quartile:.4g}") for quartile in np.quantile(samples, [0.25, 0.5, 0.75])]


def race(cell: Cell, entrants: dict[str, Entrant], meter: Meter, rounds: int) -> Record:
    contenders, left_out = _qualify(cell, entrants)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    running, crowded = list(contenders), []
    for round_ in range(rounds):
        for name in running:
            machine.settle()
            crowded.append(meter is host_time and machine.is_crowded())
            with contenders[name].setting():
                turn = meter(contenders[name])
            # A turn is spoiled by a busy neighbour, or by a pool's thread landing on the caller's core.
            samples[name] = min(turn, samples[name] or turn, key=np.median)
        best = {name: min(samples[name]) for name in running if name in PEER_NAMES}
        fastest = min((np.median(samples[name]) for name in best), default=0)
        cutoff = BEATEN_RATIO * fastest if round_ else max(HOPELESS_RATIO * fastest, LONG_CALL)
        running = [name for name in reversed(running) if best.get(name, 0) <= cutoff]
    quartiles = {name: _quartiles(values) for name, values in samples.items()}
    return Record(cell, quartiles, left_out, crowded=3 * sum(crowded) > len(crowded))
