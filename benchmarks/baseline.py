"""Another version of gpuact, imported beside this one so that the two can take turns in one run."""

import atexit
import importlib
import re
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

NAME = "gpuact_baseline"


@cache
def load(checkout: Path) -> ModuleType:
    """Import a copy of the checkout's package, in which it calls itself by another name."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for source, target in (
        (checkout / "gpuact", folder / NAME),
        (checkout / "kernels", folder / NAME / "kernels"),
    ):
        for path in source.rglob("*.py"):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(re.sub(r"\bgpuact\b", NAME, path.read_text("utf-8")), "utf-8")
    sys.path.append(str(folder))
    return importlib.import_module(NAME)
