"""The command-line options that the speed and accuracy runs share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks.results import FOLDER


def parse_with_saving(parser: ArgumentParser) -> Namespace:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--save", nargs="?", const=FOLDER, type=Path, metavar="FOLDER", help="keep the results"
    )
    parser.add_argument("--resume", action="store_true", help="skip what is saved already")
    options = parser.parse_args()
    if options.resume and not options.save:
        parser.error("--resume needs --save")
    return options
