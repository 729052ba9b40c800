"""The speed that the project holds itself to, each target with the figure that decides it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.cells import Cell
from benchmarks.ops import BIASED, GATED
from benchmarks.results import Record, Run

Figure = Callable[[Record], float]

FROM_1E3, FROM_1E4 = range(3, 9), range(4, 9)
CORE = ("relu", "gelu", "gelu_tanh")
MEMORY_BOUND = ("relu", "leaky_relu", "relu6", "thresholded_relu", "hardtanh", "identity")


class Verdict(NamedTuple):
    target: str
    bound: str
    figure: float
    met: bool
    where: str  # the worst cell, or how many were averaged


def speedup(record: Record) -> float:
    return record.speedup


def ratio(numerator: str, denominator: str = "gpuact") -> Figure:
    return lambda record: record[numerator] / record[denominator]


def copy_rate(record: Record) -> float:
    """Bytes moved per second, as a share of a plain copy's."""
    inputs, cell = 2 if record.cell.op in GATED else 1, record.cell
    arrays = inputs + 1 if cell.direction == "forward" else 2 * inputs + 1
    return arrays / 2 * record["copy"] / record["gpuact"]


def _figures(records: Iterable[Record], figure: Figure) -> Iterator[tuple[float, str]]:
    for record in records:
        with suppress(KeyError):  # an entrant that the figure needs did not run
            yield figure(record), str(record.cell)


def at_least(target: str, bound: float, records: list[Record], figure: Figure) -> Iterator[Verdict]:
    if worst := min(_figures(records, figure), default=None):
        yield Verdict(target, f"≥ {bound:g}", worst[0], worst[0] >= bound, worst[1])


def at_most(target: str, bound: float, records: list[Record], figure: Figure) -> Iterator[Verdict]:
    if worst := max(_figures(records, figure), default=None):
        yield Verdict(target, f"≤ {bound:g}", worst[0], worst[0] <= bound, worst[1])


def on_average(target: str, bound: float, records: list[Record]) -> Iterator[Verdict]:
    if records:
        mean = geometric_mean(map(speedup, records))
        yield Verdict(target, f"≥ {bound:g}", mean, mean >= bound, f"{len(records)} cells")


def _elementwise(run: Run) -> Iterator[Verdict]:
    def grid(**fields: object) -> list[Record]:
        return run.contested("grid", "huge", **fields)

    yield from on_average("All ops from 10³: mean speed-up", 2, grid(decade=FROM_1E3))
    yield from at_least("All ops from 10⁴: speed-up", 0.9, grid(decade=FROM_1E4), speedup)
    yield from on_average("ReLU and GELU from 10³: mean speed-up", 1.2, grid(op=CORE, decade=FROM_1E3))
    yield from at_least("ReLU and GELU from 10⁴: speed-up", 0.7, grid(op=CORE, decade=FROM_1E4), speedup)
    yield from at_least(
        "float32 at 10⁵: speed-up on PyTorch", 1, grid(dtype="float32", decade=5), ratio("torch")
    )
    if run.setup["threads"] == 1:
        in_cache = grid(op=CORE[1:], dtype="float32", decade=(4, 5))
        yield from at_least("float32 GELU in cache: speed-up", 1.7, in_cache, speedup)
    bound = run.select("grid", "huge", op=MEMORY_BOUND, decade=(7, 8))
    yield from at_least("Memory-bound ops: share of a copy's rate", 0.9, bound, copy_rate)
    own = run.select("shapes", op="telu", direction="forward")
    yield from at_least("A user's activation: speed-up on NumPy", 3, own, ratio("numpy"))


def _steadiness(run: Run) -> Iterator[Verdict]:
    def slowest_range(record: Record) -> float:
        return max(record[spread] for spread in record.quartiles) / record["gpuact"]

    scaling = run.select("scaling")
    smaller = {
        (r.cell.op, r.cell.direction): r["gpuact"] / r.cell.size for r in scaling if r.cell.decade == 7
    }

    def growth(record: Record) -> float:
        return record["gpuact"] / record.cell.size / smaller[record.cell.op, record.cell.direction]

    larger = run.select("scaling", decade=8)
    yield from at_most("Time per element at ten times the size (10% for noise)", 1.1, larger, growth)
    yield from at_most("Time on any range of inputs, over N(0, 1)", 3, run.select("ranges"), slowest_range)
    if run.setup["threads"] > 1:
        target = "Between matmuls: speed-up of all threads on one"
        yield from at_least(target, 1, run.select("alternating"), ratio("one thread"))


def _fused(run: Run) -> Iterator[Verdict]:
    def compiled(record: Record) -> float:
        return min(record["torch.compile"], record["jax"]) / record["gpuact"]

    ops, name = (*BIASED, "swiglu"), "bias_act and swiglu"
    both = run.select("fused", op=ops)
    small, large = (run.select("fused", op=ops, decade=decades) for decades in (5, (7, 8)))
    yield from at_least(f"{name} in cache: speed-up on PyTorch", 2, small, ratio("torch"))
    yield from at_least(f"{name} out of cache: speed-up on PyTorch", 1.5, large, ratio("torch"))
    yield from at_least(f"{name}: speed-up on NumPy", 3, both, ratio("numpy"))
    yield from at_least(f"{name}: speed-up on torch.compile and jax.jit", 1, both, compiled)
    pullbacks = run.select("scaling", op="relu", direction="backward")
    yield from at_least("relu's pullback: speed-up on backward", 1.2, pullbacks, ratio("gpuact", "vjp"))
    yield from at_most(
        "dense: time over its three matmuls", 1.1, run.select("dense"), ratio("gpuact", "matmuls")
    )


def _overheads(run: Run) -> Iterator[Verdict]:
    small = run.select("overhead", op="relu", direction="forward")
    yield from at_most("relu on 256 elements: time over torch.relu", 1, small, ratio("gpuact", "torch"))
    calls = run.select("overhead")
    yield from at_most("A tensor's extra cost, µs", 15, calls, lambda r: 1e6 * (r["tensor"] - r["gpuact"]))
    yield from at_most("Start-up: time over bare Numba", 2, run.select("startup"), ratio("gpuact", "numba"))
    yield from at_most("A new activation's first call, s", 1, run.select("compile"), lambda r: r["gpuact"])


def _memory(run: Run) -> Iterator[Verdict]:
    def in_inputs(entrant: str, results: Callable[[Cell], int]) -> Figure:
        return lambda record: record[entrant] / record.cell.nbytes - results(record.cell)

    large = run.select("memory", decade=7)
    yield from at_most(
        "Allocated with out= or in place, KB", 16, large, lambda r: max(r["out="], r["in place"]) / 1e3
    )
    masked = run.select("memory", op="relu", direction="forward", decade=7)
    yield from at_most("Kept by relu.vjp, in inputs (1/32)", 0.032, masked, in_inputs("vjp", lambda cell: 1))
    temporaries = in_inputs("gpuact", lambda cell: 3 if cell.op in GATED else 2)
    yield from at_most("Temporaries of a fused op, in inputs", 0.25, run.select("fused-memory"), temporaries)


def _gpu(run: Run) -> Iterator[Verdict]:
    narrow = run.select("grid", dtype=("float16", "bfloat16", "float32"))
    flat = [record for record in narrow if "softmax" not in record.cell.op]
    yield from at_least("Elementwise and gated: share of a copy's rate", 0.92, flat, copy_rate)
    yield from at_least("Elementwise and gated: speed-up on PyTorch", 1, flat, ratio("torch"))
    softmaxes = run.select("shapes", op="softmax")
    rows = [record for record in softmaxes if 2**14 <= record.cell.nbytes // record.cell.shape[0] <= 2**17]
    yield from at_least("Softmax on rows of 16 to 128 KB: share of a copy's rate", 0.9, rows, copy_rate)
    smooth = [record for record in narrow if record.cell.op in ("gelu", "silu")]
    yield from at_least("GELU and SiLU: speed-up on CuPy", 3, smooth, ratio("cupy"))
    biased, gated = run.select("fused", op=BIASED), run.select("fused", op="swiglu")
    yield from at_least("bias_act: speed-up on PyTorch", 1.4, biased, ratio("torch"))
    yield from at_least("swiglu: speed-up on PyTorch", 1.55, gated, ratio("torch"))
    yield from at_least(
        "bias_act and swiglu: speed-up on torch.compile", 1, biased + gated, ratio("torch.compile")
    )
    pullbacks = run.select("methods", direction="backward")
    yield from at_least("relu's pullback: speed-up on PyTorch", 1.35, pullbacks, ratio("torch", "vjp"))
    yield from at_most(
        "Host time of a small call, µs", 10, run.select("overhead"), lambda r: 1e6 * r["gpuact"]
    )


def verdicts(run: Run) -> list[Verdict]:
    """A verdict on each target that the run has cells for."""
    groups = (
        [_gpu] if run.setup["device"] == "cuda" else [_elementwise, _steadiness, _fused, _overheads, _memory]
    )
    return [verdict for group in groups for verdict in group(run)]
