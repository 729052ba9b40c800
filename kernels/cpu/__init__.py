"""The `@njit` kernels, their tiles and their threads."""
