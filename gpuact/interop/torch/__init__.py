"""PyTorch tensors. Importing this registers the operators that recorded and saved graphs refer to."""

from gpuact.interop.torch import batching  # noqa: F401 (registers itself)
from gpuact.interop.torch.calls import apply
from gpuact.interop.torch.shortcut import shortcut

__all__ = ["apply", "shortcut"]
