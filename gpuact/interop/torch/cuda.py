"""The backend for CUDA tensors. Kernels run on torch's current stream for the tensors' device."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpuact.interop.torch.backend import Tensors
from gpuact.kernels.plan import Allocate, Launch, Planner
from gpuact.kernels.specs import Recipe
from gpuact.kernels.views import Shape

try:
    importlib.metadata.version("numba-cuda")
except ImportError as error:
    raise ImportError(
        "CUDA tensors need gpuact's GPU extra: pip install 'gpuact[cuda13]', or 'gpuact[cuda12]' with CUDA 12"
    ) from error

from gpuact.kernels.cuda.planner import CudaPlanner, flat


class CudaTensors(Tensors):
    is_host = False

    def key(self, arrays: Sequence[Tensor | None]) -> tuple[object, ...]:
        return *super().key(arrays), *[self.misalignment(x) for x in arrays if x is not None]

    def misalignment(self, array: Tensor) -> int:
        return array.data_ptr() % 16

    def buffers(self, arrays: Sequence[Tensor | None]) -> tuple[int, ...]:
        return *super().buffers(arrays), torch._C._cuda_getCurrentRawStream(self.device.index)

    def planner(self, allocate: Allocate, launch: Callable[[Launch], None], misalignments: Shape) -> Planner:
        return CudaPlanner(allocate, launch, self.device.index, misalignments)

    def flat(self, recipe: Recipe, dtype: np.dtype, inputs: int) -> Launch:
        return flat(recipe, dtype, inputs, self.device.index)
