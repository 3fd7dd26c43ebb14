"""A device buffer for each tensor of the screen graph, with a pinned host buffer for staging its copies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ecam.array_types import Pixels
from ecam.backends.cuda.device import CudaDevice
from ecam.graph.inputs import TensorSpec


class DeviceBuffer(NamedTuple):
    """A contiguous tensor in device memory, given by its `address`, `shape` and `dtype`."""

    address: int
    shape: tuple[int, ...]
    dtype: type[np.generic]


class BufferPool:
    """Device and staging buffers, by tensor name.

    Copies are enqueued on the device's stream, and are complete once that stream is synchronized. Methods that allocate
    or copy need the device's context to be current, and raise `BackendError` if a driver call fails.

    Args:
        device: The device to allocate on. Closing it frees the buffers.
    """

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._device_addresses: dict[str, int] = {}
        self._staging_buffers: dict[str, Pixels] = {}

    def has_capacity(self, specs: Mapping[str, TensorSpec]) -> bool:
        """Return whether each tensor in `specs` fits in its current buffer."""
        return not self._find_undersized_buffers(specs)

    def reserve(self, specs: Mapping[str, TensorSpec]) -> None:
        """Reallocate each buffer that is too small for `specs`, which changes its address and discards its contents."""
        for name, byte_count in self._find_undersized_buffers(specs).items():
            if name in self._staging_buffers:
                self._device.free(self._staging_buffers.pop(name).ctypes.data)
            if name in self._device_addresses:
                self._device.free(self._device_addresses.pop(name))
            self._device_addresses[name] = self._device.allocate(byte_count)
            self._staging_buffers[name] = self._device.allocate_pinned(byte_count)

    def get_buffers(self, specs: Mapping[str, TensorSpec]) -> dict[str, DeviceBuffer]:
        """Return the device buffer of each tensor in `specs`, with that spec's shape and dtype."""
        return {name: DeviceBuffer(self._device_addresses[name], *spec) for name, spec in specs.items()}

    def upload(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        """Stack the host `arrays`, which must have one shape, and enqueue a single copy of them to tensor `name`."""
        staging_array = np.ndarray((len(arrays), *arrays[0].shape), arrays[0].dtype, self._staging_buffers[name])
        for destination, array in zip(staging_array, arrays, strict=True):
            np.copyto(destination, array)
        self._enqueue_copy(
            "cuMemcpyHtoDAsync", self._device_addresses[name], staging_array.ctypes.data, staging_array.nbytes
        )

    def download(self, name: str, spec: TensorSpec) -> np.ndarray:
        """Enqueue a device-to-host copy of a tensor.

        Args:
            name: The tensor's name.
            spec: Its current shape and dtype.

        Returns:
            Its pinned staging array, which is valid after the stream is synchronized, until the next download of
            `name`.
        """
        staging_array = np.ndarray(spec.shape, spec.dtype, self._staging_buffers[name])
        self._enqueue_copy(
            "cuMemcpyDtoHAsync", staging_array.ctypes.data, self._device_addresses[name], staging_array.nbytes
        )
        return staging_array

    def copy_from_cupy(self, name: str, arrays: Sequence[Any]) -> None:
        """Enqueue copies that stack the contiguous CuPy `arrays`, which must have one shape, in tensor `name`."""
        for index, array in enumerate(arrays):
            destination = self._device_addresses[name] + index * array.nbytes
            self._enqueue_copy("cuMemcpyDtoDAsync", destination, array.data.ptr, array.nbytes)

    def copy_to_cupy(self, name: str, array: Any) -> None:
        """Enqueue a copy of tensor `name` into the contiguous CuPy `array`."""
        self._enqueue_copy("cuMemcpyDtoDAsync", array.data.ptr, self._device_addresses[name], array.nbytes)

    def _enqueue_copy(self, function_name: str, destination: int, source: int, byte_count: int) -> None:
        self._device.call(function_name, destination, source, byte_count, self._device.stream)

    def _find_undersized_buffers(self, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
        """Return the required size in bytes of each buffer that is missing or too small for `specs`."""
        sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, (shape, dtype) in specs.items()}
        return {name: size for name, size in sizes.items() if size > len(self._staging_buffers.get(name, ()))}
