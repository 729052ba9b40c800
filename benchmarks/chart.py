"""One picture of a run: the speed-up in every cell of the grid."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from benchmarks.results import Run
from benchmarks.targets import FROM_1E3

COLOURS = {"forward": "#0072b2", "backward": "#e69f00"}


def draw(run: Run, path: Path) -> None:
    records = run.contested("grid", "huge", decade=FROM_1E3)
    ops = list(dict.fromkeys(record.cell.op for record in records))
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="black", linewidth=0.8)
    for offset, (direction, colour) in zip((-0.17, 0.17), COLOURS.items(), strict=True):
        for place, op in enumerate(ops):
            if speedups := [r.speedup for r in records if (r.cell.op, r.cell.direction) == (op, direction)]:
                axes.scatter([place + offset] * len(speedups), speedups, 7, colour, alpha=0.45, linewidths=0)
                label = None if place else f"{direction}: mean and each dtype and size"
                axes.scatter(
                    place + offset, geometric_mean(speedups), 34, colour, edgecolors="black", label=label
                )
    axes.set_yscale("log", base=2)
    axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}×"), minor_locator=NullLocator())
    axes.set_xticks(range(len(ops)), ops, rotation=45, ha="right", rotation_mode="anchor")
    axes.set(title=f"Speed-up on the fastest peer ({run.title})", xlim=(-0.7, len(ops) - 0.3))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.3))
    figure.savefig(path, dpi=100)
