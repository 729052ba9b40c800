"""What is measured: each suite is some cells, the entrants that race on them, and a meter."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from benchmarks import interfaces, meters
from benchmarks.cells import DTYPES, Cell, Entrant
from benchmarks.data import LAYOUTS, RANGES
from benchmarks.ops import ACTIVATIONS, BIASED, FUSED, GATED, SOFTMAXES, Shape
from benchmarks.peers import PEERS

BOTH = ("forward", "backward")
SINGLE = ("float32",)
COMMON = ("bfloat16", "float32")
GRID_OPS = (*ACTIVATIONS, *SOFTMAXES)
# By decade. Mostly odd, so that no library is spared its remainder loop.
SHAPES = {
    2: (4, 25),
    3: (7, 143),
    4: (33, 303),
    5: (129, 775),
    6: (977, 1024),
    7: (2441, 4097),
    8: (24415, 4096),
}
SMALL_CALL = (16, 16)
TRANSFORMER_SHAPES = ((64, 3072), (2048, 3072), (4096, 11008))
# 256 MiB in a 16-bit type, five times an H100's L2.
GPU_SHAPE = (2**14, 2**13)

OURS = {"gpuact": interfaces.plain}
OUT, TENSOR = {"out=": interfaces.with_out}, {"tensor": interfaces.on_tensors}
VJP = {"vjp": interfaces.through_vjp}
METHODS = OURS | OUT | {"in place": interfaces.in_place} | VJP


class Suite(NamedTuple):
    name: str
    cells: list[Cell]
    entrants: dict[str, Entrant]
    meter: meters.Meter = meters.host_time


def _cross(
    ops: Iterable[str],
    directions: Iterable[str],
    dtypes: Iterable[str],
    shapes: Iterable[Shape],
    variants: Iterable[str] = ("",),
) -> list[Cell]:
    # In this order, what a peer compiles for one cell serves the next ones too.
    crossed = product(ops, dtypes, variants, directions, shapes)
    return [
        Cell("", op, direction, dtype, shape, variant) for op, dtype, variant, direction, shape in crossed
    ]


def _peers(device: str, *names: str) -> dict[str, Entrant]:
    return {name: PEERS[device][name] for name in names}


def _cpu_suites() -> Iterator[Suite]:
    everyone, copy = OURS | PEERS["cpu"], {"copy": interfaces.copy}
    samples, mid_sizes = ("relu", "gelu", "softmax"), (SHAPES[5], SHAPES[7])

    grid = _cross(GRID_OPS, BOTH, DTYPES, [SHAPES[decade] for decade in range(2, 8)])
    yield Suite("grid", grid, everyone | copy)
    yield Suite("huge", _cross(samples, BOTH, COMMON, [SHAPES[8]]), everyone | copy)

    fused = _cross([*BIASED, "swiglu"], ["training"], COMMON, TRANSFORMER_SHAPES)
    fused += _cross(["geglu", "reglu", "glu", "prelu"], ["training"], SINGLE, TRANSFORMER_SHAPES[:2])
    yield Suite("fused", fused, everyone)

    rows = [(2**20 // length + 1, length) for length in (3, 10, 64, 50257, 2**21)]
    shapes = _cross(["relu", "gelu"], BOTH, SINGLE, [SHAPES[6]], LAYOUTS)
    shapes += _cross(["swiglu"], ["training"], SINGLE, [SHAPES[6]], ["halves"])
    shapes += _cross(["gelu"], BOTH, SINGLE, [SHAPES[5]], ["wide", "outliers"])
    shapes += _cross(["softmax"], BOTH, SINGLE, rows)
    shapes += _cross(["softmax_axis0"], BOTH, SINGLE, [SHAPES[6], (100003, 10)])
    shapes += _cross(["sigmoid", "tanh", *SOFTMAXES], ["from_output"], SINGLE, mid_sizes)
    shapes += _cross(["telu"], BOTH, SINGLE, [SHAPES[6]])
    yield Suite("shapes", shapes, everyone)

    yield Suite("methods", _cross(samples, BOTH, SINGLE, mid_sizes), METHODS | TENSOR)

    ranges = {spread: interfaces.on_range(spread) for spread in RANGES}
    yield Suite("ranges", _cross(GRID_OPS, BOTH, DTYPES, [SHAPES[5]]), OURS | ranges)

    scaling = _cross(["relu", "gelu"], BOTH, SINGLE, [(4883, 4096), (48830, 4096)])
    yield Suite("scaling", scaling, METHODS | copy | {"copy out=": interfaces.copy_with_out})

    yield Suite("overhead", _cross(["relu", "gelu"], BOTH, SINGLE, [SMALL_CALL]), everyone | OUT | TENSOR)

    dense = _cross(["dense_gelu", "relu_layer"], ["training"], SINGLE, [(256, 768, 3072)])
    yield Suite(
        "dense", dense, OURS | _peers("cpu", "numpy", "torch") | {"matmuls": interfaces.three_matmuls}
    )

    layers = (64, 256, 1024), (256, 768, 3072), (2048, 64, 3072)
    threads = {"gpuact": interfaces.after_matmul, "one thread": interfaces.after_matmul_on_one_thread}
    yield Suite("alternating", _cross(["dense_gelu"], ["forward"], SINGLE, layers), threads)

    processes = {"gpuact": interfaces.start_gpuact, "numba": interfaces.start_numba}
    yield Suite("startup", _cross(["gelu"], ["forward"], SINGLE, [SMALL_CALL]), processes)

    definition = {"gpuact": interfaces.newly_defined}
    yield Suite("compile", _cross(["telu"], ["forward"], SINGLE, [SMALL_CALL]), definition)

    yield Suite("memory", _cross(samples, BOTH, SINGLE, mid_sizes), METHODS, meters.peak_bytes)
    fused = _cross(["bias_gelu", "swiglu", "prelu"], ["training"], SINGLE, TRANSFORMER_SHAPES[1:2])
    yield Suite("fused-memory", fused, OURS | _peers("cpu", "numpy"), meters.peak_bytes)


def _cuda_suites() -> Iterator[Suite]:
    # `copyto` is the driver's memcpy, which `ndarray.copy` need not be.
    ours, events = OURS | {"copy": interfaces.copy_with_out}, meters.device_time
    everyone = ours | PEERS["cuda"]

    small = _cross(["relu", "gelu"], BOTH, SINGLE, [SMALL_CALL])
    yield Suite("overhead", small, OURS | OUT | TENSOR | _peers("cuda", "cupy", "torch"), meters.launch_time)

    relu = _cross(["relu"], BOTH, COMMON, [GPU_SHAPE])
    yield Suite("methods", relu, ours | VJP | _peers("cuda", "torch"), events)

    yield Suite("fused", _cross(FUSED, ["training"], COMMON, [(2**14, 11008)]), everyone, events)

    rows = [(2**27 // length, length) for length in (32, 1024, 4096, 8192, 16384, 32768, 65536, 2**18)]
    shapes = _cross(["softmax"], ["forward"], COMMON, rows)
    shapes += _cross(["softmax_axis0", "telu"], BOTH, SINGLE, [GPU_SHAPE])
    shapes += _cross(["gelu"], ["forward"], SINGLE, [GPU_SHAPE], LAYOUTS)
    yield Suite("shapes", shapes, everyone, events)

    tunings = {
        f"{threads}×{vectors}": interfaces.with_launch_shape(threads, vectors)
        for threads, vectors in product((128, 256, 512, 1024), (1, 2, 4))
    }
    tuned = _cross(["relu", "gelu", "swiglu", "bias_gelu"], BOTH, COMMON, [GPU_SHAPE])
    yield Suite("launch", tuned, ours | tunings, events)

    # The longest comes last, in case the run is cut short.
    yield Suite("grid", _cross([*GATED, *GRID_OPS], BOTH, DTYPES, [GPU_SHAPE]), everyone, events)


def suites(device: str) -> list[Suite]:
    return [
        suite._replace(cells=[replace(cell, suite=suite.name, device=device) for cell in suite.cells])
        for suite in (_cpu_suites() if device == "cpu" else _cuda_suites())
    ]
