"""A run, as the terminal shows it."""

from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.cells import DTYPES, PEER_NAMES
from benchmarks.markdown import table
from benchmarks.results import Record, Run
from benchmarks.targets import FROM_1E3, speedup, verdicts

# The suites in which gpuact and its peers meet on equal terms, under the names that the docs give them.
CONTESTS = {
    "Every activation, from 10³ elements": ("grid", "huge"),
    "Bias, gates and PReLU, in training": ("fused",),
    "Snake and DyT as users' formulas, in training": ("learnable",),
    "`ga.grad`": ("derivatives",),
    "Softmax and log-softmax, by row length": ("rows",),
    "Causal softmax, in training": ("causal",),
    "Cross-entropy, in training": ("loss",),
    "Views, other axes and other inputs": ("shapes", "ragged"),
    "Tensors through autograd": ("autograd",),
    "`relu.inplace` through autograd": ("inplace",),
    "Channels-last tensors": ("channels-last",),
    "Inside `torch.compile`": ("compiled",),
}
PUBLISHED = [suite for suites in CONTESTS.values() for suite in suites]
SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def quantity(record: Record, entrant: str) -> str:
    """An entrant's median, with its unit."""
    value = record[entrant]
    units = (
        {"MB": 1e6, "KB": 1e3, "B": 1} if "memory" in record.cell.suite else {"s": 1, "ms": 1e-3, "µs": 1e-6}
    )
    unit = next((unit for unit, size in units.items() if value >= size), [*units][-1])
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}"


def line(record: Record) -> str:
    lead = f"{record.speedup:5.2f}×" if record.fastest_peer and "gpuact" in record.quartiles else ""
    figures = ", ".join(f"{entrant} {quantity(record, entrant)}" for entrant in record.quartiles)
    notes = " (the peers do less)" * bool(record.less_work and lead) + " (crowded)" * record.crowded
    return f"{record.cell.suite:13} {record.cell!s:46} {lead:6} {figures}{notes}"


def failures(run: Run) -> list[str]:
    """Errors in anything but a peer."""
    return [
        f"{cell}, {entrant}: {reason}"
        for cell, record in run.records.items()
        for entrant, reason in record.left_out.items()
        if entrant not in PEER_NAMES
    ]


def absences(run: Run) -> Counter[tuple[str, str]]:
    """In how many cells each peer was left out, by reason."""
    return Counter(
        item for record in run.records.values() for item in record.left_out.items() if item[0] in PEER_NAMES
    )


def caveats(run: Run) -> list[str]:
    crowded = sum(record.crowded for record in run.records.values())
    advice = "`--save --resume` measures them again"
    return [f"Another process was running during {crowded} cells. {advice}."] if crowded else []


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
    yield "Speed-up on the fastest peer: a geometric mean, with the worst cell in brackets."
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


def overview(run: Run) -> str:
    lines = ["", run.title, *(block + "\n" for block in _grid(run))]
    lines += [
        f"left out of {count} cells: {peer}: {reason}" for (peer, reason), count in absences(run).items()
    ]
    if contests := sorted(run.contested(*PUBLISHED), key=speedup):
        mean = geometric_mean(map(speedup, contests))
        lines += [
            f"{mean:.2f}× the fastest peer over {len(contests)} cells. The worst:",
            *map(line, contests[:10]),
        ]
    lines += [
        f"{'met' if met else 'MISSED':6} {target} {bound}: {figure:.3g} ({where})"
        for target, bound, figure, met, where in verdicts(run)
    ]
    if failed := failures(run):
        lines += [f"FAILED {len(failed)} times:", *failed[:10]]
    return "\n".join(lines + caveats(run))
