"""Which kernels run a recipe on a GPU, and with what grids."""
