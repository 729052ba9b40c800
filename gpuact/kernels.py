"""Stands in for the link `gpuact/kernels` in a clone without symbolic links. A folder takes precedence."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "kernels")]
