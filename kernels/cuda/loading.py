"""Imports numba-cuda, which takes long and so waits until a kernel must be compiled."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from ..isolation import isolated


@functools.cache
@isolated
def load_numba_cuda() -> Any:
    """numba.cuda, which refers to two things that NumPy 2.5 has dropped or deprecated."""

    def row_stack(arrays: Any) -> Any:
        return np.vstack(arrays)

    stand_in = {} if hasattr(np, "row_stack") else {"row_stack": row_stack}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        vars(np).update(stand_in)
        try:
            from numba import cuda
            from numba.cuda.descriptor import cuda_target

            cuda_target.target_context.refresh()
        finally:
            for name in stand_in:
                delattr(np, name)
    return cuda
