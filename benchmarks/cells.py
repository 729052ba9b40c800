"""A cell is one thing to time; a contender is one way to do it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

DTYPES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
PEER_NAMES = {"numpy", "torch", "torch.compile", "jax", "onnxruntime", "cupy", "cupy.fuse"}
LESS_WORK = {("identity", "backward"): "the peer only copies dy, where gpuact also reads x to pass NaN on"}
"""Where the peers skip work that gpuact does, by op and direction."""


@dataclass(frozen=True)
class Cell:
    suite: str
    op: str
    direction: str  # "forward", "backward", "from_output", or "training": forward, then backward
    dtype: str
    shape: tuple[int, ...]
    variant: str = ""  # a range or a layout of the inputs
    device: str = "cpu"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decade(self) -> int:
        return round(math.log10(self.size))

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype]

    def __str__(self) -> str:
        shape = "×".join(map(str, self.shape))
        return f"{self.op} {self.direction} {self.dtype} {shape} {self.variant}".strip()


class Contender(NamedTuple):
    call: Callable[[], Any]
    setting: Callable[[], AbstractContextManager] = nullcontext  # holds while `call` is timed
    restore: Callable[[], Any] | None = None  # undoes `call`, off the clock

    def call_once(self) -> Any:
        with self.setting():
            return self.call()


Entrant = Callable[[Cell], Contender]
