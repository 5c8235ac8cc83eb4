"""A minimal array library on the CUDA emulator, which stands for CuPy or JAX in tests."""

import ctypes
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_void_p,
    py_object,
)

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
driver.get_last_stream.restype = c_void_p
context = c_void_p()
driver.cuDevicePrimaryCtxRetain(byref(context), 0)
make_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
get_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
CAPSULE_NAME = b"dltensor"
TYPE_CODES = {"i": 0, "f": 2, "b": 6}


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_index", c_int32), ("rank", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_int64)),
        *(("owner", c_void_p), ("deleter", c_void_p)),
    )


def call_driver(name, *arguments):
    driver.cuCtxPushCurrent_v2(context)
    assert getattr(driver, name)(*arguments) == 0
    driver.cuCtxPopCurrent_v2(None)


class Array:
    """`select(array)` in device memory, with the strides and the offset that it has in the host's."""

    def __init__(self, array, select=lambda array: array):
        address, view = c_void_p(), select(array)
        call_driver("cuMemAllocFromPoolAsync", byref(address), c_size_t(array.nbytes), None, None)
        call_driver("cuMemcpyHtoDAsync_v2", address, array.tobytes(), c_size_t(array.nbytes), None)
        shape, strides = (
            (c_int64 * view.ndim)(*values) for values in (view.shape, np.array(view.strides) // view.itemsize)
        )
        dtype = TYPE_CODES[view.dtype.kind], 8 * view.itemsize, 1
        offset = view.ctypes.data - array.ctypes.data
        self.tensor = ManagedTensor(address, 2, 0, view.ndim, *dtype, shape, strides, offset)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        self.stream = stream
        return make_capsule(ctypes.addressof(self.tensor), CAPSULE_NAME, None)


def from_dlpack(exporter):
    """A copy of a tensor in device memory, as a NumPy array."""
    capsule = exporter.__dlpack__()
    tensor = ManagedTensor.from_address(get_pointer(capsule, CAPSULE_NAME))
    assert (tensor.device_type, tensor.device_index) == exporter.__dlpack_device__() == (2, 0)
    shape, strides = np.array(tensor.shape[: tensor.rank]), np.array(tensor.strides[: tensor.rank])
    flat = np.empty((shape - 1) @ strides + 1, f"f{tensor.bits // 8}")
    call_driver(
        "cuMemcpyDtoHAsync_v2", c_void_p(flat.ctypes.data), c_void_p(tensor.data), c_size_t(flat.nbytes), None
    )
    return np.lib.stride_tricks.as_strided(flat, shape, strides * flat.itemsize)
