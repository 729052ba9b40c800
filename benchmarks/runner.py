"""Run the cells that the command line selects."""

import multiprocessing
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import numpy as np

from benchmarks import machine, summary
from benchmarks.cells import PEER_NAMES, Cell
from benchmarks.data import release_operands
from benchmarks.race import race
from benchmarks.results import Run, append_line
from benchmarks.suites import Suite, suites

NO_DISK_CACHE = {"numpy", "torch", "jax", "onnxruntime"}


def _selected(options: Namespace) -> list[Suite]:
    def wanted(cell: Cell) -> bool:
        filters = {name: getattr(options, name) for name in ("suite", "op", "direction", "dtype", "decade")}
        return all(getattr(cell, name) in allowed for name, allowed in filters.items() if allowed)

    unwanted = set() if options.peer is None else PEER_NAMES - set(options.peer)
    selected = [
        suite._replace(cells=cells, entrants={k: v for k, v in suite.entrants.items() if k not in unwanted})
        for suite in suites(options.device)
        if (cells := list(filter(wanted, suite.cells)))
    ]
    return selected or sys.exit("No cell matches these filters.")


def measure(options: Namespace) -> int:
    """Print and save each cell as it is measured. The exit status says whether gpuact ran in all of them."""
    np.seterr(all="ignore")
    run = Run(machine.describe(options.device, "benchmarks") | {"threads": options.threads})
    name = "cuda" if options.device == "cuda" else f"cpu-{options.threads}"
    path = options.save and options.save / f"speed-{name}.jsonl"
    selected, saved = _selected(options), Run.load(path).records if options.resume else {}
    done = {cell: record for cell, record in saved.items() if not record.crowded}
    if path:
        append_line(path, {"setup": run.setup})
    with suppress(KeyboardInterrupt):
        for suite in selected:
            for cell in suite.cells:
                record = run.records[cell] = done.get(cell) or race(
                    cell, suite.entrants, suite.meter, options.rounds
                )
                print(summary.line(record), flush=True)
                if path and cell not in done:
                    append_line(path, record.as_line())
            release_operands(options.device)
    print(summary.overview(run))
    return int(bool(summary.failures(run)))


def _warm_share(options: Namespace) -> None:
    np.seterr(all="ignore")
    for suite in _selected(options):
        for cell in suite.cells:
            if suite.name == "grid" and cell.shape != suite.cells[0].shape:
                continue  # its sizes share their kernels
            for name in suite.entrants.keys() - NO_DISK_CACHE:
                with suppress(Exception):  # the measured run reports what fails
                    suite.entrants[name](cell).call_once()
            release_operands(options.device)
    print("warm:", *options.op, flush=True)


def warm(options: Namespace) -> int:
    """Compile on every core, an op at a time, so that the measured run finds it all on disk."""
    ops = dict.fromkeys(cell.op for suite in _selected(options) for cell in suite.cells)
    shares = [Namespace(**vars(options) | {"op": [op]}) for op in ops]
    workers = min(machine.cpu_count(), 8)  # each holds up to 10 GB of a GPU's memory
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_warm_share, shares))
    return 0
