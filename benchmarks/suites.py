"""What is measured: each suite is some cells, the entrants that race on them, and a meter."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from types import ModuleType
from typing import NamedTuple

import torch

import gpuact
from benchmarks import autograd, interfaces, meters, tunings
from benchmarks.activations import ACTIVATIONS, DERIVATIVES
from benchmarks.cells import DTYPES, Cell, Entrant
from benchmarks.data import RANGES
from benchmarks.fused import BIASED, FUSED, GATED
from benchmarks.ops import OPS
from benchmarks.peers import PEERS
from benchmarks.rows import SOFTMAXES
from benchmarks.vocabulary import Shape

BOTH = ("forward", "backward")
TRAINING = ("training",)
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
SAMPLES = ("relu", "gelu", "softmax")
MID_SIZES = (SHAPES[5], SHAPES[7])
SMALL_CALL = (16, 16)
TRANSFORMER_SHAPES = ((64, 3072), (2048, 3072), (4096, 11008))
VIEWS = ("halves", "stepped", "transposed")
MEMORY_BOUND = ("relu", "leaky_relu", "relu6", "thresholded_relu", "hardtanh", "identity")
# Classes, attention lengths and vocabularies of real models.
ROW_LENGTHS = (10, 64, 197, 1000, 4097, 32000, 50257, 128256, 262144)
# 256 MiB in a 16-bit type, five times an H100's L2.
GPU_SHAPE = (2**14, 2**13)

OURS = {"gpuact": interfaces.plain}
OUT, TENSOR = {"out=": interfaces.with_out}, {"tensor": interfaces.on_tensors}
VJP = {"vjp": interfaces.through_vjp}
METHODS = OURS | OUT | {"in place": interfaces.in_place} | VJP
ONE_GO = {"value_and_grad": interfaces.value_and_grad}
COMPILED = {
    "gpuact": autograd.ours_compiled,
    "torch.compile": autograd.theirs_compiled,
    "eager": autograd.ours,
}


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


def _rows(size: int, lengths: Iterable[int]) -> list[Shape]:
    return [(-(-size // length), length) for length in lengths]


def _attention(size: int, lengths: Iterable[int]) -> list[Shape]:
    """Heads, queries and keys: square where the size allows, and otherwise the last queries of one head."""
    return [(max(1, rows // keys), min(rows, keys), keys) for rows, keys in _rows(size, lengths)]


def _grid(dtypes: Iterable[str]) -> list[Cell]:
    return _cross(GRID_OPS, BOTH, dtypes, [SHAPES[decade] for decade in range(2, 8)])


def _contests(baseline: dict[str, Entrant]) -> Iterator[Suite]:
    """gpuact on NumPy arrays, against every peer."""
    everyone = OURS | PEERS["cpu"]

    yield Suite("grid", _grid(DTYPES), everyone | baseline)
    yield Suite("huge", _cross(SAMPLES, BOTH, COMMON, [SHAPES[8]]), everyone)

    fused = _cross([*BIASED, "swiglu"], TRAINING, COMMON, TRANSFORMER_SHAPES)
    fused += _cross(["geglu", "reglu", "glu", "prelu"], TRAINING, SINGLE, TRANSFORMER_SHAPES[:2])
    yield Suite("fused", fused, everyone)

    rows = [(2**20 // length + 1, length) for length in (3, 10, 64, 50257, 2**21)]
    shapes = _cross(["relu", "gelu"], BOTH, SINGLE, [SHAPES[6]], VIEWS)
    shapes += _cross(["swiglu"], TRAINING, SINGLE, [SHAPES[6]], ["halves"])
    shapes += _cross(["gelu"], BOTH, SINGLE, [SHAPES[5]], ["wide", "outliers"])
    shapes += _cross(["softmax"], BOTH, SINGLE, rows)
    shapes += _cross(["softmax_axis0"], BOTH, SINGLE, [SHAPES[6], (100003, 10)])
    shapes += _cross(["sigmoid", "tanh", *SOFTMAXES], ["from_output"], SINGLE, MID_SIZES)
    shapes += _cross(["telu"], BOTH, SINGLE, [SHAPES[6]])
    yield Suite("shapes", shapes, everyone)

    learnable = _cross(["snake"], TRAINING, SINGLE, [(2, 96, 1001), (4, 256, 1024), (8, 512, 4097)])
    learnable += _cross(["dyt"], TRAINING, SINGLE, [(197, 768), (1024, 1024), (4097, 4096)])
    yield Suite("learnable", learnable, everyone)

    yield Suite("derivatives", _cross(DERIVATIVES, BOTH, SINGLE, [SHAPES[4], *MID_SIZES]), everyone)

    yield Suite("rows", _cross(SOFTMAXES, BOTH, COMMON, _rows(2**21, ROW_LENGTHS)), everyone)
    causal = _cross(["causal_softmax"], TRAINING, COMMON, _attention(2**21, ROW_LENGTHS))
    yield Suite("causal", causal, everyone)
    loss = _cross(["cross_entropy"], TRAINING, COMMON, [*_rows(2**21, ROW_LENGTHS), (256, 128256)])
    yield Suite("loss", loss, everyone | ONE_GO)


def _tensor_suites(older: ModuleType | None) -> Iterator[Suite]:
    """gpuact on tensors, against PyTorch."""
    recorded = {"gpuact": autograd.ours, "torch": autograd.theirs}

    catalogue = [op for op in GRID_OPS if OPS[op].torch]
    yield Suite("autograd", _cross(catalogue, TRAINING, SINGLE, [SHAPES[5], SHAPES[6], SHAPES[7]]), recorded)

    baseline = {"baseline": partial(autograd.ours, package=older)} if older else {}
    small = _cross(["relu", "gelu"], ["forward", "training"], SINGLE, [SMALL_CALL])
    yield Suite("recording", small, recorded | baseline)

    in_place = {"gpuact": autograd.in_place(gpuact.relu.inplace), "torch": autograd.in_place(torch.relu_)}
    yield Suite("inplace", _cross(["relu"], TRAINING, SINGLE, [SHAPES[5], SHAPES[6], SHAPES[7]]), in_place)

    maps = _cross(["relu", "silu"], BOTH, COMMON, [(2, 256, 14, 14), (16, 64, 56, 56)], ["channels-last"])
    tensors = {"gpuact": interfaces.on_tensors} | _peers("cpu", "torch", "torch.compile")
    yield Suite("channels-last", maps, tensors)

    calls = _cross(["gelu", "swiglu", "cross_entropy"], TRAINING, SINGLE, TRANSFORMER_SHAPES[:2])
    yield Suite("compiled", calls, COMPILED)


def _cpu_suites(older: ModuleType | None) -> Iterator[Suite]:
    everyone, copy = OURS | PEERS["cpu"], {"copy": interfaces.copy}
    baseline = {"baseline": partial(interfaces.plain, package=older)} if older else {}

    yield from _contests(baseline)
    yield from _tensor_suites(older)

    bound = _cross(MEMORY_BOUND, BOTH, DTYPES, [SHAPES[7]]) + _cross(["relu"], BOTH, COMMON, [SHAPES[8]])
    yield Suite("bandwidth", bound, OURS | copy)

    yield Suite("methods", _cross(SAMPLES, BOTH, SINGLE, MID_SIZES), METHODS | TENSOR)

    ranges = {spread: interfaces.on_range(spread) for spread in RANGES}
    yield Suite("ranges", _cross(GRID_OPS, BOTH, DTYPES, [SHAPES[5]]), OURS | ranges)

    scaling = _cross(["relu", "gelu"], BOTH, SINGLE, [(4883, 4096), (48830, 4096)])
    yield Suite("scaling", scaling, METHODS | copy | {"copy out=": interfaces.copy_with_out})

    small = _cross(["relu", "gelu"], BOTH, SINGLE, [SMALL_CALL])
    yield Suite("overhead", small, everyone | OUT | TENSOR | baseline)

    dense = _cross(["dense_gelu", "relu_layer"], TRAINING, SINGLE, [(256, 768, 3072)])
    yield Suite(
        "dense", dense, OURS | _peers("cpu", "numpy", "torch") | {"matmuls": interfaces.three_matmuls}
    )

    layers = (64, 256, 1024), (256, 768, 3072), (2048, 64, 3072)
    threads = {"gpuact": interfaces.after_matmul, "one thread": interfaces.after_matmul_on_one_thread}
    yield Suite("alternating", _cross(["dense_gelu"], ["forward"], SINGLE, layers), threads)

    processes = {"gpuact": interfaces.start_gpuact, "numba": interfaces.start_numba}
    yield Suite("startup", _cross(["gelu"], ["forward"], SINGLE, [SMALL_CALL]), processes, meters.one_call)

    formulas = _cross(["telu", "dyt"], TRAINING, SINGLE, [(197, 768)])
    yield Suite("definition", formulas, {"gpuact": interfaces.newly_defined}, meters.one_call)

    yield Suite("memory", _cross(SAMPLES, BOTH, SINGLE, MID_SIZES), METHODS, meters.peak_bytes)
    fused = _cross(["bias_gelu", "swiglu", "prelu"], TRAINING, SINGLE, TRANSFORMER_SHAPES[1:2])
    fused += _cross(["snake"], TRAINING, SINGLE, [(2, 96, 1001), (8, 512, 4097)])
    fused += _cross(["dyt"], TRAINING, SINGLE, [(197, 768), (4097, 4096)])
    yield Suite("fused-memory", fused, OURS | _peers("cpu", "numpy"), meters.peak_bytes)
    loss = _cross(["cross_entropy"], ["forward"], COMMON, [(512, 32000)])
    overwriting = {"out=logits": interfaces.value_and_grad_in_place}
    yield Suite("loss-memory", loss, OURS | VJP | overwriting, meters.peak_bytes)


def _avx2_suites() -> Iterator[Suite]:
    halves = _cross(["relu", "gelu", "silu"], BOTH, ["float16", "bfloat16"], [SHAPES[d] for d in range(3, 8)])
    yield Suite("grid", _grid(SINGLE) + halves, OURS | PEERS["cpu"])


def _cuda_suites() -> Iterator[Suite]:
    # `copyto` is the driver's memcpy, which `ndarray.copy` need not be.
    ours, events = OURS | {"copy": interfaces.copy_with_out}, meters.device_time
    everyone = ours | PEERS["cuda"]

    small = _cross(["relu", "gelu"], BOTH, SINGLE, [SMALL_CALL])
    yield Suite("overhead", small, OURS | OUT | TENSOR | _peers("cuda", "cupy", "torch"), meters.launch_time)

    recorded = {"gpuact": autograd.ours, "torch": autograd.theirs}
    yield Suite(
        "recording", _cross(["relu"], ["forward"], SINGLE, [SMALL_CALL]), recorded, meters.launch_time
    )

    relu = _cross(["relu"], BOTH, COMMON, [GPU_SHAPE])
    yield Suite("methods", relu, ours | VJP | _peers("cuda", "torch"), events)

    fused = _cross([*FUSED, "dyt"], TRAINING, COMMON, [(2**14, 11008)])
    yield Suite("fused", fused + _cross(["snake"], TRAINING, COMMON, [(32, 512, 8192)]), everyone, events)

    eager = ours | _peers("cuda", "torch")
    typical, narrow = ["relu", "gelu", "silu", "swiglu", *BIASED], ["float16", *COMMON]
    ragged = _cross(typical, BOTH, narrow, _rows(2**27, [49, 197, 50257]))
    yield Suite("ragged", ragged + _cross(typical, BOTH, narrow, [GPU_SHAPE], ["offset"]), eager, events)

    yield Suite("rows", _cross(SOFTMAXES, BOTH, COMMON, _rows(2**27, ROW_LENGTHS[2:])), eager, events)
    causal = _cross(["causal_softmax"], TRAINING, COMMON, _attention(2**27, [197, 1024, 8192]))
    yield Suite("causal", causal, everyone, events)
    loss = _cross(["cross_entropy"], TRAINING, COMMON, _rows(2**28, ROW_LENGTHS[3:]))
    upcast = {"torch upcast": autograd.theirs}
    yield Suite("loss", loss, eager | _peers("cuda", "torch.compile") | ONE_GO | upcast, events)

    yield Suite("derivatives", _cross(DERIVATIVES, BOTH, COMMON, [GPU_SHAPE]), eager, events)

    calls = _cross(["gelu", "swiglu", "cross_entropy"], TRAINING, ["bfloat16"], [GPU_SHAPE])
    yield Suite("compiled", calls, COMPILED | {"torch": autograd.theirs}, events)

    rows = [(2**27 // length, length) for length in (32, 1024, 4096, 8192, 16384, 32768, 65536, 2**18)]
    shapes = _cross(["softmax"], ["forward"], COMMON, rows)
    shapes += _cross(["softmax_axis0", "telu"], BOTH, SINGLE, [GPU_SHAPE])
    shapes += _cross(["gelu"], ["forward"], SINGLE, [GPU_SHAPE], VIEWS)
    yield Suite("shapes", shapes, everyone, events)

    for name, choices, cells in (
        ("maps", tunings.MAPS, _cross(["relu", "gelu", "swiglu"], BOTH, COMMON, [GPU_SHAPE])),
        ("sums", tunings.SUMS, _cross(BIASED, ["backward"], COMMON, _rows(2**27, [768, 11008]))),
        ("rows", tunings.ROWS, _cross(["softmax"], BOTH, COMMON, _rows(2**27, [197, 1024, 4096, 16384]))),
    ):
        tuned = {label: interfaces.tuned(tuning) for label, tuning in choices.items()}
        yield Suite(f"tuning-{name}", cells, ours | tuned, events)

    # The longest comes last, in case the run is cut short.
    yield Suite("grid", _cross([*GATED, *BIASED, *GRID_OPS], BOTH, DTYPES, [GPU_SHAPE]), everyone, events)


def suites(device: str, avx2: bool = False, older: ModuleType | None = None) -> list[Suite]:
    """`older` is another version of gpuact, to enter as "baseline"."""
    return [
        suite._replace(cells=[replace(cell, suite=suite.name, device=device) for cell in suite.cells])
        for suite in (_cuda_suites() if device == "cuda" else _avx2_suites() if avx2 else _cpu_suites(older))
    ]
