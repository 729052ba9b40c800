"""Run the cells that the command line selects."""

import multiprocessing
import sys
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import numpy as np

from benchmarks import baseline, machine, meters, summary
from benchmarks.cells import PEER_NAMES, Cell
from benchmarks.data import release_operands
from benchmarks.race import race
from benchmarks.results import FOLDER, Run, append_line
from benchmarks.suites import Suite, suites

NO_DISK_CACHE = {"numpy", "torch", "onnxruntime"}


def _selected(options: Namespace) -> list[Suite]:
    def wanted(cell: Cell) -> bool:
        filters = {name: getattr(options, name) for name in ("suite", "op", "direction", "dtype", "decade")}
        return all(getattr(cell, name) in allowed for name, allowed in filters.items() if allowed)

    unwanted = set() if options.peer is None else PEER_NAMES - set(options.peer)
    older = options.baseline and baseline.load(options.baseline)
    selected = [
        suite._replace(cells=cells, entrants={k: v for k, v in suite.entrants.items() if k not in unwanted})
        for suite in suites(options.device, options.avx2, older)
        if (cells := list(filter(wanted, suite.cells)))
    ]
    return selected or sys.exit("No cell matches these filters.")


def measure(options: Namespace) -> int:
    """Print and save each cell as it is measured. The exit status says whether gpuact ran in all of them."""
    np.seterr(all="ignore")
    settings = {"threads": options.threads, "avx2": options.avx2}
    run = Run(machine.describe(options.device, "benchmarks") | settings)
    name = "cuda" if options.device == "cuda" else f"cpu-{options.threads}{'-avx2' * options.avx2}"
    path = options.save and options.save / f"speed-{name}.jsonl"
    selected, saved = _selected(options), Run.load(path).records if options.resume else {}
    done = {cell: record for cell, record in saved.items() if not record.crowded}
    if path:
        append_line(path, {"setup": run.setup})
    with suppress(KeyboardInterrupt):
        for suite in selected:
            # The project's own folder holds only what the docs are made from.
            is_kept = path and (suite.name in summary.PUBLISHED or options.save != FOLDER)
            start = time.perf_counter()
            for cell in suite.cells:
                record = run.records[cell] = done.get(cell) or race(
                    cell, suite.entrants, suite.meter, options.rounds
                )
                print(summary.line(record), flush=True)
                if is_kept and cell not in done:
                    append_line(path, record.as_line())
            release_operands(options.device)
            print(f"{suite.name} took {time.perf_counter() - start:.0f} s", flush=True)
    print(summary.overview(run))
    return int(bool(summary.failures(run)))


def _warm_share(options: Namespace) -> None:
    np.seterr(all="ignore")
    for suite in _selected(options):
        for cell in suite.cells if suite.meter is not meters.one_call else ():
            for name in suite.entrants.keys() - NO_DISK_CACHE:
                with suppress(Exception):  # the measured run reports what fails
                    suite.entrants[name](cell).call_once()
            release_operands(options.device)
    print("warm:", *options.op, flush=True)


def warm(options: Namespace) -> int:
    """Compile an op at a time, so that the measured run finds it all on disk."""
    ops = dict.fromkeys(cell.op for suite in _selected(options) for cell in suite.cells)
    shares = [Namespace(**vars(options) | {"op": [op]}) for op in ops]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_warm_share, shares))
    return 0
