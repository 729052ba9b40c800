"""The other libraries, each in its fastest form: native kernels, no autograd, a fresh result per call."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any

import numpy as np
import torch

from benchmarks.activations import Activation
from benchmarks.cells import DTYPES, Cell, Contender, Entrant
from benchmarks.data import operands
from benchmarks.ops import OPS
from benchmarks.vocabulary import Array, Kernel, Kernels, Math, vocabulary

TORCH = vocabulary(
    torch,
    relu=torch.relu,
    sigmoid=torch.sigmoid,
    copy=torch.clone,
    cast=torch.Tensor.to,
    arange=lambda length, like: torch.arange(length, device=like.device),
)


@cache
def jax_math() -> Math:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    # Every call is waited for, so handing it to another thread would only add latency.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    nn = jax.nn
    return vocabulary(
        jax.numpy,
        relu=nn.relu,
        sigmoid=nn.sigmoid,
        ndtr=lambda x: 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5),
        fuses=True,
        nn=nn,
        vjp=jax.vjp,
        jit=jax.jit,
    )


def _cupy_math() -> Math:
    import cupy
    from cupyx.scipy.special import ndtr

    def normal_cdf(x: Array) -> Array:
        # Left to itself, it computes a 16-bit type in float64.
        return ndtr(x.astype(np.float32)).astype(x.dtype) if x.dtype.itemsize == 2 else ndtr(x)

    return vocabulary(cupy, ndtr=normal_cdf)


def train(vjp: Kernel, *arrays: Array) -> tuple[Array, Any]:
    y, pullback = vjp(*arrays[:-1])
    return y, pullback(arrays[-1])


def _train_in_steps(kernels: Kernels, *arrays: Array) -> tuple[Array, Any]:
    *inputs, dy = arrays
    y, *saved = kernels.saving(*inputs)
    return y, kernels.from_saved(*inputs, y, *saved, dy)


def _select(kernels: Kernels, direction: str, arrays: list[Array]) -> partial:
    """The kernel for a direction, with its arguments."""
    *inputs, dy = arrays
    match direction:
        case "forward":
            return partial(kernels.forward, *inputs)
        case "from_output":
            return partial(kernels.from_output, kernels.forward(*inputs), dy)
        case "backward" if kernels.vjp:
            return partial(kernels.vjp(*inputs)[1], dy)
        case "backward":
            return partial(kernels.backward, *arrays)
        case "training" if kernels.vjp:
            return partial(train, kernels.vjp, *arrays)
        case "training" if kernels.saving:
            return partial(_train_in_steps, kernels, *arrays)
    # Two kernels, as in a real model: other layers run between them.
    return partial(lambda: (kernels.forward(*inputs), kernels.backward(*arrays)))


def _compiled(kernels: Kernels, compiler: Callable[[Kernel], Kernel]) -> Kernels:
    return Kernels(*(kernel and compiler(kernel) for kernel in kernels[:-1]))


def _cast(result: Any, dtype: np.dtype) -> Any:
    return tuple(_cast(part, dtype) for part in result) if type(result) is tuple else result.astype(dtype)


def numpy_formula(cell: Cell) -> Contender:
    from scipy.special import ndtr

    kernels, arrays = OPS[cell.op].kernels(vocabulary(np, ndtr=ndtr)), operands(cell)
    if DTYPES[cell.dtype] > 2 or kernels.saving:  # which converts for itself
        return Contender(_select(kernels, cell.direction, arrays))

    # NumPy's 16-bit arithmetic converts at every step, so converting once is faster.
    def in_float32(kernel: Kernel) -> Kernel:
        return lambda *xs: _cast(kernel(*[x.astype(np.float32) for x in xs]), arrays[0].dtype)

    if cell.direction == "training":
        return Contender(partial(in_float32(partial(train, kernels.vjp)), *arrays))
    return Contender(_select(_compiled(kernels, in_float32), cell.direction, arrays))


def torch_eager(cell: Cell) -> Contender:
    return Contender(_select(OPS[cell.op].kernels(TORCH), cell.direction, operands(cell, "torch")))


def compile_in_torch(function: Kernel, dynamic: bool = False) -> Kernel:
    def call(*xs: Array) -> Any:
        return function(*xs)

    # Dynamo keeps its work with the code object, and gives up on one that it has compiled eight times.
    own_code = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    # Without dynamic threads, the first size seen would decide whether every size runs in parallel.
    options = {"cpp.dynamic_threads": True} if dynamic else None
    return torch.compile(own_code, fullgraph=True, dynamic=dynamic, options=options)


@lru_cache(maxsize=1)
def _torch_compiled(op: str, dtype: str, static: tuple | None) -> Kernels:
    kernels = OPS[op].kernels(Math(**vars(TORCH) | {"fuses": True}))
    return _compiled(kernels, partial(compile_in_torch, dynamic=not static))


def torch_compile(cell: Cell) -> Contender:
    # A flat CPU loop gains nothing from knowing its length, so one compilation serves every size.
    flat = cell.device == "cpu" and isinstance(OPS[cell.op], Activation) and not cell.variant
    flat = flat and cell.suite != "rows"  # a reduction does gain
    kernels = _torch_compiled(cell.op, cell.dtype, None if flat else (cell.shape, cell.variant))
    return Contender(_select(kernels, cell.direction, operands(cell, "torch")))


def jax_jit(cell: Cell) -> Contender:
    m = jax_math()

    def compiler(kernel: Kernel) -> Kernel:
        jitted = m.jit(kernel)

        def run(*xs: Array) -> Any:
            result = jitted(*xs)
            (result[-1] if type(result) is tuple else result).block_until_ready()
            return result

        return run

    kernels = _compiled(OPS[cell.op].kernels(m), compiler)
    return Contender(_select(kernels, cell.direction, operands(cell, "jax")))


@lru_cache(maxsize=1)
def _onnx_session(name: str, dtype: str) -> Any:
    import onnxruntime
    from onnx import helper, numpy_helper

    op = OPS[name]
    domain, _, kind = op.onnx.rpartition(".")
    attributes, bounds = op.onnx_attributes, []
    if kind == "Clip":  # its bounds are inputs
        attributes = {}
        bounds = [numpy_helper.from_array(np.array(v, dtype), k) for k, v in op.onnx_attributes.items()]
    node = helper.make_node(kind, ["x", *(b.name for b in bounds)], ["y"], domain=domain, **attributes)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(value, element, ["rows", "columns"]) for value in "xy")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], name, [x], [y], bounds)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Long enough to bridge its own calls, and short enough to wait out before the next contender's.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_runtime(cell: Cell) -> Contender:
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    if cell.direction != "forward" or not getattr(OPS[cell.op], "onnx", None):
        raise NotImplementedError("no such op")
    if cell.dtype == "bfloat16":
        raise NotImplementedError("takes no bfloat16 arrays")
    try:
        session = _onnx_session(cell.op, cell.dtype)
    except (errors.NotImplemented, errors.InvalidGraph) as error:
        raise NotImplementedError("no such dtype") from error
    return Contender(partial(session.run, ["y"], {"x": operands(cell)[0]}))


def cupy_formula(cell: Cell) -> Contender:
    return Contender(_select(OPS[cell.op].kernels(_cupy_math()), cell.direction, operands(cell)))


def cupy_fuse(cell: Cell) -> Contender:
    import cupy

    kernels = _compiled(OPS[cell.op].kernels(_cupy_math()), cupy.fuse(kernel_name=f"fused_{cell.op}"))
    return Contender(_select(kernels, cell.direction, operands(cell)))


PEERS: dict[str, dict[str, Entrant]] = {
    "cpu": {
        "numpy": numpy_formula,
        "torch": torch_eager,
        "torch.compile": torch_compile,
        "jax": jax_jit,
        "onnxruntime": onnx_runtime,
    },
    "cuda": {
        "cupy": cupy_formula,
        "cupy.fuse": cupy_fuse,
        "torch": torch_eager,
        "torch.compile": torch_compile,
    },
}
