"""Time gpuact in turn with its peers. With no filter, everything runs."""

import argparse
import math
import sys
from pathlib import Path

from benchmarks import machine
from benchmarks.cells import DTYPES, PEER_NAMES
from benchmarks.options import parse_with_saving


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--threads", type=int, default=machine.cpu_count(), help="for every library")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each library gets in a cell")
    parser.add_argument("--warm", action="store_true", help="only fill the compilers' disk caches")
    # Each holds up to 10 GB of a GPU's memory.
    parser.add_argument("--jobs", type=int, default=min(machine.cpu_count(), 8), help="processes for --warm")
    parser.add_argument("--avx2", action="store_true", help="hold every library that allows it to AVX2")
    parser.add_argument(
        "--baseline", type=Path, metavar="CHECKOUT", help="another gpuact to time beside this one"
    )
    filters = parser.add_argument_group("filters")
    filters.add_argument("--suite", nargs="+", help="see suites.py")
    filters.add_argument("--op", nargs="+", help="see ops.py")
    filters.add_argument("--direction", nargs="+", choices=["forward", "backward", "from_output", "training"])
    filters.add_argument("--dtype", nargs="+", choices=DTYPES)
    filters.add_argument(
        "--size",
        nargs="+",
        dest="decade",
        type=lambda size: round(math.log10(float(size))),
        metavar="SIZE",
        help="elements, to the nearest power of ten: 1e5",
    )
    filters.add_argument(
        "--peer", nargs="*", choices=sorted(PEER_NAMES), help="with no name, gpuact runs alone"
    )
    return parse_with_saving(parser)


if __name__ == "__main__":
    options = _parse()
    machine.set_up_libraries(options.threads, options.avx2)
    from benchmarks import runner

    sys.exit(runner.warm(options) if options.warm else runner.measure(options))
