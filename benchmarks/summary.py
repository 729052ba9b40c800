"""A run, as the terminal shows it."""

from collections import Counter
from statistics import geometric_mean

from benchmarks.cells import PEER_NAMES
from benchmarks.results import Record, Run
from benchmarks.targets import speedup, verdicts

CONTESTS = ("grid", "huge", "fused", "shapes")  # the suites that gpuact and its peers meet in on equal terms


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
    return f"{record.cell.suite:11} {record.cell!s:46} {lead:6} {figures}{' (crowded)' * record.crowded}"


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


def overview(run: Run) -> str:
    lines = ["", run.title]
    lines += [
        f"left out of {count} cells: {peer}: {reason}" for (peer, reason), count in absences(run).items()
    ]
    if contests := sorted(run.contested(*CONTESTS), key=speedup):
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
