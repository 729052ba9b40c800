"""PyTorch tensors: viewed as arrays without a copy, with the forward call joined to autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpuact.backend import Array
from gpuact.call import is_cuda
from gpuact.kernels.spec import BFLOAT16
from gpuact.pullback import Pullback


def apply(op: Any, method: str, inputs: tuple[Any, ...], out: Any) -> Any:
    outs = out if isinstance(out, tuple) else (out,)
    tensors = [value for value in inputs + outs if isinstance(value, torch.Tensor)]
    if any(not isinstance(value, torch.Tensor) and is_cuda(value) for value in inputs + outs):
        raise TypeError(
            "tensors are mixed with other CUDA arrays, whose stream differs; use torch.from_dlpack"
        )
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        _refuse_tangents(tensors)
        return _run(getattr(op, method), inputs, out)
    if method == "__call__" and not isinstance(op, Pullback):
        if out is None:
            return _Forward.apply(op, *inputs)
        if any(out is value for value in inputs):
            # copy_ knows autograd's rules for leaves and views, and raises before it writes.
            return out.copy_(
                _Forward.apply(op, *(value.clone() if value is out else value for value in inputs))
            )
    if out is not None:
        raise RuntimeError("out= cannot join autograd, and a tensor here requires grad; use torch.no_grad()")
    result = _run(getattr(op, method), inputs, None)
    return _each(result, torch.Tensor, lambda tensor: _Underivable.apply(tensor, *tensors))


def _refuse_tangents(tensors: list[Any]) -> None:
    forward_mode = torch.autograd.forward_ad
    if any(forward_mode.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("gpuact has no forward-mode derivatives; use backward()")


def _run(function: Callable[..., Any], inputs: tuple[Any, ...], out: Any) -> Any:
    """Call `function` on arrays, and give its results as tensors."""
    with _on_torch_stream(inputs + (out if isinstance(out, tuple) else (out,))):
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
            # Saving through torch lets it notice later in-place changes, and free or offload the memory.
            owners = {
                id(a): t
                for a, t in zip((*arrays, y), (*inputs, result), strict=True)
                if isinstance(t, torch.Tensor)
            }
            context.save_for_backward(
                *(owners[id(a)] if id(a) in owners else _as_tensors(a) for a in pullback._kept)
            )
        context.pullback = pullback._keeping(())
        return result

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, ...]:
        saved = context.saved_tensors
        with _on_torch_stream((dy,)):
            pullback = context.pullback._keeping(_each(saved, torch.Tensor, _as_array))
            gradients = _as_tensors(pullback(_as_array(dy)))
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
    is_bfloat16, tensor = tensor.dtype is torch.bfloat16, tensor.detach().resolve_neg()
    if tensor.is_cuda:
        from gpuact import cuda

        return cuda.adopt(tensor)[1]
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else tensor.numpy()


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


def _on_torch_stream(values: tuple[Any, ...]) -> Any:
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
