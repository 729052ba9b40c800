"""PyTorch tensors: viewed as arrays without a copy, with the forward call joined to autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gpuact.backend import Array
from gpuact.call import is_cuda, require_shape
from gpuact.kernels.spec import BFLOAT16
from gpuact.pullback import Pullback


def apply(op: Any, method: str, inputs: tuple[Any, ...], out: Any) -> Any:
    tensors = _tensors_among(inputs)
    if out is not None:
        outs = _tensors_among(out if isinstance(out, tuple) else (out,))
        if any(tensor.is_inference() for tensor in outs) and not torch.is_inference_mode_enabled():
            raise RuntimeError("an inference tensor cannot be written outside inference mode; clone it")
        tensors += outs
    if type(op) is Pullback:
        tensors += op._sources
    if not _needs_autograd(tensors):
        return _run(getattr(op, method), inputs, out, tensors)
    if method == "__call__" and not isinstance(op, Pullback):
        if out is None:
            return _Forward.apply(op, *inputs)
        if any(out is value for value in inputs):
            return _overwrite(out, _Forward.apply(op, *(x.clone() if x is out else x for x in inputs)))
    if out is not None:
        raise RuntimeError("out= cannot join autograd, and a tensor here requires grad; use torch.no_grad()")
    result = _run(getattr(op, method), inputs, None, tensors)
    if method == "vjp":
        result[1]._sources = tensors
    return _each(result, torch.Tensor, lambda tensor: _Underivable.apply(tensor, *tensors))


def _overwrite(out: Any, result: Any) -> Any:
    require_shape("out", out, "the result", result.shape)
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype} but the result has {result.dtype}; they must be equal")
    # copy_ knows autograd's rules for leaves and views, and raises before it writes.
    return out.copy_(result)


def _tensors_among(values: tuple[Any, ...]) -> list[Any]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif is_cuda(value):
            raise TypeError(
                "tensors are mixed with other CUDA arrays, whose stream differs; use torch.from_dlpack"
            )
    return tensors


def _needs_autograd(tensors: list[Any]) -> bool:
    requires_grad = False
    for tensor in tensors:
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("gpuact has no forward-mode derivatives; use backward()")
        requires_grad |= tensor.requires_grad
    return requires_grad and torch.is_grad_enabled()


def _run(function: Callable[..., Any], inputs: tuple[Any, ...], out: Any, tensors: list[Any]) -> Any:
    """Call `function` on arrays, and give its results as tensors."""
    with _on_torch_stream(tensors):
        places = _each(out, torch.Tensor, _as_array)
        result = function(*_each(inputs, torch.Tensor, _as_array), out=places)
        if out is None:
            return _as_tensors(result)
        _each(out, torch.Tensor, torch.autograd.graph.increment_version)
        if isinstance(out, tuple):
            return tuple(
                _as_tensors(new) if given is None else given for given, new in zip(out, result, strict=True)
            )
        return (out, result[1]) if isinstance(result, tuple) else out


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op: Any, *inputs: Any) -> Any:
        with _on_torch_stream(inputs):
            arrays = _each(inputs, torch.Tensor, _as_array)
            y, pullback = op.vjp(*arrays)
            result = _as_tensors(y)
            given = dict(zip(map(id, (*arrays, y)), (*inputs, result), strict=True))
            kept = [
                given[id(array)] if id(array) in given else _as_tensors(array) for array in pullback._kept
            ]
        # Saving through torch lets it notice later in-place changes, and free or offload the memory.
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
        context.pullback = pullback._keeping([None if isinstance(x, torch.Tensor) else x for x in kept])
        return result

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, ...]:
        saved, pullback = context.saved_tensors, context.pullback
        with _on_torch_stream((dy,)):
            pairs = zip(pullback._kept, saved, strict=True)
            kept = [array if tensor is None else _as_array(tensor) for array, tensor in pairs]
            gradients = _as_tensors(pullback._keeping(kept)(_as_array(dy)))
        if torch.is_grad_enabled():
            sources = [tensor for tensor in (dy, *saved) if tensor is not None]
            gradients = _each(gradients, torch.Tensor, lambda tensor: _Underivable.apply(tensor, *sources))
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return None, *(
            g if needed else None for g, needed in zip(gradients, context.needs_input_grad[1:], strict=True)
        )


class _Underivable(torch.autograd.Function):
    """Ties a result to what it depends on, so that differentiating it fails instead of giving zero."""

    @staticmethod
    def forward(context: Any, result: Any, *sources: Any) -> Any:
        return result.detach()

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        raise NotImplementedError("only gpuact's forward call can be differentiated, and only once")


def _each(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple([convert(item) if isinstance(item, kind) else item for item in value])
    return convert(value) if isinstance(value, kind) else value


def _as_array(tensor: Any) -> Array:
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"a tensor is {tensor.layout} on {tensor.device}; pass a dense CPU or CUDA tensor")
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    if tensor.is_cuda:
        from gpuact import cuda

        return cuda.adopt(tensor)[1]
    # Tensor.numpy() would leave the caller's storage unable to resize.
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.int16)).view(BFLOAT16)
    return np.from_dlpack(tensor)


def _as_tensors(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple([_as_tensors(item) for item in result])
    if result is None or isinstance(result, Pullback):
        return result
    if not isinstance(result, np.ndarray):
        # The memory is torch's own. Through DLPack, torch would not know that, and ignore record_stream().
        storage, dtype = result.data.mem._owner.untyped_storage(), getattr(torch, result.dtype.name)
        strides = [stride // result.itemsize for stride in result.strides]
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, result.shape, strides)
    if result.dtype == BFLOAT16:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def _on_torch_stream(values: Sequence[Any]) -> Any:
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return _lend_to_cupy(value.device)
    return _NOTHING


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _lend_to_cupy(device: Any) -> Iterator[None]:
    """Have CuPy use torch's device, stream and memory, so that the two neither race nor compete."""
    from gpuact.cuda import cupy, foreign_stream

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=device)
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, device.index), 0
        )

    with torch.cuda.device(device), cupy.cuda.using_allocator(allocate):
        # Leaving a `with stream:` would forget a stream that the caller had chosen with use().
        previous = cupy.cuda.get_current_stream()
        foreign_stream(torch.cuda.current_stream(device).cuda_stream).use()
        try:
            yield
        finally:
            previous.use()
