"""Write the tables of docs/speed.md and docs/accuracy.md, and the chart, from the saved results."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks import chart
from benchmarks.accuracy import BOUNDS, LIBRARIES, describe_error, saved_rows
from benchmarks.cells import DTYPES
from benchmarks.markdown import fill, provenance, table
from benchmarks.ops import ACTIVATIONS, OPS, SOFTMAXES
from benchmarks.results import FOLDER, Record, Run, saved_setup
from benchmarks.summary import CONTESTS, absences, caveats, failures, quantity
from benchmarks.targets import FROM_1E3, speedup, verdicts

LOSSES_SHOWN = 20
SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
PEER_NOTES = (
    "∞ is a NaN or an infinity where the result is finite. † marks the textbook formula, where a library"
    " has no function of its own. The other libraries' gradients are not judged at kinks, where"
    " conventions differ."
)
METHOD = (
    "A figure is the median of a library's best turn. The libraries take turns on the same values and"
    " cores, each with arrays of its own type, and each allocates its result. No autograd is timed. A"
    " backward cell starts from x and dy, so a peer whose kernel needs y computes it first; the"
    " `from_output` cells give y to all. NumPy computes 16-bit types in float32, and PyTorch is given huge"
    " pages, as NumPy has by default."
)
# The suites that are shown cell by cell.
LISTED = {
    "huge": "10⁸ elements",
    "fused": "Fused ops, forward plus backward",
    "dense": "Dense layers, forward plus backward",
    "shapes": "Other layouts, axes and inputs",
    "methods": "Other ways to call (in a backward row, `vjp` is the pullback)",
    "scaling": "Out of cache",
    "overhead": "Small calls",
    "alternating": "A matmul, then GELU",
    "startup": "Import and first call",
    "fused-memory": "Peak memory of a forward and backward pass",
    "launch": "Threads per block × vectors per thread",
}


def _spread(records: list[Record]) -> str:
    speedups = list(map(speedup, records))
    return f"{geometric_mean(speedups):.2f} ({min(speedups):.2f})" if speedups else ""


def _grid(run: Run) -> Iterator[str]:
    def spread(**fields: object) -> str:
        return _spread(run.contested("grid", "huge", **{"decade": FROM_1E3} | fields))

    if not (records := run.contested("grid", "huge")):
        return
    dtypes = [dtype for dtype in DTYPES if run.contested("grid", dtype=dtype)]
    decades = sorted({record.cell.decade for record in records})
    yield "### Speed-up on the fastest peer"
    yield "Each entry is a geometric mean, with the worst cell in brackets."
    columns = {dtype: {"dtype": dtype} for dtype in dtypes} | ({"all": {}} if len(dtypes) > 1 else {})
    sizes = {f"10{str(decade).translate(SUPERSCRIPTS)}": decade for decade in decades} | {
        "10³ and up": FROM_1E3
    }
    rows = [[size, *(spread(decade=d, **fields) for fields in columns.values())] for size, d in sizes.items()]
    yield table(["elements", *columns], rows)
    columns = {direction: {"direction": direction} for direction in ("forward", "backward")} | columns
    ops = dict.fromkeys(record.cell.op for record in records)
    rows = [[op, *(spread(op=op, **fields) for fields in columns.values())] for op in ops]
    yield table(["from 10³ elements", *columns], rows)


def _losses(run: Run) -> Iterator[str]:
    contests = run.contested(*CONTESTS)
    if losses := sorted((record for record in contests if record.speedup < 1), key=speedup):
        yield "### Losses"
        yield f"A peer is faster in {len(losses)} of {len(contests)} cells. The largest gaps:"
        rows = [
            [
                str(r.cell),
                quantity(r, "gpuact"),
                r.fastest_peer,
                quantity(r, r.fastest_peer),
                f"{r.speedup:.2f}",
            ]
            for r in losses[:LOSSES_SHOWN]
        ]
        yield table(["cell", "gpuact", "fastest peer", "its time", "speed-up"], rows)


def _listings(run: Run) -> Iterator[str]:
    for suite, title in LISTED.items():
        if records := run.select(suite):
            entrants = list(dict.fromkeys(entrant for record in records for entrant in record.quartiles))
            rows = [
                [str(r.cell), *(quantity(r, e) if e in r.quartiles else "" for e in entrants)]
                for r in records
            ]
            yield f"### {title}"
            yield table(["cell", *entrants], rows)


def _speed(run: Run) -> Iterator[str]:
    yield f"## {run.title}"
    yield provenance(run.setup)
    yield from caveats(run)
    yield "### Targets"
    yield table(
        ["target", "bound", "measured", "", "worst cell, or cells averaged"],
        (
            [v.target, v.bound, f"{v.figure:.3g}", "met" if v.met else "**missed**", v.where]
            for v in verdicts(run)
        ),
    )
    yield from _grid(run)
    yield from _losses(run)
    yield from _listings(run)
    absent = [f"- {peer}, in {count} cells: {reason}" for (peer, reason), count in absences(run).items()]
    if absent := absent + [f"- {failure}" for failure in failures(run)]:
        yield "### Left out"
        yield "\n".join(absent)


def _accuracy(path: Path) -> Iterator[str]:
    setup, rows = saved_setup(path), saved_rows(path)
    libraries = [library for library in LIBRARIES if any(key[2] == library for key in rows)]

    def error(op: str, case: str, library: str) -> str:
        if (op, case, library) not in rows:
            return ""
        native = library == "gpuact" or getattr(OPS[op], library)
        return describe_error(rows[op, case, library]) + ("" if native else " †")

    def errors(op: str, case: str) -> list[str]:
        return [error(op, case, library) for library in libraries]

    stride = max((row["stride"] for row in rows.values() if row["op"] in ACTIVATIONS), default=1)
    inputs = "every finite float32" if stride == 1 else f"one finite float32 in {stride:,}"
    yield f"## Measured on the {'GPU' if setup['device'] == 'cuda' else 'CPU'}"
    yield provenance(setup)
    if len(libraries) > 1:
        yield PEER_NOTES
    for case, bound in BOUNDS.items():
        yield f"### {case.capitalize()}"
        yield f"The worst error in units over {inputs}, and an input that has it. gpuact's bound is {bound}."
        yield table(
            ["op", *libraries], ([op, *errors(op, case)] for op in ACTIVATIONS if any(errors(op, case)))
        )
    if cases := dict.fromkeys((op, case) for op, case, _ in rows if op in SOFTMAXES):
        yield "### Softmax"
        yield "The worst error of any element in float32 ULPs, over about four million seeded elements."
        yield table(["op", "rows", *libraries], ([op, case, *errors(op, case)] for op, case in cases))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER)
    parser.add_argument("--docs", type=Path, default=FOLDER.parents[1] / "docs")
    options = parser.parse_args()
    runs = [Run.load(path) for path in options.results.glob("speed-*.jsonl")]
    runs.sort(key=lambda run: (run.setup["device"], -run.setup["threads"]))
    if runs:
        chart.draw(runs[0], options.docs / "speed.png")
        picture = "![The speed-up on the fastest peer in every cell](speed.png)"
        fill(options.docs / "speed.md", [picture, METHOD, *(block for run in runs for block in _speed(run))])
    if sweeps := sorted(options.results.glob("accuracy-*.jsonl")):
        fill(options.docs / "accuracy.md", (block for path in sweeps for block in _accuracy(path)))


if __name__ == "__main__":
    main()
