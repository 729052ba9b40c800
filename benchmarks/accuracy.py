"""Find each activation's worst error over all finite float32 inputs, and the row ops' on seeded rows."""

import argparse
import multiprocessing
import os
import sys
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.activations import ACTIVATIONS
from benchmarks.options import parse_with_saving
from benchmarks.results import append_line, read_lines
from benchmarks.row_errors import ROW_OPS, sample_rows
from benchmarks.sweep import sweep_activation

BOUNDS = {"forward": 4, "backward": 8, "second derivative": 64}
LIBRARIES = ("gpuact", "torch", "jax")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--op", nargs="+", choices=[*ACTIVATIONS, *ROW_OPS], metavar="OP", help="see ops.py")
    parser.add_argument(
        "--libraries", nargs="+", choices=LIBRARIES, help="by default all, but gpuact on a GPU"
    )
    parser.add_argument("--stride", type=int, default=1, help="take every nth input; an odd n is best")
    parser.add_argument("--jobs", type=int, default=1, help="ops at a time, each on one core")
    return parse_with_saving(parser)


def _measure(device: str, stride: int, job: tuple[str, list[str]]) -> list[dict]:
    op, libraries = job
    with np.errstate(all="ignore"):
        if op in ROW_OPS:
            errors = sample_rows(op, libraries, device)
        else:
            errors = sweep_activation(op, libraries, device, stride)
    return [
        {"op": op, "library": library, "case": case, "rows": kind, "stride": stride} | worst._asdict()
        for (library, case, kind), worst in errors.items()
    ]


def breaks_bound(row: dict) -> bool:
    bound = np.inf if row["rows"] else BOUNDS[row["case"]]
    return row["library"] == "gpuact" and (row["non_finite"] or row["error"] > bound)


def describe_error(row: dict) -> str:
    if row["error"] == 0:
        return "0"
    error = f"∞ ({row['non_finite']:,} inputs)" if row["non_finite"] else f"{row['error']:.3g}"
    return f"{error} on rows of {row['rows']}" if row["rows"] else f"{error} at {np.float32(row['input'])!s}"


def saved_rows(path: Path) -> dict[tuple[str, str, str, str], dict]:
    return {
        (row["op"], row["case"], row["rows"], row["library"]): row for row in read_lines(path) if "op" in row
    }


def main() -> int:
    options = _parse()
    libraries = options.libraries or (LIBRARIES if options.device == "cpu" else LIBRARIES[:1])
    path = options.save and options.save / f"accuracy-{options.device}.jsonl"
    rows = (
        [row for row in saved_rows(path).values() if row["stride"] == options.stride]
        if options.resume
        else []
    )
    done = {(row["op"], row["library"]) for row in rows}
    if path:
        append_line(path, {"setup": machine.describe(options.device, "benchmarks.accuracy")})
    os.environ.update(dict.fromkeys(machine.THREAD_VARIABLES, "1"))
    jobs = [
        (op, missing)
        for op in options.op or [*ACTIVATIONS, *ROW_OPS]
        if (missing := [library for library in libraries if (op, library) not in done])
    ]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        measured = pool.imap_unordered(partial(_measure, options.device, options.stride), jobs)
        for row in chain.from_iterable(measured):
            rows.append(row)
            flag = "  OVER THE BOUND" if breaks_bound(row) else ""
            print(f"{row['op']:17}{row['library']:7}{row['case']:17} {describe_error(row)}{flag}", flush=True)
            if path:
                append_line(path, row)
    return int(any(map(breaks_bound, rows)))


if __name__ == "__main__":
    sys.exit(main())
