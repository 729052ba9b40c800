"""A stand-in for CuPy over emulated memory. Names and signatures are CuPy's own."""

from types import SimpleNamespace

import numpy as np

from tests.emulator.cupy import cuda
from tests.emulator.cupy.array import ndarray
from tests.emulator.memory import Allocation

__version__ = "emulated"


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float, order="C"):
    array = empty(shape, dtype, order)
    array.fill(0)
    return array


def asarray(a, dtype=None, order=None):
    if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
        a = _from_interface(a.__cuda_array_interface__)
    if isinstance(a, ndarray) and a.device.id != cuda.runtime.getDevice():
        a = a.get()
    if isinstance(a, ndarray):
        return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=False)
    host = np.asarray(a, dtype)
    order = order or ("F" if host.flags.fnc else "C")
    array = ndarray(host.shape, host.dtype.newbyteorder("="), order=order)
    array.elements[...] = host
    return array


def _from_interface(interface):
    address, _ = interface["data"]
    if interface.get("mask") is not None:
        raise ValueError("CuPy currently does not support masked arrays.")
    if not address:
        return ndarray(interface["shape"], interface["typestr"])
    allocation = Allocation.at(address)
    memptr = cuda.MemoryPointer(allocation, address - allocation.ptr)
    return ndarray(interface["shape"], interface["typestr"], memptr, interface.get("strides"))


def from_dlpack(array, *, device=None, copy=None):
    return array.__dlpack__(stream=cuda.LEGACY_STREAM).array.view()


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def broadcast_to(array, shape):
    return array.viewed_as(np.broadcast_to(array.elements, shape))


def matmul(a, b, out=None):
    """Like cuBLAS, this accumulates 16-bit types in float32 and rounds once."""
    dtype = np.result_type(a.dtype, b.dtype)
    compute_type = np.promote_types(dtype, np.float32)
    with np.errstate(all="ignore"):
        product = np.matmul(*(x.on_current_device().astype(compute_type) for x in (a, b))).astype(dtype)
    if out is None:
        return asarray(product, order="C")
    if out.shape != product.shape:
        raise ValueError("Output array has an invalid size")
    out.on_current_device()[...] = product
    return out


def _as_strided(x, shape=None, strides=None):
    return ndarray(
        x.shape if shape is None else shape, x.dtype, x.data, x.strides if strides is None else strides
    )


lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))
