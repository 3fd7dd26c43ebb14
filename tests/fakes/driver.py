"""A fake of the CUDA driver API.

Enqueued work runs only when the stream is synchronized. Until then the destination of a copy is filled with 0xFF bytes,
which are NaN in float32. Addresses are resolved when the work runs, so freeing memory too early is detected.
"""

import contextlib
import itertools
import math
import threading

import numpy as np
from cuda.bindings import driver as real_driver

from fakes import DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, Transfer, fail_if

_POISON_BYTE = 0xFF
_ALIGNMENT_BYTES = 256
_CONTEXT_FREE_PREFIXES = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush")
_NOT_CAPTURABLE_PREFIXES = ("cuMemAlloc", "cuMemFree", "cuStreamSync")


def is_libcuda_missing():
    try:
        real_driver.cuDriverGetVersion()
    except RuntimeError:
        return True
    return False


def _find_block_start(blocks, address):
    """Return the key of the block in `blocks` that contains `address`, or None."""
    return next((start for start, block in blocks.items() if 0 <= address - start < len(block)), None)


def _get_bytes(blocks, address, byte_count):
    start = _find_block_start(blocks, address)
    fail_if(start is None, "use after free, or of the wrong kind of memory")
    block = blocks[start][address - start :]
    fail_if(byte_count > len(block), "access past the end of a buffer")
    return block[:byte_count]


class FakeDriver:
    """The `cuda.bindings.driver` module. Each driver function `cuName` is implemented by the method `_cuName`.

    Args:
        cupy: The fake CuPy, whose arrays a device-to-device copy may access.

    Attributes:
        device_count: The number of GPUs.
        capability: Their compute capability.
        calls: The names of the driver functions that were called, in order.
        transfers: The copies that were enqueued.
        injected_failures: The status that each operation will fail with at its next call. See `inject_failure`.
        graphs: The recorded work of each live graph or executable graph, by handle.
        stream_devices: The device index of each live stream, by handle.
    """

    def __init__(self, cupy):
        self.device_count, self.capability = 2, (8, 9)
        self.calls, self.transfers, self.injected_failures = [], [], {}
        self.graphs, self.stream_devices = {}, {}
        self._cupy = cupy
        self._device_blocks, self._pinned_blocks, self._freed_blocks = {}, {}, []
        self._work_queue, self._captured_work = [], None
        self._retained_devices = []  # a device's index appears once for each reference to its primary context
        self._thread_state, self._handle_counter = threading.local(), itertools.count(1)

    def __getattr__(self, name):
        real_attribute = getattr(real_driver, name)  # raises for a name that the real module does not have
        if not name.startswith("cu"):
            return real_attribute

        def call_function(*arguments):
            if name not in self.calls and is_libcuda_missing():
                # The real binding converts its arguments before it loads libcuda, so wrong types raise TypeError.
                with contextlib.suppress(RuntimeError):
                    real_attribute(*arguments)
            self.calls.append(name)
            if not name.startswith(_CONTEXT_FREE_PREFIXES):
                self.check_context()
            fail_if(self.is_capturing and name.startswith(_NOT_CAPTURABLE_PREFIXES), f"{name} during a capture")
            if name in self.injected_failures:
                if name == "cuStreamEndCapture":
                    self._captured_work = None
                return self.injected_failures.pop(name), None
            result = getattr(type(self), f"_{name}")(self, *arguments)
            return (real_driver.CUresult.CUDA_SUCCESS,) + (() if result is None else (result,))

        return call_function

    # The interface for tests and for the other fakes.

    @property
    def is_capturing(self):
        return self._captured_work is not None

    @property
    def leaks(self):
        """The non-empty collections of live resources."""
        resources = self._device_blocks, self._pinned_blocks, self.graphs, self.stream_devices, self._retained_devices
        return [collection for collection in (*resources, self._context_stack) if collection]

    def inject_failure(self, operation, status_name="CUDA_ERROR_OUT_OF_MEMORY"):
        """Make the next call of `operation` fail. It is a driver function, or a name that another fake checks."""
        self.injected_failures[operation] = getattr(real_driver.CUresult, status_name)

    def consume_failure(self, operation):
        """Return whether a failure was injected for `operation`, and clear it."""
        return self.injected_failures.pop(operation, None) is not None

    def check_context(self):
        fail_if(not self._context_stack, "no context is current")

    def check_stream(self, stream, device_index=None):
        """Fail unless this driver created `stream`, on device `device_index` if that is given."""
        fail_if(int(stream) not in self.stream_devices, "the stream is not the executor's")
        fail_if(device_index not in (None, self.stream_devices[int(stream)]), "the stream belongs to another device")

    def get_device_bytes(self, address, byte_count):
        return _get_bytes(self._device_blocks, address, byte_count)

    def get_device_array(self, address, shape, dtype):
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        return self.get_device_bytes(address, byte_count).view(dtype).reshape(shape)

    def enqueue_work(self, stream, work):
        """Append the function `work` to the capture in progress, or else to the queue."""
        self.check_stream(stream, self._context_stack[-1])
        (self._captured_work if self.is_capturing else self._work_queue).append(work)

    def run_queued_work(self):
        while self._work_queue:
            self._work_queue.pop(0)()

    # Contexts and memory.

    @property
    def _context_stack(self):
        """The device indices of the calling thread's contexts. The last one is current."""
        return vars(self._thread_state).setdefault("context_stack", [])

    def _allocate_block(self, blocks, byte_count):
        unaligned = np.full(byte_count + _ALIGNMENT_BYTES, _POISON_BYTE, np.uint8)
        block = unaligned[-unaligned.ctypes.data % _ALIGNMENT_BYTES :][:byte_count]
        blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _free_block(self, blocks, address):
        fail_if(self._work_queue, "memory was freed while work is queued")
        _get_bytes(blocks, address, 0)
        block = blocks.pop(address)
        block[:] = _POISON_BYTE
        self._freed_blocks.append(block)  # keeps the address from being reused

    def _get_pinned_bytes(self, address, byte_count):
        return _get_bytes(self._pinned_blocks, address, byte_count)

    def _get_device_or_cupy_bytes(self, address, byte_count):
        """Resolve an address from `cuMemAlloc` or of a CuPy array, which must have no pending work on any stream."""
        if _find_block_start(self._device_blocks, address) is not None:
            return self.get_device_bytes(address, byte_count)
        blocks = {}
        for array in self._cupy.exported_arrays.values():
            if 0 <= address - array.values.ctypes.data < array.nbytes:
                array.allocation.check_access(stream=None)
                blocks[array.values.ctypes.data] = array.values.reshape(-1).view(np.uint8)
        return _get_bytes(blocks, address, byte_count)

    def _enqueue_copy(self, direction, destination, source, byte_count, stream):
        resolve_destination, resolve_source = {
            HOST_TO_DEVICE: (self.get_device_bytes, self._get_pinned_bytes),
            DEVICE_TO_HOST: (self._get_pinned_bytes, self.get_device_bytes),
            DEVICE_TO_DEVICE: (self._get_device_or_cupy_bytes, self._get_device_or_cupy_bytes),
        }[direction]
        self.transfers.append(Transfer(direction, byte_count))
        resolve_source(source, byte_count)  # a GPU may start the copy at once, so the source must be ready now
        resolve_destination(destination, byte_count)[:] = _POISON_BYTE
        self.enqueue_work(
            stream, lambda: np.copyto(resolve_destination(destination, byte_count), resolve_source(source, byte_count))
        )

    # The driver's functions.

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGetCount(self):
        return self.device_count

    def _cuDeviceGet(self, index):
        fail_if(index >= self.device_count, f"device {index} does not exist")
        return real_driver.CUdevice(index)

    def _cuDeviceGetName(self, length, device):
        return b"Fake GPU\0   "

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def _cuDevicePrimaryCtxRetain(self, device):
        self._retained_devices.append(int(device))
        return real_driver.CUcontext(int(device) + 1)  # 0 is the null context

    def _cuDevicePrimaryCtxRelease(self, device):
        fail_if(int(device) not in self._retained_devices, "the context was released twice")
        self._retained_devices.remove(int(device))

    def _cuCtxPushCurrent(self, context):
        device_index = int(context) - 1
        fail_if(device_index not in self._retained_devices, "the context was already released")
        self._context_stack.append(device_index)

    def _cuCtxPopCurrent(self):
        return real_driver.CUcontext(self._context_stack.pop() + 1)

    def _cuStreamCreate(self, flags):
        fail_if(not flags, "the stream must be non-blocking")
        handle = 100 + next(self._handle_counter)
        self.stream_devices[handle] = self._context_stack[-1]
        return real_driver.CUstream(handle)

    def _cuStreamDestroy(self, stream):
        del self.stream_devices[int(stream)]

    def _cuStreamSynchronize(self, stream):
        self.check_stream(stream, self._context_stack[-1])
        self.run_queued_work()

    def _cuMemGetInfo(self):
        return (8 << 30) - sum(map(len, self._device_blocks.values()))

    def _cuMemAlloc(self, byte_count):
        return real_driver.CUdeviceptr(self._allocate_block(self._device_blocks, byte_count))

    def _cuMemAllocHost(self, byte_count):
        return self._allocate_block(self._pinned_blocks, byte_count)

    def _cuMemFree(self, address):
        self._free_block(self._device_blocks, address)

    def _cuMemFreeHost(self, address):
        self._free_block(self._pinned_blocks, address)

    def _cuMemcpyHtoDAsync(self, destination, source, byte_count, stream):
        self._enqueue_copy(HOST_TO_DEVICE, destination, source, byte_count, stream)

    def _cuMemcpyDtoHAsync(self, destination, source, byte_count, stream):
        self._enqueue_copy(DEVICE_TO_HOST, destination, source, byte_count, stream)

    def _cuMemcpyDtoDAsync(self, destination, source, byte_count, stream):
        self._enqueue_copy(DEVICE_TO_DEVICE, destination, source, byte_count, stream)

    def _cuStreamBeginCapture(self, stream, mode):
        fail_if(self.is_capturing or mode.name.endswith("GLOBAL"), "the capture is nested or in global mode")
        self._captured_work = []

    def _cuStreamEndCapture(self, stream):
        handle = next(self._handle_counter)
        self.graphs[handle], self._captured_work = self._captured_work, None
        return real_driver.CUgraph(handle)

    def _cuGraphInstantiate(self, graph, flags):
        handle = next(self._handle_counter)
        self.graphs[handle] = self.graphs[int(graph)]
        return real_driver.CUgraphExec(handle)

    def _cuGraphLaunch(self, graph, stream):
        fail_if(int(graph) not in self.graphs, "the graph was already destroyed")
        for work in self.graphs[int(graph)]:
            self.enqueue_work(stream, work)

    def _cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy
