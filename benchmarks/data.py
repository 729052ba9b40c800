"""Seeded inputs. Every library gets the same values, in an array of its own type from its own allocator."""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
import torch

from benchmarks.cells import Cell
from benchmarks.ops import OPS
from benchmarks.vocabulary import Array, Shape, Uniform

# Each range is a function of N(0, 1) noise.
RANGES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "narrow": lambda z: z * 1e-3,
    "wide": lambda z: z * 8,
    "outliers": lambda z: z.sinh() - 1,  # shifted and heavy-tailed, like a transformer's pre-activations
    "tails": lambda z: z.sign() * 10 + z * 100,
    "subnormal": lambda z: z * (torch.finfo(z.dtype).tiny / 8),
    "nan": lambda z: z.masked_fill(z > 0, torch.nan),
}

# Each layout is a view of an array of another shape.
LAYOUTS: dict[str, tuple[Callable[..., Shape], Callable[[Array], Array]]] = {
    "halves": (lambda rows, columns: (rows, 2 * columns), lambda a: a[:, : a.shape[1] // 2]),
    "stepped": (lambda rows, columns: (rows, 2 * columns), lambda a: a[:, ::2]),
    "transposed": (lambda rows, columns: (columns, rows), lambda a: a.T),
    "offset": (
        lambda rows, columns: (rows + 1, columns),
        lambda a: a.reshape(-1)[1 : 1 - a.shape[1]].reshape(-1, a.shape[1]),
    ),
    "channels-last": (lambda n, c, h, w: (n, h, w, c), lambda a: a.swapaxes(1, 3).swapaxes(2, 3)),
}


def array_module(device: str) -> ModuleType:
    if device == "cpu":
        return np
    import cupy

    return cupy


def as_tensor(array: Array) -> torch.Tensor:
    # Through integers, since DLPack and the libraries disagree about bfloat16.
    return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def as_array(tensor: torch.Tensor) -> Array:
    dtype = str(tensor.dtype).removeprefix("torch.")
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return array_module(tensor.device.type).from_dlpack(bits).view(np.dtype(dtype))


@cache
def _noise(library: str, shape: Shape | Uniform, dtype: str, device: str, seed: int, spread: str) -> Array:
    if library == "torch":
        return as_tensor(_noise("array", shape, dtype, device, seed, spread)).clone()
    if library == "jax":
        import jax.numpy as jnp

        return jnp.array(_noise("array", shape, dtype, device, seed, spread))
    generator = torch.Generator(device).manual_seed(seed)
    if isinstance(shape, Uniform):
        noise = torch.rand(shape.shape, generator=generator, device=device, dtype=torch.float64)
        noise = shape.low + (shape.high - shape.low) * noise
        return as_array(noise.to(getattr(torch, shape.dtype or dtype))).copy()
    noise = torch.randn(shape, generator=generator, device=device).to(getattr(torch, dtype))
    return as_array(RANGES[spread](noise) if spread in RANGES else noise).copy()


def operands(cell: Cell, library: str = "array") -> list[Array]:
    """The cell's inputs, then dy, as "array" (NumPy or CuPy), "torch" or "jax" arrays."""

    def operand(seed: int, shape: Shape | Uniform) -> Array:
        if cell.variant not in LAYOUTS or shape != cell.shape:
            return _noise(library, shape, cell.dtype, cell.device, seed, cell.variant if seed == 0 else "")
        if library == "jax":
            raise NotImplementedError("no strided arrays")
        base_shape, view = LAYOUTS[cell.variant]
        return view(_noise(library, base_shape(*shape), cell.dtype, cell.device, seed, ""))

    return [operand(seed, shape) for seed, shape in enumerate(OPS[cell.op].shapes(cell.shape))]


def release_operands(device: str) -> None:
    _noise.cache_clear()
    if device == "cuda":
        array_module(device).get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
