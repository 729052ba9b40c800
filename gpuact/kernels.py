"""What is computed, and the code that computes it: the folder `kernels`, which imports nothing else of ours.

Once installed it lies beside this file, and in a clone one level up. It has no `__init__.py`, because from a
clone's root Transformers would then take it for PyPI's package of that name.
"""

from pathlib import Path

__path__ = [next(str(up / "kernels") for up in Path(__file__).parents if (up / "kernels").is_dir())]
