"""From a call's arrays to the kernels that it launches."""
