"""Access to one GPU through the CUDA driver API: its primary context, a private stream, and memory allocation."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ecam.array_types import Pixels
from ecam.errors import BackendError, BackendUnavailableError
from ecam.optional_imports import import_optional

_MAX_NAME_BYTES = 128
# The results of `cuInit` which mean that the GPU or its driver is absent. Any other error means that CUDA is broken.
_UNAVAILABLE_STATUS_NAMES = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


class CudaDevice:
    """A GPU's primary context, which PyTorch and CuPy also use, with a stream and the allocations made through it.

    The context is current only inside `make_current`, so each thread's own current context is preserved.

    Args:
        index: The device's index, as in `cuda:N`.

    Attributes:
        driver: The module `cuda.bindings.driver`.
        name: The GPU's model name.
        architecture: Its compute capability, such as "sm_89".
        stream: A non-blocking `CUstream`.

    Raises:
        BackendUnavailableError: If `cuda-bindings`, the driver or the device is absent.
        BackendError: If a driver call fails.
    """

    def __init__(self, index: int) -> None:
        self.driver = import_optional("cuda.bindings.driver", "cuda")
        self._initialize_driver()
        if index >= (device_count := self.call("cuDeviceGetCount")):
            raise BackendUnavailableError(f"device cuda:{index} does not exist; this machine has {device_count} GPU(s)")
        self._handle = self.call("cuDeviceGet", index)
        self.name: str = self.call("cuDeviceGetName", _MAX_NAME_BYTES, self._handle).split(b"\0")[0].decode()
        attributes = self.driver.CUdevice_attribute
        major = self.call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._handle)
        minor = self.call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._handle)
        self.architecture = f"sm_{major}{minor}"
        self._context = self.call("cuDevicePrimaryCtxRetain", self._handle)
        self._deallocators: dict[int, str] = {}  # the driver function that frees each allocated address
        # With a blocking stream, the host's work on the default stream would stall ours and invalidate a capture.
        flags = int(self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        try:
            with self.make_current():
                self.stream = self.call("cuStreamCreate", flags)
        except BackendError:
            self.call("cuDevicePrimaryCtxRelease", self._handle)
            raise

    def _initialize_driver(self) -> None:
        """Call `cuInit`, and distinguish an absent GPU from one that fails."""
        message = "no NVIDIA GPU is usable ({}); install NVIDIA's driver"
        try:
            status, *_ = self.driver.cuInit(0)
        except RuntimeError as error:
            raise BackendUnavailableError(message.format("libcuda cannot be loaded")) from error
        if status != self.driver.CUresult.CUDA_SUCCESS:
            error_type = BackendUnavailableError if status.name in _UNAVAILABLE_STATUS_NAMES else BackendError
            raise error_type(message.format(f"cuInit failed with {status.name}"))

    def call(self, function_name: str, *arguments: object) -> Any:
        """Call a driver function and check its status.

        Args:
            function_name: A function of `cuda.bindings.driver`, such as "cuMemAlloc".
            *arguments: Its arguments.

        Returns:
            The first value that it returns after the status, or None if there is none.

        Raises:
            BackendError: If the status is not `CUDA_SUCCESS`.
        """
        status, *results = getattr(self.driver, function_name)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"{function_name} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Make the context current on this thread for a `with` block, as all memory and stream operations require."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def allocate(self, byte_count: int) -> int:
        """Allocate `byte_count` bytes of device memory and return their address, which is a multiple of 256."""
        address = int(self.call("cuMemAlloc", max(byte_count, 1)))
        self._deallocators[address] = "cuMemFree"
        return address

    def allocate_pinned(self, byte_count: int) -> Pixels:
        """Allocate `byte_count` bytes of pinned host memory and return a 1-D view, which is valid until it is freed."""
        address = int(self.call("cuMemAllocHost", byte_count))
        self._deallocators[address] = "cuMemFreeHost"
        return np.asarray((ctypes.c_uint8 * byte_count).from_address(address), np.uint8)

    def free(self, address: int) -> None:
        """Free the device or pinned allocation that starts at `address`."""
        self.call(self._deallocators.pop(address), address)

    def synchronize(self) -> None:
        """Wait until all work on `stream` is complete."""
        self.call("cuStreamSynchronize", self.stream)

    def close(self) -> None:
        """Wait for the stream, free all remaining allocations, destroy the stream and release the context."""
        try:
            with self.make_current():
                self.synchronize()
                for address in list(self._deallocators):
                    self.free(address)
                self.call("cuStreamDestroy", self.stream)
        finally:
            self.call("cuDevicePrimaryCtxRelease", self._handle)
