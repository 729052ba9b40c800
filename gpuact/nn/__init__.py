"""gpuact in PyTorch models: any op as a layer, and one call that puts the ops into an existing model."""

import gpuact.interop.torch  # noqa: F401  Registers the ops that a saved exported program names.
from gpuact.nn.layer import Activation
from gpuact.nn.patching import patch, unpatch
from gpuact.nn.report import Report

__all__ = ["Activation", "Report", "patch", "unpatch"]
