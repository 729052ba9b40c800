"""What is measured: each suite is some cells, the entrants that race on them, and a meter."""

from collections.abc import Iterable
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


class Suite(NamedTuple):
    name: str
    cells: list[Cell]
    entrants: dict[str, Entrant]
    meter: meters.Meter


def _cross(
    ops: Iterable[str],
    directions: Iterable[str],
    dtypes: Iterable[str],
    shapes: Iterable[Shape],
    variants: Iterable[str] = ("",),
) -> list[tuple]:
    # In this order, what a peer compiles for one cell serves the next ones too.
    crossed = product(ops, dtypes, variants, directions, shapes)
    return [(op, direction, dtype, shape, variant) for op, dtype, variant, direction, shape in crossed]


def _suite(device: str, name: str, cells: list[tuple], entrants: dict, meter: meters.Meter) -> Suite:
    return Suite(name, [Cell(name, *cell, device) for cell in cells], entrants, meter)


def _cpu_suites() -> list[Suite]:
    def suite(name: str, cells: list[tuple], entrants: dict, meter: meters.Meter = meters.host_time) -> Suite:
        return _suite("cpu", name, cells, entrants, meter)

    ours = {"gpuact": interfaces.plain}
    against_peers = ours | PEERS["cpu"]
    against_copy = against_peers | {"copy": interfaces.copy}
    methods = ours | {
        "out=": interfaces.with_out,
        "in place": interfaces.in_place,
        "vjp": interfaces.through_vjp,
    }
    samples, mid_sizes = ("relu", "gelu", "softmax"), (SHAPES[5], SHAPES[7])
    row_lengths = [(2**20 // length + 1, length) for length in (3, 10, 64, 50257, 2**21)]
    return [
        suite(
            "grid", _cross(GRID_OPS, BOTH, DTYPES, [SHAPES[decade] for decade in range(2, 8)]), against_copy
        ),
        suite("huge", _cross(samples, BOTH, COMMON, [SHAPES[8]]), against_copy),
        suite(
            "fused",
            _cross([*BIASED, "swiglu"], ["training"], COMMON, TRANSFORMER_SHAPES)
            + _cross(["geglu", "reglu", "glu", "prelu"], ["training"], SINGLE, TRANSFORMER_SHAPES[:2]),
            against_peers,
        ),
        suite(
            "shapes",
            _cross(["relu", "gelu"], BOTH, SINGLE, [SHAPES[6]], LAYOUTS)
            + _cross(["swiglu"], ["training"], SINGLE, [SHAPES[6]], ["halves"])
            + _cross(["gelu"], BOTH, SINGLE, [SHAPES[5]], ["wide", "outliers"])
            + _cross(["softmax"], BOTH, SINGLE, row_lengths)
            + _cross(["softmax_axis0"], BOTH, SINGLE, [SHAPES[6], (100003, 10)])
            + _cross(["sigmoid", "tanh", *SOFTMAXES], ["from_output"], SINGLE, mid_sizes)
            + _cross(["telu"], BOTH, SINGLE, [SHAPES[6]]),
            against_peers,
        ),
        suite(
            "methods", _cross(samples, BOTH, SINGLE, mid_sizes), methods | {"tensor": interfaces.on_tensors}
        ),
        suite(
            "ranges",
            _cross(GRID_OPS, BOTH, DTYPES, [SHAPES[5]]),
            ours | {spread: interfaces.on_range(spread) for spread in RANGES},
        ),
        suite(
            "scaling",
            _cross(["relu", "gelu"], BOTH, SINGLE, [(4883, 4096), (48830, 4096)]),
            methods | {"copy": interfaces.copy, "copy out=": interfaces.copy_with_out},
        ),
        suite(
            "overhead",
            _cross(["relu", "gelu"], BOTH, SINGLE, [SMALL_CALL]),
            against_peers | {"out=": interfaces.with_out, "tensor": interfaces.on_tensors},
        ),
        suite(
            "dense",
            _cross(["dense_gelu", "relu_layer"], ["training"], SINGLE, [(256, 768, 3072)]),
            ours
            | {peer: PEERS["cpu"][peer] for peer in ("numpy", "torch")}
            | {"matmuls": interfaces.three_matmuls},
        ),
        suite(
            "alternating",
            _cross(
                ["dense_gelu"], ["forward"], SINGLE, [(64, 256, 1024), (256, 768, 3072), (2048, 64, 3072)]
            ),
            {"gpuact": interfaces.after_matmul, "one thread": interfaces.after_matmul_on_one_thread},
        ),
        suite(
            "startup",
            _cross(["gelu"], ["forward"], SINGLE, [SMALL_CALL]),
            {"gpuact": interfaces.start_gpuact, "numba": interfaces.start_numba},
        ),
        suite(
            "compile",
            _cross(["telu"], ["forward"], SINGLE, [SMALL_CALL]),
            {"gpuact": interfaces.newly_defined},
        ),
        suite("memory", _cross(samples, BOTH, SINGLE, mid_sizes), methods, meters.peak_bytes),
        suite(
            "fused-memory",
            _cross(["bias_gelu", "swiglu", "prelu"], ["training"], SINGLE, TRANSFORMER_SHAPES[1:2]),
            ours | {"numpy": PEERS["cpu"]["numpy"]},
            meters.peak_bytes,
        ),
    ]


def _cuda_suites() -> list[Suite]:
    def suite(
        name: str, cells: list[tuple], entrants: dict, meter: meters.Meter = meters.device_time
    ) -> Suite:
        return _suite("cuda", name, cells, entrants, meter)

    # `copyto` is the driver's memcpy, which `ndarray.copy` need not be.
    ours = {"gpuact": interfaces.plain, "copy": interfaces.copy_with_out}
    against_peers = ours | PEERS["cuda"]
    rows = [(2**27 // length, length) for length in (32, 1024, 4096, 8192, 16384, 32768, 65536, 2**18)]
    launch_shapes = product((128, 256, 512, 1024), (1, 2, 4))
    # The longest suite comes last, in case the run is cut short.
    return [
        suite(
            "overhead",
            _cross(["relu", "gelu"], BOTH, SINGLE, [SMALL_CALL]),
            {"gpuact": interfaces.plain, "out=": interfaces.with_out, "tensor": interfaces.on_tensors}
            | {peer: PEERS["cuda"][peer] for peer in ("cupy", "torch")},
            meters.launch_time,
        ),
        suite(
            "methods",
            _cross(["relu"], BOTH, COMMON, [GPU_SHAPE]),
            ours | {"vjp": interfaces.through_vjp, "torch": PEERS["cuda"]["torch"]},
        ),
        suite("fused", _cross(FUSED, ["training"], COMMON, [(2**14, 11008)]), against_peers),
        suite(
            "shapes",
            _cross(["softmax"], ["forward"], COMMON, rows)
            + _cross(["softmax_axis0", "telu"], BOTH, SINGLE, [GPU_SHAPE])
            + _cross(["gelu"], ["forward"], SINGLE, [GPU_SHAPE], LAYOUTS),
            against_peers,
        ),
        suite(
            "launch",
            _cross(["relu", "gelu", "swiglu", "bias_gelu"], BOTH, COMMON, [GPU_SHAPE]),
            ours
            | {
                f"{threads}×{vectors}": interfaces.with_launch_shape(threads, vectors)
                for threads, vectors in launch_shapes
            },
        ),
        suite("grid", _cross([*GATED, *GRID_OPS], BOTH, DTYPES, [GPU_SHAPE]), against_peers),
    ]


def suites(device: str) -> list[Suite]:
    return _cpu_suites() if device == "cpu" else _cuda_suites()
