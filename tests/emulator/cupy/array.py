"""`cupy.ndarray`: no NumPy array, and never silently turned into one."""

from types import SimpleNamespace

import numpy as np

from tests.emulator.cupy import cuda
from tests.emulator.errors import KernelFault

DLPACK_CUDA = 2


def _from_elements(name):
    return property(lambda self: getattr(self.elements, name))


class ndarray:
    """`elements` is a NumPy view of the device memory, for the emulator alone: CuPy has no such thing."""

    __module__ = "cupy"
    __array_ufunc__ = None

    shape, strides, dtype, ndim, size, nbytes, itemsize = map(
        _from_elements, ("shape", "strides", "dtype", "ndim", "size", "nbytes", "itemsize")
    )

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        if memptr is None:
            memptr = cuda.alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self.data = memptr
        offset = memptr.offset if np.prod(shape) else 0
        self.elements = np.ndarray(shape, dtype, memptr.mem.data, offset, strides, order)

    def viewed_as(self, elements):
        """The device array for `elements`, which NumPy derived from ours as a view or as a copy."""
        if elements.size and not np.may_share_memory(elements, self.data.mem.data):
            return self._filled_with(elements, "C")
        offset = elements.ctypes.data - self.elements.ctypes.data
        return ndarray(elements.shape, elements.dtype, self.data + offset, elements.strides)

    def on_current_device(self):
        """The elements, for work that CuPy would do with a kernel on the current device."""
        if self.size and self.device.id != cuda.runtime.getDevice():
            raise ValueError(
                f"The array resides on device {self.device.id}, which is not the current device."
            )
        steps = [stride for length, stride in zip(self.shape, self.strides, strict=True) if length > 1]
        if self.size and any(offset % self.itemsize for offset in (self.data.ptr, *steps)):
            raise KernelFault("misaligned address: CuPy's own kernels need aligned elements")
        return self.elements

    def _filled_with(self, elements, order):
        laid_out = np.array(elements, order=order)
        with self.device:
            copy = ndarray(laid_out.shape, laid_out.dtype, strides=laid_out.strides)
        copy.elements[...] = laid_out
        return copy

    @property
    def device(self):
        return self.data.device

    @property
    def flags(self):
        flags = self.elements.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return self.viewed_as(self.elements.transpose(*axes))

    def reshape(self, *shape, order="C"):
        return self.viewed_as(self.elements.reshape(*shape, order=order))

    def view(self, dtype=None):
        return self.viewed_as(self.elements.view(self.dtype if dtype is None else dtype))

    def copy(self, order="C"):
        return self._filled_with(self.elements, order)

    def astype(self, dtype, order="K", copy=True):
        with np.errstate(all="ignore"):
            converted = self.elements.astype(dtype, order, copy=copy)
        return self if converted is self.elements else self._filled_with(converted, "K")

    def get(self, order="C"):
        return np.array(self.elements, order=order)

    def fill(self, value):
        self.on_current_device().fill(value)

    def __len__(self):
        return len(self.elements)

    def __getitem__(self, key):
        # With an ellipsis, one element is a 0-d view and not a scalar.
        key = key if isinstance(key, tuple) else (key,)
        return self.viewed_as(self.elements[key if Ellipsis in key else (*key, ...)])

    def __setitem__(self, key, value):
        if isinstance(value, ndarray):
            value = value.on_current_device()
        elif np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            self.on_current_device()[key] = value

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __repr__(self):
        return f"{self.elements!r} on device {self.device.id}"

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
            "stream": cuda.LEGACY_STREAM,
        }

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Only the stand-in can open this capsule."""
        return SimpleNamespace(array=self)
