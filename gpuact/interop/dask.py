"""Dask arrays: the same task, lazily, on each chunk.

Axes are numbered as in the array that has the most. All follows from how a rule's arrays lie along them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.array.utils import meta_from_array

from gpuact.kernels.specs import compute_type
from gpuact.ops.elementwise import Broadcast, Elementwise, EqualShapes, Halves
from gpuact.ops.loss import CrossEntropy
from gpuact.ops.softmax import FromOutput, LogSumExp, Softmax
from gpuact.runtime import arguments
from gpuact.runtime.host import HOST
from gpuact.runtime.program import Layout
from gpuact.runtime.routine import Routine
from gpuact.runtime.rule import Rule
from gpuact.runtime.task import Task, answer_of

Index = tuple[int, ...]
"""The number of each axis of one array."""

_SMALLEST_CHUNK_BYTES = 2**20


class _Axes(NamedTuple):
    result: Index
    whole: Index = ()
    """Those that may not be split across chunks."""
    inputs: Sequence[Index] = ()
    """For any further inputs, NumPy's broadcasting decides."""


def _axes_of(rule: Rule, every: Index) -> _Axes | None:
    def one(axis: int) -> Index:
        return every[axis:][:1]

    def without(axis: int) -> Index:
        return tuple(other for other in every if other not in one(axis))

    match rule:
        case Elementwise(arrangement=Broadcast() | EqualShapes()):
            return _Axes(every)
        case Softmax(causal=True):
            return _Axes(every, every[-2:])
        case Elementwise(arrangement=Halves(axis=axis)) | Softmax(axis=axis):
            return _Axes(every, one(axis))
        case FromOutput(softmax=softmax):
            return _axes_of(softmax, every)
        case LogSumExp(axis=axis, keepdims=keepdims):
            return _Axes(every if keepdims else without(axis), one(axis))
        case CrossEntropy(axis=axis):
            return _Axes(without(axis), one(axis), [every, without(axis), one(axis)])
    return None


def apply(task: Task, routine: Routine, values: tuple[Any, ...], outs: tuple[Any, ...]) -> Any:
    if outs:
        raise TypeError("Dask arrays are lazy, so there is no out= or in-place call; use the returned array")
    method = routine.method.name
    if method not in ("forward", "backward", "value_and_grad") or _axes_of(task.rule, ()) is None:
        raise TypeError(
            f"{task.name}{f'.{method}' * (method != 'forward')} does not take Dask arrays, which work in the "
            "forward and backward of activations, formulas, gated ops and row ops; call .compute() first"
        )
    if not isinstance(task.rule, CrossEntropy):
        return answer_of(routine, _on_chunks(task, method, *_checked(task, method, values)))
    if method == "value_and_grad":
        return _loss(task, values), _loss_gradient(task, (*values, 1.0))
    return _loss(task, values) if method == "forward" else _loss_gradient(task, values)


def _shape(value: Any) -> tuple[Any, ...]:
    return value.shape if isinstance(value, da.Array) else np.shape(value)


def _indexed(rule: Rule, values: Sequence[Any]) -> tuple[_Axes, list[Index]]:
    """The rule's axes, and the index of each input and of dy."""
    ndims = [len(_shape(value)) for value in values]
    every = tuple(range(max(ndims)))
    axes = _axes_of(rule, every)
    assert axes
    trailing = [every[len(every) - ndim :] for ndim in ndims[len(axes.inputs) : len(rule.inputs)]]
    dy = [axes.result if ndim else () for ndim in ndims[len(rule.inputs) :]]
    return axes, [*axes.inputs, *trailing, *dy]


def _along(axis: int, arrays: Sequence[Any], indices: Sequence[Index]) -> Iterator[tuple[Any, int]]:
    """Each array that has this axis, with its own number for it."""
    for array, index in zip(arrays, indices, strict=True):
        if axis in index[: len(_shape(array))]:
            yield array, index.index(axis)


def _checked(task: Task, method: str, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The inputs as Dask arrays, and the layouts of the results. Mistakes are raised now, if they show."""
    call, (_, indices) = task.routines[method].method, _indexed(task.rule, values)

    def length(value: Any, index: Index, own: int) -> int:
        """One that Dask does not know yet is taken to fit. The call on each chunk checks it."""
        if not math.isnan(value.shape[own]):
            return value.shape[own]
        beside = (_shape(x)[k] for axis in index[own : own + 1] for x, k in _along(axis, values, indices))
        return next((n for n in beside if n > 1), 2)

    def stand_in(value: Any, index: Index) -> Any:
        shape = [length(value, index, own) for own in range(value.ndim)]
        return np.broadcast_to(np.empty((), value.dtype), shape)

    for spec, value in zip(call.inputs, values, strict=True):
        if value is None and not spec.is_optional:
            raise TypeError(f"{spec.name} is None; pass an array")
    metas = [meta_from_array(x) if isinstance(x, da.Array) else x for x in values]
    backend, adopted, _ = arguments.gather(
        call, [None if arguments.is_plain_data(x) else x for x in metas], ()
    )
    arrays = [x if isinstance(x, da.Array) or y is None else y for x, y in zip(values, adopted, strict=True)]
    stand_ins = arguments.converted(
        call,
        HOST,
        [x if y is None else stand_in(x, i) for x, y, i in zip(arrays, adopted, indices, strict=True)],
    )
    layouts = call.layouts([None if x is None else HOST.view(x, 0) for x in stand_ins])  # type: ignore[misc]
    arrays = [
        backend.upload(y) if arguments.is_plain_data(x) else x for x, y in zip(arrays, stand_ins, strict=True)
    ]
    return [x if x is None or isinstance(x, da.Array) else da.from_array(x) for x in arrays], layouts


def _on_chunks(task: Task, method: str, arrays: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
    axes, indices = _indexed(task.rule, arrays)
    arrays, chunks = _aligned(arrays, indices, axes.whole)
    every, like = tuple(range(len(chunks))), arrays[0]

    def run(arrays: Sequence[Any]) -> Any:
        """Each chunk of this is a call's results."""
        indexed = [
            y for x, index in zip(arrays, indices, strict=True) for y in (x, None if x is None else index)
        ]
        function, options = (
            functools.partial(_call, task, method),
            {"align_arrays": False, "token": task.name},
        )
        return da.blockwise(function, every, *indexed, meta=meta_from_array(like, len(every)), **options)

    def part(joint: Any, k: int, index: Index, lengths: Sequence[Any], dtype: Any) -> Any:
        """Result k of each call, over all the axes."""
        spread = tuple(slice(None) if axis in index else None for axis in every)
        sizes = {axis: lengths[index.index(axis)] if axis in index else 1 for axis in every}
        meta = meta_from_array(like, len(every), dtype)
        function = functools.partial(_part, k, spread)
        return da.blockwise(function, every, joint, every, adjust_chunks=sizes, meta=meta, dtype=dtype)

    if method == "forward":
        ((dtype, shape, _),) = layouts
        lengths = [
            (math.nan if math.isnan(like.shape[axis]) else n,) if axis in axes.whole else chunks[axis]
            for axis, n in zip(axes.result, shape, strict=True)
        ]
        y = part(run(arrays), 0, axes.result, lengths, dtype)
        return [y[tuple(slice(None) if axis in axes.result else 0 for axis in every)]]

    wanted = [k for k, spec in enumerate(task.rule.inputs) if spec.has_gradient]
    blocks = [dict(zip(indices[k], arrays[k].numblocks, strict=True)) for k in wanted]
    shared = [tuple(axis for axis in every if own.get(axis, 1) < len(chunks[axis])) for own in blocks]
    if any(shared):  # a chunk's share of a sum must not be rounded to 16 bits
        arrays = [x.astype(compute_type(layouts[0].dtype)) for x in arrays]
    joint, gradients = run(arrays), []
    for place, (k, summed, layout) in enumerate(zip(wanted, shared, layouts, strict=True)):
        x = arrays[k]
        lengths = [1 if axis in summed else own for axis, own in zip(indices[k], x.chunks, strict=True)]
        shares = part(joint, place, indices[k], lengths, x.dtype.newbyteorder("="))
        total = shares.sum(summed, np.float64, keepdims=True) if summed else shares
        gradients.append(total[(0,) * (len(every) - x.ndim)].astype(layout.dtype))
    return gradients


def _call(task: Task, method: str, *chunks: Any) -> tuple[Any, ...]:
    results = task.call(method, chunks)
    return results if isinstance(results, tuple) else (results,)


def _part(k: int, spread: tuple[Any, ...], results: tuple[Any, ...]) -> Any:
    return results[k][spread]


def _aligned(arrays: Sequence[Any], indices: Sequence[Index], whole: Index) -> tuple[list[Any], list[Any]]:
    """The arrays with the same chunks where they are not broadcast, and the chunks along each axis."""
    arrays = [_cut_finer(arrays[0], whole), *arrays[1:]]
    chunks = []
    for axis in range(max(map(len, indices))):
        cuts = [x.chunks[own] for x, own in _along(axis, arrays, indices) if x.shape[own] != 1] or [(1,)]
        if axis not in whole and math.isnan(sum(map(sum, cuts))) and len(set(map(len, cuts))) > 1:
            raise ValueError(
                f"the arrays are cut differently along axis {axis}, where Dask does not know the lengths; "
                "call .compute_chunk_sizes() first"
            )
        chunks.append((sum(cuts[0]),) if axis in whole else max(cuts, key=len))

    def align(x: Any, index: Index) -> Any:
        for own, axis in enumerate(index):
            if axis in whole or x.shape[own] == 1:
                x = _joined(x, own)
            elif not math.isnan(x.shape[own] + sum(chunks[axis])) and x.chunks[own] != chunks[axis]:
                x = x.rechunk({own: chunks[axis]})
        return x

    return [x if x is None else align(x, index) for x, index in zip(arrays, indices, strict=True)], chunks


def _cut_finer(x: Any, whole: Index) -> Any:
    """With those axes whole, and chunks about as large as they were."""
    if all(x.numblocks[axis] == 1 for axis in whole) or math.isnan(x.size) or not x.size:
        return x
    wishes = tuple(-1 if axis in whole else "auto" for axis in range(x.ndim))
    limit = max(math.prod(map(max, x.chunks)) * x.dtype.itemsize, _SMALLEST_CHUNK_BYTES)
    return x.rechunk(normalize_chunks(wishes, x.shape, limit, x.dtype, x.chunks))


def _joined(x: Any, axis: int) -> Any:
    """With one chunk along that axis. `rechunk` would need to know its length."""
    if x.numblocks[axis] == 1:
        return x
    index = tuple(range(x.ndim))
    joined = tuple(x.ndim if k == axis else k for k in index)
    function, meta = functools.partial(np.concatenate, axis=axis), meta_from_array(x)
    return da.blockwise(function, joined, x, index, new_axes={x.ndim: x.shape[axis]}, meta=meta)


# A loss is reduced over all chunks, so each chunk only gives its rows' losses, or the gradient of their sum.


def _reducing(task: Task, reduction: str) -> Task:
    return Task(task.name, dataclasses.replace(task.rule, reduction=reduction), task.numbers.tolist())  # type: ignore[type-var]


def _loss(task: Task, values: Sequence[Any]) -> Any:
    per_row = _reducing(task, "none")
    arrays, layouts = _checked(per_row, "forward", values)
    (losses,) = _on_chunks(per_row, "forward", arrays, layouts)
    if task.rule == per_row.rule:
        return losses
    return _averaged(task.rule, losses.sum(dtype=np.float64), *arrays[1:]).astype(losses.dtype)


def _loss_gradient(task: Task, values: Sequence[Any]) -> Any:
    is_one_number = arguments.is_plain_data(values[-1]) and not _shape(values[-1])
    is_per_row = task.rule == _reducing(task, "none").rule and not is_one_number
    summing = task if is_per_row else _reducing(task, "sum")
    (*arrays, dy), layouts = _checked(summing, "backward", values)
    dy = _averaged(task.rule, dy, *arrays[1:]).astype(dy.dtype)
    return _on_chunks(summing, "backward", [*arrays, dy], layouts)[0]


def _averaged(rule: Any, total: Any, labels: Any, weight: Any) -> Any:
    if rule.reduction != "mean":
        return total
    index = tuple(range(labels.ndim))
    weights = (None, None) if weight is None else (_joined(weight, 0), (labels.ndim,))
    function, meta = (
        functools.partial(_importance, rule.ignore_index),
        meta_from_array(labels, dtype=np.float64),
    )
    divisor = da.blockwise(function, index, labels, index, *weights, concatenate=True, meta=meta).sum()
    return da.blockwise(_divided, (), total, (), divisor, (), meta=meta_from_array(divisor))


def _importance(ignore_index: int, labels: Any, weight: Any) -> Any:
    # A label out of range is reported by the call on its chunk.
    weights = (
        1.0 if weight is None else weight.astype(np.float64)[labels.astype(np.int64).clip(0, len(weight) - 1)]
    )
    return np.where(labels != ignore_index, weights, 0.0)


def _divided(total: Any, divisor: Any) -> Any:
    return np.where(divisor == 0, 0, total / np.where(divisor == 0, 1, divisor))
