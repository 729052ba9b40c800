"""Dask arrays: the same op, lazily, on each chunk."""

from __future__ import annotations

import math
import operator
from typing import Any

import dask.array as da
import numpy as np

from gpuact.call import Call, require_axis
from gpuact.elementwise import Activation
from gpuact.fused import Gated
from gpuact.rowwise import Softmax


def apply(op: Any, method: str, inputs: tuple[Any, ...], out: Any) -> Any:
    if out is not None:
        raise TypeError("Dask arrays are lazy, so there is no out= or in-place call; use the returned array")
    if method == "vjp" or not isinstance(op, (Activation, Gated, Softmax)):
        raise TypeError(
            f"{op}{'.vjp' * (method == 'vjp')} does not take Dask arrays, which work in the forward "
            "and backward of activations, gated and the softmaxes; call .compute() first"
        )
    like = next(value for value in inputs if isinstance(value, da.Array))
    names = op._argument_names(method)
    # Other inputs are checked and converted as they would be beside a chunk.
    checked = Call(
        names, [da.utils.meta_from_array(x) if isinstance(x, da.Array) else x for x in inputs], None
    )
    arrays = [
        x if isinstance(x, da.Array) else da.asarray(array)
        for x, array in zip(inputs, checked.arrays, strict=True)
    ]
    _require_equal_shapes(dict(zip(names, arrays, strict=False)))
    if isinstance(op, Softmax):
        arrays = _with_whole_rows(arrays, require_axis(op.params["axis"], like))
    function = getattr(op, method)
    # The empty stand-ins raise any other error now, and tell Dask the type of the result.
    meta = function(*(da.utils.meta_from_array(array) for array in arrays))
    axes = tuple(range(like.ndim))
    indexed = [item for array in arrays for item in (array, axes)]
    first = meta[0] if isinstance(meta, tuple) else meta
    result = da.blockwise(function, axes, *indexed, meta=first, token=op.name)
    if meta is first:
        return result
    return tuple(result.map_blocks(operator.getitem, k, meta=part) for k, part in enumerate(meta))


def _require_equal_shapes(arrays: dict[str, Any]) -> None:
    """Dask would broadcast. Lengths that it does not know yet are checked on the chunks."""
    (first_name, first), *others = arrays.items()
    for name, array in others:
        lengths = zip(first.shape, array.shape, strict=False)
        if array.ndim != first.ndim or any(m != n and not math.isnan(m + n) for m, n in lengths):
            raise ValueError(
                f"{name} has shape {array.shape} but {first_name} has {first.shape}; they must be equal"
            )


def _with_whole_rows(arrays: list[Any], axis: int) -> list[Any]:
    if all(array.numblocks[axis] == 1 for array in arrays):
        return arrays
    # The other axes are cut finer, so that chunks stay about as large as they were.
    first = arrays[0]
    chunks = {k: -1 if k == axis else "auto" for k in range(first.ndim)}
    first = first.rechunk(chunks, block_size_limit=max(np.prod(first.chunksize) * first.itemsize, 2**20))
    return [first, *(array.rechunk(first.chunks) for array in arrays[1:])]
