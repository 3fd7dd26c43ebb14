"""A fake of CuPy that computes with NumPy, and tracks streams and devices.

Results are computed immediately, but each operation counts as pending on the current stream, for every allocation that
it reads or writes, until that stream is synchronized. These raise `GpuMisuseError`:

- accessing an allocation that has pending work on another stream, from CuPy or from the fake driver;
- computing on an array whose device is not the current device;
- passing a host array to a kernel, or converting a device array to NumPy implicitly.
"""

import threading
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fakes import DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, Transfer, fail_if

_DLPACK_CUDA_DEVICE_TYPE = 2


class FakeStream:
    """A CUDA stream. Work enqueued on it is pending until `synchronize_count` next changes."""

    def __init__(self, name):
        self.name = name
        self.synchronize_count = 0

    def synchronize(self):
        self.synchronize_count += 1


class FakeDevice:
    """A `cupy.cuda.Device`: a context manager that makes device `id` current on the calling thread."""

    def __init__(self, cupy, index):
        self._cupy, self.id = cupy, index

    def __enter__(self):
        self._cupy.device_stack.append(self.id)
        return self

    def __exit__(self, *_):
        self._cupy.device_stack.pop()


class Allocation:
    """A block of memory on one device, which an array shares with its views."""

    def __init__(self, device_index):
        self.device_index = device_index
        self._last_use = None  # a stream, and its `synchronize_count` when it last used the block

    def check_access(self, stream):
        """Fail if the block has pending work on a stream other than `stream`."""
        if self._last_use is not None:
            last_stream, synchronize_count = self._last_use
            is_pending = last_stream.synchronize_count == synchronize_count
            fail_if(is_pending and last_stream is not stream, f"the memory has pending work on {last_stream.name}")

    def record_use(self, stream):
        """Record work on `stream` that reads or writes the block."""
        self.check_access(stream)
        self._last_use = stream, stream.synchronize_count


class DeviceArray(NDArrayOperatorsMixin):
    """A `cupy.ndarray`, whose contents are the NumPy array `values`."""

    def __init__(self, cupy, values, allocation):
        self._cupy, self.values, self.allocation = cupy, values, allocation
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        self.device = FakeDevice(cupy, allocation.device_index)

    @property
    def data(self):
        fail_if(not self.values.flags.c_contiguous, "the address of a non-contiguous array was requested")
        self._cupy.exported_arrays[id(self)] = self
        return SimpleNamespace(ptr=self.values.ctypes.data)

    def get(self):
        """Copy to the host. As in CuPy, this works from any device, and blocks on the stream of the array's device."""
        with self.device:
            stream = self._cupy.cuda.get_current_stream()
        self.allocation.check_access(stream)
        stream.synchronize()
        self._cupy.transfers.append(Transfer(DEVICE_TO_HOST, self.nbytes))
        return self.values.copy()

    def __dlpack_device__(self):
        return _DLPACK_CUDA_DEVICE_TYPE, self.device.id

    def __array__(self, *_, **__):
        fail_if(condition=True, message="implicit copy of a device array to the host")

    def __array_ufunc__(self, ufunc, method, *inputs, out=()):
        options = {"out": tuple(map(_unwrap_operand, out))} if out else {}
        values = getattr(ufunc, method)(*map(_unwrap_operand, inputs), **options)
        result = self._cupy.record_kernel(values, *inputs, *out)
        return out[0] if out else result

    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        values = self.values[tuple(map(_unwrap_operand, items))]
        if any(isinstance(item, DeviceArray | list) for item in items):
            return self._cupy.record_kernel(values, self, *items)
        return DeviceArray(self._cupy, values, self.allocation)  # basic indexing creates a view, and runs no kernel

    def __setitem__(self, key, source):
        self.values[key] = _unwrap_operand(source)
        self._cupy.record_kernel(self.values, self, source)

    def __getattr__(self, name):
        if name not in ("astype", "copy", "reshape", "take"):
            raise AttributeError(name)
        return partial(self._call_method, name)

    def _call_method(self, name, *arguments, **options):
        values = getattr(self.values, name)(*map(_unwrap_operand, arguments), **options)
        if np.may_share_memory(values, self.values):
            return DeviceArray(self._cupy, values, self.allocation)
        return self._cupy.record_kernel(values, self, *arguments)


def _unwrap_operand(operand):
    fail_if(isinstance(operand, np.ndarray), "a host array was passed to a kernel")
    return operand.values if isinstance(operand, DeviceArray) else operand


class FakeCupy:
    """The `cupy` module. Each device has one stream, which is always its current stream.

    Attributes:
        transfers: The copies that CuPy made between the host and a device, or between two devices.
        synchronized_handles: The stream handles that were passed to `cupy.cuda.runtime.streamSynchronize`.
        exported_arrays: The live arrays whose address was requested, which the fake driver may therefore access.
    """

    maximum, minimum = np.maximum, np.minimum  # these dispatch to `DeviceArray.__array_ufunc__`

    def __init__(self):
        self.transfers, self.synchronized_handles = [], []
        self.exported_arrays = weakref.WeakValueDictionary()
        self._thread_state = threading.local()
        self._device_streams, self._producer_streams = {}, {}
        self.cuda = SimpleNamespace(
            Device=partial(FakeDevice, self),
            get_current_stream=lambda: self._get_device_stream(self.device_stack[-1]),
            runtime=SimpleNamespace(streamSynchronize=self._synchronize_handle),
        )

    # The interface for tests and for the other fakes.

    @property
    def device_stack(self):
        """The calling thread's nested `Device` blocks. The last item is the index of the current device."""
        return vars(self._thread_state).setdefault("device_stack", [0])

    def create_array(self, values, *, device_index=0, stream_handle=None):
        """Wrap `values` as an array that its producer is still writing, without recording a transfer.

        The pending write is on the producer's stream `stream_handle`, or by default on CuPy's stream of the device.
        """
        allocation = Allocation(device_index)
        if stream_handle is None:
            allocation.record_use(self._get_device_stream(device_index))
        else:
            allocation.record_use(self._get_producer_stream(stream_handle))
        return DeviceArray(self, values, allocation)

    def record_kernel(self, result_values, *operands):
        """Record a kernel on the current stream that uses `operands`, and return `result_values` as its output."""
        device_index, stream = self.device_stack[-1], self.cuda.get_current_stream()
        for operand in operands:
            if isinstance(operand, DeviceArray):
                fail_if(
                    operand.device.id != device_index,
                    f"the array is on device {operand.device.id}, but the current device is {device_index}",
                )
                operand.allocation.record_use(stream)
        return self.create_array(result_values, device_index=device_index)

    def _get_device_stream(self, device_index):
        return self._device_streams.setdefault(device_index, FakeStream(f"CuPy's stream of device {device_index}"))

    def _get_producer_stream(self, handle):
        return self._producer_streams.setdefault(handle, FakeStream(f"producer stream {handle}"))

    def _synchronize_handle(self, handle):
        self.synchronized_handles.append(handle)
        self._get_producer_stream(handle).synchronize()

    # CuPy's API.

    def asarray(self, array):
        """Upload a host array, or import a GPU array. As in CuPy, one from another device is copied to this one."""
        if isinstance(array, np.ndarray):
            self.transfers.append(Transfer(HOST_TO_DEVICE, array.nbytes))
            return self.record_kernel(array.copy())
        if array.allocation.device_index == self.device_stack[-1]:
            return self.from_dlpack(array)
        self.transfers.append(Transfer(DEVICE_TO_DEVICE, array.values.nbytes))
        return self.record_kernel(array.values.copy())

    def from_dlpack(self, array):
        fail_if(array.allocation.device_index != self.device_stack[-1], "DLPack import from a non-current device")
        return DeviceArray(self, array.values, array.allocation)

    def ascontiguousarray(self, array):
        if array.values.flags.c_contiguous:
            return array
        return self.record_kernel(np.ascontiguousarray(array.values), array)

    def clip(self, array, minimum, maximum):
        return self.record_kernel(array.values.clip(minimum, maximum), array)

    def stack(self, arrays, axis):
        return self.record_kernel(np.stack([array.values for array in arrays], axis), *arrays)

    def flatnonzero(self, array):
        return self.record_kernel(np.flatnonzero(array.values), array)

    def empty(self, shape, dtype):
        """Return an array of junk values that has pending work on the current stream.

        CuPy's memory pool reuses a freed block without waiting for the kernels that still use it. Any thread may have
        freed the block, so the fake always assumes the worst case.
        """
        return self.record_kernel(np.full(shape, 77 if dtype == np.uint8 else np.nan, dtype))

    def zeros(self, shape, dtype):
        return self.record_kernel(np.zeros(shape, dtype))


def export_array(array, interface):
    """Return `array` as another library's GPU array, which supports only `interface`: "dlpack" or "array interface"."""
    if interface == "dlpack":
        protocol = {"__dlpack_device__": array.__dlpack_device__}
    else:
        protocol = {"__cuda_array_interface__": {}}
    return SimpleNamespace(values=array.values, allocation=array.allocation, **protocol)
