"""Execute the notebooks in this interpreter, against this checkout. Any error in a cell fails the run."""

import argparse
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]


def execute(notebook: nbformat.NotebookNode) -> None:
    # With no installed kernel in sight, Jupyter falls back on the running interpreter.
    specs = KernelSpecManager(kernel_dirs=[])
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(kernel_spec_manager=specs, transport="ipc", ip=f"{sockets}/kernel")
        client = NotebookClient(notebook, kernel, timeout=300, record_timing=False, coalesce_streams=True)
        client.execute(cwd=ROOT, cleanup_kc=True)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop what describes the machine: warnings, which carry its paths, and its Python version."""
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all in notebooks/")
    parser.add_argument("--write", action="store_true", help="store the new outputs")
    arguments = parser.parse_args()
    for path in arguments.notebooks or sorted(ROOT.glob("notebooks/*.ipynb")):
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        execute(notebook)
        print(f"{path.name}: ok in {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.write:
            tidy(notebook)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
