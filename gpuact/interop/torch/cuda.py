"""The backend for CUDA tensors. Kernels run on torch's current stream for the tensors' device."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpuact.interop.torch.backend import Tensors
from gpuact.kernels.plan import Allocate, Launch, Planner
from gpuact.kernels.views import Shape

try:
    importlib.metadata.version("numba-cuda")
except ImportError as error:
    raise ImportError(
        "CUDA tensors need gpuact's GPU extra: pip install 'gpuact[cuda13]', or 'gpuact[cuda12]' with CUDA 12"
    ) from error

from gpuact.kernels.cuda.planner import CudaPlanner


class CudaTensors(Tensors):
    is_host = False

    def key(self, arrays: Sequence[Tensor | None]) -> tuple[object, ...]:
        facts: tuple[object, ...] = ()
        for x in arrays:
            facts += (None if x is None else (x.dtype, x.shape, x.stride(), x.data_ptr()),)
        return facts + (torch._C._cuda_getCurrentRawStream(self.device.index),)  # noqa: RUF005 (slower unpacked)

    def planner(self, allocate: Allocate, launch: Callable[[Launch], None], misalignments: Shape) -> Planner:
        return CudaPlanner(allocate, launch, self.device.index, misalignments)
