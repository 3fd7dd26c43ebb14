"""The fakes accept no more than the real libraries do, and detect faults that are injected into ecam."""

import importlib.util
import inspect
import re
import sys
from contextlib import closing, nullcontext

import numpy as np
import pytest

from ecam import Field
from ecam.backends.cuda.device import CudaDevice
from ecam.backends.cuda.executor import CudaExecutor
from ecam.imaging.frame import Frame
from ecam.imaging.gpu_arrays import use_array_device
from fakes import GpuMisuseError, tensorrt
from fakes.cupy import FakeCupy

INSTALLED_TENSORRT_MODULES = [name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)]


@pytest.fixture
def device(gpu):
    with closing(CudaDevice(0)) as cuda_device:
        yield cuda_device


@pytest.mark.parametrize("module_name", INSTALLED_TENSORRT_MODULES)
def test_fake_tensorrt_matches_real_names_and_parameter_counts(module_name):
    real_module, fake_module = importlib.import_module(module_name), tensorrt.create_module(None, is_rtx=True)
    skipped_names = tensorrt.RTX_ONLY_NAMES if module_name == "tensorrt" else set()
    for fake_enum in fake_module.enums:
        if fake_enum.__name__ not in skipped_names:
            assert fake_enum.__members__.keys() <= getattr(real_module, fake_enum.__name__).__members__.keys()
    members = [
        (fake_class.__name__, name, member)
        for fake_class in fake_module.classes
        for name, member in vars(fake_class).items()
        if not name.startswith("_") and skipped_names.isdisjoint({fake_class.__name__, name})
    ]
    for class_name, name, fake_member in members:
        real_member = getattr(getattr(real_module, class_name), name)
        if inspect.isfunction(fake_member):
            # pybind11 gives the signature of each overload only in the docstring.
            signatures = [line for line in real_member.__doc__.splitlines() if f"{name}(self" in line]
            parameter_counts = [re.sub("<.*?>", "", line).count(": ") for line in signatures]
            assert len(inspect.signature(fake_member).parameters) in parameter_counts, (name, signatures)
    assert len(members) == (8 if skipped_names else 16)


def test_driver_requires_a_current_context(device):
    with pytest.raises(GpuMisuseError, match="no context"):
        device.allocate(8)


def test_driver_completes_a_copy_only_at_synchronization(gpu, device):
    with device.make_current():
        address, host_array = device.allocate(8), device.allocate_pinned(8)
        host_array[:] = 1
        device.call("cuMemcpyHtoDAsync", address, host_array.ctypes.data, 8, device.stream)
        assert not (gpu.driver.get_device_bytes(address, 8) == 1).any()
        device.synchronize()
        assert (gpu.driver.get_device_bytes(address, 8) == 1).all()


def test_driver_detects_use_after_free(device):
    with device.make_current():
        address, host_array = device.allocate(8), device.allocate_pinned(8)
        device.free(address)
        with pytest.raises(GpuMisuseError, match="after free"):
            device.call("cuMemcpyHtoDAsync", address, host_array.ctypes.data, 8, device.stream)


def test_driver_checks_argument_types_with_the_real_binding(device):
    from fakes.driver import is_libcuda_missing

    if not is_libcuda_missing():
        pytest.skip("with libcuda installed, the real binding would run the call")
    with device.make_current(), pytest.raises(TypeError):
        device.call("cuGraphLaunch", "not a graph", device.stream)


def test_driver_rejects_a_stream_of_another_device(device):
    with (
        closing(CudaDevice(1)) as second_device,
        second_device.make_current(),
        pytest.raises(GpuMisuseError, match="another device"),
    ):
        device.synchronize()


@pytest.mark.parametrize("cupy_role", ["source", "destination"])
def test_driver_copy_requires_cupy_stream_to_be_synchronized(gpu, device, cupy_role):
    array = gpu.cupy.zeros(8, np.uint8)[2:]  # a view shares the pending work of its base
    with device.make_current():
        addresses = [device.allocate(6), array.data.ptr]
        destination, source = addresses if cupy_role == "source" else reversed(addresses)
        with gpu.cupy.cuda.Device(1):
            gpu.cupy.cuda.get_current_stream().synchronize()
        with pytest.raises(GpuMisuseError, match="pending work on CuPy's stream of device 0"):
            device.call("cuMemcpyDtoDAsync", destination, source, 6, device.stream)
        gpu.cupy.cuda.get_current_stream().synchronize()
        device.call("cuMemcpyDtoDAsync", destination, source, 6, device.stream)
        device.synchronize()


def test_cupy_kernel_requires_producer_stream_to_be_synchronized():
    cupy = FakeCupy()
    array = cupy.create_array(np.zeros(3), stream_handle=7)
    with pytest.raises(GpuMisuseError, match="pending work on producer stream 7"):
        array + 1
    cupy.cuda.runtime.streamSynchronize(7)
    assert (array + 1).get().tolist() == [1, 1, 1]


def test_cupy_kernel_requires_the_array_device_to_be_current():
    array = FakeCupy().create_array(np.zeros(3), device_index=1)
    with pytest.raises(GpuMisuseError, match="on device 1, but the current device is 0"):
        array + 1
    with array.device:
        result = array + 1
    assert (result.device.id, result.get().tolist()) == (1, [1, 1, 1])


@pytest.mark.parametrize(
    "operation",
    [lambda array: array + np.ones(3), np.asarray, lambda array: array.take(np.arange(2))],
    ids=["add", "asarray", "take"],
)
def test_cupy_array_does_not_mix_with_host_arrays(operation):
    with pytest.raises(GpuMisuseError):
        operation(FakeCupy().zeros(3, np.float32))


def test_torch_graph_has_no_effect_until_replayed(gpu, device):
    pytest.importorskip("torch")
    torch = gpu.torch
    source, destination, graph = torch.zeros(2), torch.zeros(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=int(device.stream), capture_error_mode="thread_local"):
        destination.copy_(source + 1)
        with pytest.raises(GpuMisuseError):
            float(source.sum())
    assert not destination.any()
    source += 5
    graph.replay()
    assert destination.tolist() == [6, 6]


# Each of the following tests first runs its scenario unmodified, and then again with one fault injected.


def test_missing_frame_synchronization_is_detected(gpu, frame, monkeypatch):
    def make_contiguous(self):
        return Frame(self.xp.ascontiguousarray(self.pixels), self.order, self.xp)

    # The field is fixed, because field detection reads from the GPU, which synchronizes the stream as a side effect.
    with gpu.open_classifier("rtx", field=Field.rectangle(0, 0, *frame.shape[1::-1])) as classifier:
        assert classifier.predict(gpu.cupy.create_array(frame)).label
        monkeypatch.setattr(Frame, "synchronize", make_contiguous)
        with pytest.raises(GpuMisuseError, match="pending work on CuPy's stream"):
            classifier.predict(gpu.cupy.create_array(frame))


def test_missing_synchronization_after_heatmap_allocation_is_detected(gpu, frame, monkeypatch):
    with gpu.open_classifier("rtx") as classifier:
        assert classifier.predict(frame, heatmap="device").label
        monkeypatch.setattr(CudaExecutor, "_allocate_cupy_array", lambda _, spec: gpu.cupy.empty(*spec))
        with pytest.raises(GpuMisuseError, match="pending work on CuPy's stream"):
            classifier.predict(frame, heatmap="device")


def test_missing_device_switch_is_detected(gpu, frame, monkeypatch):
    with gpu.open_classifier("rtx", device="cuda:1") as classifier:
        assert classifier.predict(gpu.cupy.create_array(frame, device_index=1)).label
        for name, module in list(sys.modules.items()):
            if name.startswith("ecam.") and vars(module).get("use_array_device") is use_array_device:
                monkeypatch.setattr(module, "use_array_device", lambda _: nullcontext())
        with pytest.raises(GpuMisuseError, match="on device 1, but the current device is 0"):
            classifier.predict(gpu.cupy.create_array(frame, device_index=1))
