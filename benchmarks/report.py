"""Write the tables of docs/speed.md and docs/accuracy.md, and the chart, from the saved results."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from benchmarks import chart
from benchmarks.accuracy import BOUNDS, LIBRARIES, describe_error, saved_rows
from benchmarks.activations import ACTIVATIONS
from benchmarks.markdown import fill, provenance, table
from benchmarks.results import FOLDER, Record, Run, saved_setup
from benchmarks.row_errors import ROW_OPS
from benchmarks.suites import SHAPES
from benchmarks.summary import CONTESTS, PUBLISHED, caveats, failures, quantity
from benchmarks.targets import FROM_1E3, speedup, speedup_within_avx2

LOSSES_SHOWN = 15
TENSOR_SUITES = {"autograd": ", autograd", "inplace": ", in place", "compiled": ", compiled"}
METHOD = """\
- A cell is one op, direction, dtype and shape. Its peer is whichever is fastest there of NumPy with
  SciPy, PyTorch, `torch.compile`, `jax.jit` and ONNX Runtime; on a GPU, of CuPy, `cupy.fuse`, PyTorch and
  `torch.compile`. Tensors are compared with PyTorch alone. "In training" is forward plus backward.
- The libraries take turns on the same values and cores, each with arrays of its own type, and each
  allocates its result. A figure is the median of a library's best turn. A peer's result is checked first.
- Each peer has its fastest form: native kernels, hand-written gradients, and no autograd unless the row
  says so. A backward cell starts from x and dy, so a peer whose kernel needs y computes it first. In
  training, a peer keeps what saves it work. NumPy computes 16-bit types in float32, and PyTorch gets huge
  pages, as NumPy does by default."""
PEER_NOTES = (
    "∞ is a NaN or an infinity where the result is finite. † marks the textbook formula, where a library"
    " has no function of its own. The other libraries' gradients are not judged at kinks, where"
    " conventions differ."
)
ROW_NOTES = (
    "The worst error of any element, over about four million seeded float32 elements for each kind of row."
    " Values and the loss's gradient are in ULPs. A softmax's gradient is in ULPs or, where that is more, the"
    " effect of rounding dy, and is the worst for dy of noise, of ones, and of a single one at the peak."
)


def _published(run: Run, *suites: str) -> list[Record]:
    return run.contested(*suites, decade=FROM_1E3)


def _summary(runs: list[Run]) -> str:
    def row(title: str, speedups: list[float]) -> list[str]:
        extremes = f"{min(speedups):.2f}×", f"{max(speedups):.1f}×"
        return [title, f"**{geometric_mean(speedups):.2f}×**", *extremes, f"{len(speedups):,}"]

    def rows(run: Run) -> Iterator[list[str]]:
        suffix = "" if run is runs[0] else f" ({run.title})"
        if run.is_avx2:
            single = run.contested("grid", dtype="float32", decade=FROM_1E3)
            yield row(f"Every activation in float32{suffix}", list(map(speedup, single)))
            yield row(
                "– without ONNX Runtime, which keeps its AVX-512", list(map(speedup_within_avx2, single))
            )
            return
        for title, suites in CONTESTS.items():
            if records := _published(run, *suites):
                yield row(title + suffix, list(map(speedup, records)))
            if "grid" in suites and run is runs[0]:
                for field, value in (
                    ("op", "relu"),
                    ("op", "gelu"),
                    ("op", "silu"),
                    ("dtype", "float32"),
                    ("dtype", "bfloat16"),
                ):
                    if part := [record for record in records if getattr(record.cell, field) == value]:
                        yield row(f"– {value}", list(map(speedup, part)))

    header = [f"speed-up on the fastest peer ({runs[0].title})", "geometric mean", "worst", "best", "cells"]
    return table(header, (line for run in runs for line in rows(run)))


def _label(record: Record) -> str:
    return f"{record.cell}{TENSOR_SUITES.get(record.cell.suite, '')}{' †' * bool(record.less_work)}"


def _losses(runs: list[Run]) -> Iterator[str]:
    """Each op's worst cell in each direction, so that no one op fills the table."""
    counts, losses = [], []
    for run in runs:
        contests = _published(run, *PUBLISHED)
        lost = [record for record in contests if record.speedup < 1]
        counts.append(f"{len(lost)} of {len(contests):,} cells ({run.title})")
        losses += [(record, "" if run is runs[0] else f" ({run.title})") for record in lost]
    yield "## Losses"
    yield f"A peer is faster in {' and '.join(counts)}. The largest gaps, one for each op and direction:"
    worst: dict[tuple[str, str, str], Record] = {}
    for record, where in sorted(losses, key=lambda loss: loss[0].speedup):
        worst.setdefault((record.cell.op, record.cell.direction, where), record)
    shown = list(worst.items())[:LOSSES_SHOWN]
    rows = [
        [
            _label(r) + where,
            quantity(r, "gpuact"),
            f"{r.fastest_peer}, {quantity(r, r.fastest_peer)}",
            f"{r.speedup:.2f}×",
        ]
        for (*_, where), r in shown
    ]
    yield table(["cell", "gpuact", "fastest peer", "speed-up"], rows)
    for reason in dict.fromkeys(record.less_work for _, record in shown if record.less_work):
        yield f"† Less work: {reason}."


def _slow_pages(run: Run) -> Iterator[str]:
    """Says how much of the mean comes from cells in which PyTorch's time per element jumped."""

    def jumped(record: Record) -> bool:
        cell = record.cell
        smaller = run.records.get(replace(cell, suite="grid", shape=SHAPES[cell.decade - 1]))
        if not smaller or "torch" not in record.quartiles.keys() & smaller.quartiles:
            return False
        return record["torch"] > (100 if cell.decade == 7 else 30) * smaller["torch"]

    records = _published(run, "grid", "huge") if run.setup["device"] == "cpu" else []
    if count := sum(map(jumped, records)):
        mean = geometric_mean(min(r.speedup, 1) if jumped(r) else r.speedup for r in records)
        yield (
            "- From 10⁷ elements a peer's fresh pages can be very slow, while gpuact"
            f" [reuses its own](arrays.md#memory).\n  In {count} cells PyTorch's time jumped 30-fold from"
            f" the size below (100-fold at 10⁷).\n  With those as ties, the first row is {mean:.2f}×."
        )


def _speed(runs: list[Run]) -> Iterator[str]:
    yield "![The speed-up on the fastest peer in every cell](speed.png)"
    yield _summary(runs)
    yield from _losses(runs)
    yield "## Method"
    yield "\n".join([METHOD, *_slow_pages(runs[0])])
    for device in dict.fromkeys(run.setup["device"] for run in runs):
        setups = [run.setup for run in runs if run.setup["device"] == device]
        yield provenance(setups[0] | {"commands": [line for setup in setups for line in setup["commands"]]})
    for run in runs:
        yield from caveats(run)
        if failed := failures(run):
            yield f"gpuact failed {len(failed)} times ({run.title}), first in {failed[0]}"


def _accuracy(path: Path) -> Iterator[str]:
    setup, rows = saved_setup(path), saved_rows(path)

    def libraries(op: str, case: str, kind: str = "") -> list[str]:
        return [library for library in LIBRARIES if (op, case, kind, library) in rows]

    def error(op: str, case: str, library: str) -> str:
        if not (row := rows.get((op, case, "", library))):
            return ""
        return describe_error(row) + (
            "" if library == "gpuact" or getattr(ACTIVATIONS[op], library) else " †"
        )

    yield f"## Measured on the {'GPU' if setup['device'] == 'cuda' else 'CPU'}"
    yield provenance(setup)
    if any(library != "gpuact" for *_, library in rows):
        yield PEER_NOTES
    for case, bound in BOUNDS.items():
        if ops := [op for op in ACTIVATIONS if libraries(op, case)]:
            columns = max((libraries(op, case) for op in ops), key=len)
            stride = max(
                rows[op, case, "", library]["stride"] for op in ops for library in libraries(op, case)
            )
            inputs = "every finite float32" if stride == 1 else f"one finite float32 in {stride:,}"
            yield f"### {case.capitalize()}"
            yield f"The worst error in units over {inputs}, and an input that has it. The bound is {bound}."
            yield table(["op", *columns], ([op, *(error(op, case, name) for name in columns)] for op in ops))
    if kinds := list(dict.fromkeys(kind for _, _, kind, _ in rows if kind)):
        yield "### Softmax and the loss"
        yield ROW_NOTES
    for op in ROW_OPS if kinds else ():
        if columns := [
            (case, name) for case in ("forward", "backward") for name in libraries(op, case, kinds[0])
        ]:
            yield table(
                [f"{op} on rows of", *(f"{case}, {name}" for case, name in columns)],
                (
                    [kind, *(f"{rows[op, case, kind, name]['error']:.3g}" for case, name in columns)]
                    for kind in kinds
                ),
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER)
    parser.add_argument("--docs", type=Path, default=FOLDER.parents[1] / "docs")
    options = parser.parse_args()
    runs = [Run.load(path) for path in options.results.glob("speed-*.jsonl")]
    runs.sort(key=lambda run: (run.setup["device"], run.is_avx2, -run.setup["threads"]))
    if runs:
        chart.draw(runs[0], options.docs / "speed.png")
        fill(options.docs / "speed.md", _speed(runs))
    if sweeps := sorted(options.results.glob("accuracy-*.jsonl")):
        fill(options.docs / "accuracy.md", (block for path in sweeps for block in _accuracy(path)))


if __name__ == "__main__":
    main()
