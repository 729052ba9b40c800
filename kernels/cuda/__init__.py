"""The `@cuda.jit` kernels and their launch."""
