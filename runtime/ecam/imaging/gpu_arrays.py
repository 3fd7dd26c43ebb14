"""Zero-copy import of other libraries' GPU arrays into CuPy, and helpers for code that accepts NumPy or CuPy."""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from ecam.optional_imports import import_optional

_DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def wrap_gpu_array(array: object, stream: int | None) -> np.ndarray | None:
    """Wrap a GPU array as a CuPy array without copying it.

    Args:
        array: Any object. GPU arrays are recognized by DLPack or by the CUDA array interface.
        stream: The handle of a CUDA stream to synchronize first, for a producer whose interface does not report the
            stream that writes `array`.

    Returns:
        A CuPy array whose reads are ordered after the producer's writes, or None if `array` is not on a GPU.

    Raises:
        BackendError: If `array` is on a GPU and CuPy is not installed.
    """
    device_type, device_index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, None)
    supports_dlpack = device_type in _DLPACK_CUDA_DEVICE_TYPES
    if not supports_dlpack and not hasattr(array, "__cuda_array_interface__"):
        return None
    cupy = import_optional("cupy", "cuda")
    if stream is not None:
        cupy.cuda.runtime.streamSynchronize(stream)
    if supports_dlpack:  # preferred, because PyTorch synchronizes with its stream only through DLPack
        with cupy.cuda.Device(device_index):
            dlpack_array: np.ndarray = cupy.from_dlpack(array)
        return dlpack_array
    interface_array: np.ndarray = cupy.asarray(array)  # synchronizes the stream that the interface reports
    return interface_array


def use_array_device(array: Any) -> AbstractContextManager[object]:
    """Return a context manager that makes the GPU of `array` current, because CuPy computes on the current GPU.

    Args:
        array: A CuPy array, or a NumPy array, for which the context manager does nothing.
    """
    return nullcontext() if isinstance(array, np.ndarray) else array.device


def get_array_module(array: object) -> ModuleType:
    """Return `numpy` if `array` is a NumPy array, and `cupy` otherwise."""
    return np if isinstance(array, np.ndarray) else import_optional("cupy", "cuda")


def to_numpy(array: Any) -> np.ndarray:
    """Return `array` itself if it is a NumPy array, or a host copy if it is a CuPy array."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.get())
