"""The speed that the project holds itself to, each target with the figure that decides it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.cells import PEER_NAMES, Cell
from benchmarks.fused import BIASED, GATED, LEARNABLE
from benchmarks.results import Record, Run
from benchmarks.rows import SOFTMAXES

Figure = Callable[[Record], float]

FROM_1E3, FROM_1E4 = range(3, 9), range(4, 9)
CORE = ("relu", "gelu", "gelu_tanh")
SHARED_MEMORY_BYTES = 227 * 1024  # what one block of an H100 can hold


class Verdict(NamedTuple):
    target: str
    bound: str
    figure: float
    met: bool
    where: str  # the worst cell, or how many were averaged


def speedup(record: Record) -> float:
    return record.speedup


def speedup_within_avx2(record: Record) -> float:
    """Without ONNX Runtime, which uses AVX-512 wherever there is any."""
    return (
        min(record[peer] for peer in PEER_NAMES - {"onnxruntime"} if peer in record.quartiles)
        / record["gpuact"]
    )


def ratio(numerator: str, denominator: str = "gpuact") -> Figure:
    return lambda record: record[numerator] / record[denominator]


def copy_rate(record: Record) -> float:
    """Bytes moved per second, as a share of a plain copy's."""
    inputs, cell = 2 if record.cell.op in GATED else 1, record.cell
    arrays = inputs + 1 if cell.direction == "forward" else 2 * inputs + 1
    if cell.op == "cross_entropy":  # forward reads the logits; backward reads them and writes their gradient
        arrays = 3
    return arrays / 2 * record["copy"] / record["gpuact"]


def _figures(records: Iterable[Record], figure: Figure) -> Iterator[tuple[float, str]]:
    for record in records:
        with suppress(KeyError):  # an entrant that the figure needs did not run
            yield figure(record), str(record.cell)


def _verdict(target: str, bound: str, worst_first: list[tuple[float, str]], misses: int) -> Verdict:
    figure, cell = worst_first[0]
    return Verdict(
        target,
        bound,
        figure,
        not misses,
        cell + f"; {misses} of {len(worst_first)} cells miss" * (misses > 0),
    )


def at_least(target: str, bound: float, records: list[Record], figure: Figure) -> Iterator[Verdict]:
    if figures := sorted(_figures(records, figure)):
        yield _verdict(target, f"≥ {bound:g}", figures, sum(value < bound for value, _ in figures))


def at_most(target: str, bound: float, records: list[Record], figure: Figure) -> Iterator[Verdict]:
    if figures := sorted(_figures(records, figure), reverse=True):
        yield _verdict(target, f"≤ {bound:g}", figures, sum(value > bound for value, _ in figures))


def on_average(
    target: str, bound: float, records: list[Record], figure: Figure = speedup
) -> Iterator[Verdict]:
    if values := [value for value, _ in _figures(records, figure)]:
        mean = geometric_mean(values)
        yield Verdict(target, f"≥ {bound:g}", mean, mean >= bound, f"{len(values)} cells")


def _elementwise(run: Run) -> Iterator[Verdict]:
    def grid(**fields: object) -> list[Record]:
        return run.contested("grid", "huge", **fields)

    yield from on_average("All ops from 10³: mean speed-up", 2.75, grid(decade=FROM_1E3))
    equal, unequal = (
        [r for r in grid(decade=FROM_1E4) if bool(r.less_work) == flag] for flag in (False, True)
    )
    yield from at_least("From 10⁴, where the peers do the same work: speed-up", 0.9, equal, speedup)
    yield from at_least("From 10⁴, where the peers do less: speed-up", 0.9, unequal, speedup)
    yield from on_average(
        "From 10³: mean speed-up on the baseline", 0.97, grid(decade=FROM_1E3), ratio("baseline")
    )
    yield from on_average("ReLU and GELU from 10³: mean speed-up", 1.2, grid(op=CORE, decade=FROM_1E3))
    yield from at_least("ReLU and GELU from 10⁴: speed-up", 0.7, grid(op=CORE, decade=FROM_1E4), speedup)
    yield from at_least(
        "float32 at 10⁵: speed-up on PyTorch", 1, grid(dtype="float32", decade=5), ratio("torch")
    )
    if run.setup["threads"] == 1:
        in_cache = grid(op=CORE[1:], dtype="float32", decade=(4, 5))
        yield from at_least("float32 GELU in cache: speed-up", 1.7, in_cache, speedup)
    yield from at_least("Memory-bound ops: share of a copy's rate", 0.9, run.select("bandwidth"), copy_rate)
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


def _learnable(run: Run) -> Iterator[Verdict]:
    yield from at_least("Snake and DyT: speed-up", 2.5, run.contested("learnable"), speedup)
    yield from at_least("ga.grad: speed-up", 0.9, run.contested("derivatives"), speedup)


def _rows(run: Run) -> Iterator[Verdict]:
    for suite, name in {"loss": "cross_entropy", "causal": "Causal softmax"}.items():
        yield from on_average(f"{name}: mean speed-up", 2.5, run.contested(suite))
        yield from at_least(f"{name}: speed-up", 1, run.contested(suite), speedup)
    for op in SOFTMAXES:
        in_grid = run.contested("grid", "huge", op=op, decade=FROM_1E3)
        yield from on_average(f"{op} in the grid: mean speed-up", 2.2, in_grid)
        yield from on_average(
            f"{op} on rows of 10 to 262,144: mean speed-up", 2.2, run.contested("rows", op=op)
        )
    plain = run.contested("grid", "huge", "rows", op=SOFTMAXES, decade=FROM_1E4)
    yield from at_least("softmax and log_softmax from 10⁴: speed-up", 0.9, plain, speedup)


def _beyond_the_grid(run: Run) -> Iterator[Verdict]:
    softmaxes = run.contested("shapes", "rows", op="softmax")
    groups = {
        "softmax on rows of 10 and 50,257": [r for r in softmaxes if r.cell.shape[-1] in (10, 50257)],
        "glu in cache": run.contested("fused", op="glu", decade=5),
        "Stepped views": run.contested("shapes", variant="stepped"),
        "Channels-last tensors": run.contested("channels-last"),
        "relu.inplace under autograd": run.contested("inplace"),
    }
    for name, records in groups.items():
        yield from at_least(f"{name}: speed-up", 0.9, records, speedup)


def _tensors(run: Run) -> Iterator[Verdict]:
    small = run.select("overhead", op="relu", direction="forward")
    yield from at_most(
        "relu on a 256-element tensor: time over torch.relu", 4, small, ratio("tensor", "torch")
    )
    recorded = run.select("recording", direction="forward")
    yield from at_most("Recording it: time over the baseline", 0.7, recorded, ratio("gpuact", "baseline"))
    yield from on_average("Through autograd from 10⁵: mean speed-up on PyTorch", 2, run.contested("autograd"))
    yield from at_least("Compiled calls: speed-up on torch.compile", 0.9, run.contested("compiled"), speedup)


def _overheads(run: Run) -> Iterator[Verdict]:
    small = run.select("overhead", op="relu", direction="forward")
    yield from at_most("relu on 256 elements: time over torch.relu", 1, small, ratio("gpuact", "torch"))
    calls = run.select("overhead")
    yield from at_most("A 256-element call: time over the baseline", 1.03, calls, ratio("gpuact", "baseline"))
    yield from at_most("A tensor's extra cost, µs", 15, calls, lambda r: 1e6 * (r["tensor"] - r["gpuact"]))
    yield from at_most("Start-up: time over bare Numba", 2, run.select("startup"), ratio("gpuact", "numba"))
    yield from at_most(
        "A new formula, forward and backward, s", 1, run.select("definition"), lambda r: r["gpuact"]
    )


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
    learnable = run.select("fused-memory", op=LEARNABLE)
    yield from at_most("Temporaries of Snake and DyT, in inputs", 1 / 16, learnable, temporaries)
    loss = run.select("loss-memory")
    for entrant, name, bound in (("out=logits", "value_and_grad(out=logits)", 0.05), ("vjp", "vjp", 0.01)):
        yield from at_most(
            f"Allocated by the loss's {name}, in logits", bound, loss, in_inputs(entrant, lambda _: 0)
        )


def _avx2(run: Run) -> Iterator[Verdict]:
    single = run.contested("grid", dtype="float32", decade=FROM_1E3)
    yield from on_average("float32 from 10³: mean speed-up", 2, single)
    yield from on_average(
        "The same without ONNX Runtime, which cannot be held to AVX2", 2, single, speedup_within_avx2
    )
    equal = [record for record in run.contested("grid", decade=FROM_1E4) if not record.less_work]
    yield from at_least("From 10⁴, without ONNX Runtime: speed-up", 0.9, equal, speedup_within_avx2)


def _fits_on_chip(cell: Cell) -> bool:
    arrays_read = 2 if cell.direction == "backward" else 1
    return arrays_read * cell.nbytes // cell.shape[0] <= SHARED_MEMORY_BYTES


def _gpu(run: Run) -> Iterator[Verdict]:
    narrow = run.select("grid", dtype=("float16", "bfloat16", "float32"))
    flat = [record for record in narrow if record.cell.op not in SOFTMAXES] + run.select("derivatives")
    ragged, name = run.select("ragged"), "Elementwise, biased and gated"
    yield from at_least(f"{name}: share of a copy's rate", 0.92, flat, copy_rate)
    yield from at_least(f"{name}, ragged or offset: share of a copy's rate", 0.85, ragged, copy_rate)
    yield from at_least(f"{name}: speed-up on PyTorch", 1, flat + ragged, ratio("torch"))
    rows = [
        record
        for record in run.select("rows", "loss", "shapes", op=[*SOFTMAXES, "cross_entropy"])
        if record.cell.shape[-1] >= 1000
    ]
    held, long = ([record for record in rows if _fits_on_chip(record.cell) == flag] for flag in (True, False))
    yield from at_least("Rows that fit on chip: share of a copy's rate", 0.9, held, copy_rate)
    yield from at_least("Rows that do not: share of a copy's rate", 0.65, long, copy_rate)
    yield from at_least(
        "cross_entropy: speed-up on PyTorch with upcast logits", 3, run.select("loss"), ratio("torch upcast")
    )
    smooth = [record for record in narrow if record.cell.op in ("gelu", "silu")]
    yield from at_least("GELU and SiLU: speed-up on CuPy", 3, smooth, ratio("cupy"))
    biased, gated = run.select("fused", op=BIASED), run.select("fused", op="swiglu")
    yield from at_least("bias_act: speed-up on PyTorch", 1.4, biased, ratio("torch"))
    yield from at_least("swiglu: speed-up on PyTorch", 1.55, gated, ratio("torch"))
    fused = run.select("fused", "causal", "loss")
    yield from at_least("Fused ops: speed-up on torch.compile", 1, fused, ratio("torch.compile"))
    pullbacks = run.select("methods", direction="backward")
    yield from at_least("relu's pullback: speed-up on PyTorch", 1.35, pullbacks, ratio("torch", "vjp"))
    calls = run.select("overhead")
    yield from at_most("Host time of a small call, µs", 10, calls, lambda r: 1e6 * r["gpuact"])
    yield from at_most("The same on tensors, µs", 15, calls, lambda r: 1e6 * r["tensor"])


def verdicts(run: Run) -> list[Verdict]:
    """A verdict on each target that the run has cells for."""
    cpu = [
        _elementwise,
        _steadiness,
        _fused,
        _learnable,
        _rows,
        _beyond_the_grid,
        _tensors,
        _overheads,
        _memory,
    ]
    groups = [_gpu] if run.setup["device"] == "cuda" else [_avx2] if run.is_avx2 else cpu
    return [verdict for group in groups for verdict in group(run)]
