"""Turns a kernel, a variant and their arguments into a `Launch`."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..plan import Launch
from ..specs import BIT
from ..views import View
from . import compiler
from .driver import Device
from .variant import Variant


class Kernel:
    """One of `kernels.py`, loaded on a device, with the arguments that follow its addresses and numbers."""

    def __init__(
        self,
        device: Device,
        name: str,
        variant: Variant,
        options: tuple[int, ...],
        views: Sequence[View],
        *arguments: Any,
    ) -> None:
        fixed: list[int] = []
        example = _flatten(arguments, fixed)
        self.function, count = _load(device, name, variant, options, len(views), example)
        self.fixed = struct.pack(f"{len(fixed)}q", *fixed)
        self.variable = _packer(views, count, variant.spec.compute)
        self.device = device

    def launcher(self, blocks: int, threads: int, shared_bytes: int = 0) -> Launch:
        start, function, variable, fixed = self.device.launch, self.function, self.variable, self.fixed

        def launch(numbers: np.ndarray, buffers: Sequence[int]) -> None:
            start(function, blocks, threads, shared_bytes, variable(numbers, buffers) + fixed, buffers[-1])

        return launch

    def launcher_of_any_size(self, tile: int, phase: int, threads: int) -> Launch:
        """The size follows the stream, and replaces the last argument. A block takes `tile` elements."""
        start, function, variable, fixed = self.device.launch, self.function, self.variable, self.fixed[:-8]

        def launch(numbers: np.ndarray, buffers: Sequence[int]) -> None:
            parameters = variable(numbers, buffers) + fixed + buffers[-1].to_bytes(8, "little")
            start(function, -(-(buffers[-1] + phase) // tile), threads, 0, parameters, buffers[-2])

        return launch


def _flatten(arguments: tuple[Any, ...], flat: list[int]) -> tuple[Any, ...]:
    """Append the integers to `flat`, and give the same structure with zeros, which serves every size."""
    if type(arguments) is tuple and arguments and type(arguments[0]) is int:
        flat += arguments
        return (0,) * len(arguments)
    zeros: list[Any] = []
    for item in arguments:
        if type(item) is int:
            flat.append(item)
        zeros.append(0 if type(item) is int else _flatten(item, flat))
    return tuple.__new__(type(arguments), zeros)


def _packer(
    views: Sequence[View], count: int, compute: np.dtype
) -> Callable[[np.ndarray, Sequence[int]], bytes]:
    """The parameters that change from call to call: the addresses, then `count` numbers."""
    pack = struct.Struct(f"{len(views)}q").pack
    places = [(v.slot or 0, 0 if v.slot is None else 8 if v.dtype is BIT else 1, v.offset) for v in views]

    def parameters(numbers: np.ndarray, buffers: Sequence[int]) -> bytes:
        addresses = pack(*[buffers[slot] * scale + offset for slot, scale, offset in places])
        return addresses + _rounded(numbers.tobytes(), count, compute) if count else addresses

    return parameters


@functools.lru_cache(maxsize=512)
def _rounded(numbers: bytes, count: int, compute: np.dtype) -> bytes:
    with np.errstate(all="ignore"):
        return b"".join(
            x.tobytes().ljust(8, b"\0") for x in np.frombuffer(numbers, count=count).astype(compute)
        )


@functools.cache
def _load(
    device: Device,
    name: str,
    variant: Variant,
    options: tuple[int, ...],
    operands: int,
    example: tuple[Any, ...],
) -> tuple[Any, int]:
    """The kernel, and how many numbers it takes."""
    count, compute = variant.spec.recipe.numbers, variant.spec.compute
    fixed: list[int] = []
    arguments = (0,) * operands, (compute.type(0),) * count, *_flatten(example, fixed)
    ptx = compiler.ptx(name, variant, options, arguments, options[0] if options else variant.most_threads)
    entry, parameters = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)[0]
    # The driver checks nothing.
    widths = [int(width) // 8 for width in re.findall(r"\.param\s+\.[a-z](\d+)", parameters)]
    assert widths == [8] * operands + [compute.itemsize] * count + [8] * len(fixed)
    return device.load(compiler.link(ptx, variant.capability), entry), count
