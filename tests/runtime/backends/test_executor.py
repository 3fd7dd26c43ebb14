"""The real GPU pipeline, executor and backends, running on the fakes of CUDA, CuPy, TensorRT and the rest."""

import errno
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ecam import BackendError, Classifier, Field, FrameError, LiveStream, ModelError, Stream, Yuv
from ecam.backends.base import BackendOptions
from ecam.backends.cuda import onnxruntime_backend, tensorrt_backend
from ecam.backends.cuda.device import CudaDevice
from ecam.errors import BackendUnavailableError
from ecam.graph.inputs import GraphShapes
from ecam.imaging.resize import resize_image
from ecam.imaging.synthetic import compose_screen
from ecam.model.parity import TOLERANCES
from fakes import DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE
from fakes.cupy import DeviceArray, export_array
from fakes.fixtures import GPU_BACKENDS
from harness.yuv import convert_to_yuv

# The backends share the executor, so only one of them runs without the slow tests.
parametrize_backend = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=() if name == "rtx" else pytest.mark.slow) for name in GPU_BACKENDS]
)
# The float32 outputs other than the heatmap, for a working size of 458x308: one logit, eight quality metrics, the
# distance, and the logit map at stride 16.
SMALL_DOWNLOADS = [(DEVICE_TO_HOST, 4 * value_count) for value_count in (1, 8, 1, 19 * 29)]
GPU_0_OPTIONS = BackendOptions(0, "auto", None)


@pytest.fixture
def cpu_classifier(classifier):
    return classifier


def assert_predictions_match(actual, expected, precision="fp16"):
    assert (actual.reason, actual.field, actual.region) == (expected.reason, expected.field, expected.region)
    if expected.reason is None:
        assert actual.score == pytest.approx(expected.score, abs=TOLERANCES[precision].score)
        assert (actual.distance, actual.peak) == pytest.approx((expected.distance, expected.peak), abs=0.01)
        heatmap = actual.heatmap.get() if isinstance(actual.heatmap, DeviceArray) else actual.heatmap
        np.testing.assert_allclose(heatmap, expected.heatmap, atol=TOLERANCES[precision].heatmap)


def get_transfer_sizes(transfers, direction):
    return [transfer.byte_count for transfer in transfers if transfer.direction == direction]


def get_warnings(caplog):
    return [message for name, level, message in caplog.record_tuples if (name, level) == ("ecam", logging.WARNING)]


# Results and transfers.


@parametrize_backend
@pytest.mark.slow
def test_threads_and_batches_match_the_cpu_without_new_allocations(gpu, backend, cpu_classifier, frame):
    screens = [compose_screen(pixels, (640, 360), 0.2) for pixels in (frame, frame[::-1], frame // 8)]
    frames = [frame, frame[::-1], frame[:, :300], *screens]
    with gpu.open_classifier(backend) as classifier, ThreadPoolExecutor(4) as pool:
        assert classifier.backend_info.device == "cuda:0"
        allocation_count = gpu.driver.calls.count("cuMemAlloc")
        predictions = [*pool.map(classifier.predict, frames * 2), *classifier.predict_batch(frames)]
        assert gpu.driver.calls.count("cuMemAlloc") == allocation_count
    assert predictions[-1].reason == "too dark"
    # Comparing after `close` checks that the predictions own their arrays.
    expected_predictions = list(map(cpu_classifier.predict, frames))
    for actual, expected in zip(predictions, expected_predictions * 3, strict=True):
        assert_predictions_match(actual, expected, classifier.precision)


@parametrize_backend
def test_host_frame_takes_one_upload_and_one_graph_launch(gpu, backend, cpu_classifier, frame, caplog):
    first_screen, second_screen = (compose_screen(pixels, corner=0.2) for pixels in (frame, frame[::-1]))
    expected_transfers = [(HOST_TO_DEVICE, second_screen.nbytes), *SMALL_DOWNLOADS]
    with gpu.open_classifier(backend) as classifier:
        classifier.predict(first_screen)
        preprocessing_input_bytes = sum(get_transfer_sizes(gpu.driver.transfers, HOST_TO_DEVICE)) - first_screen.nbytes
        assert preprocessing_input_bytes < 250_000

        gpu.driver.transfers.clear()
        launch_count = gpu.count_graph_launches()
        score = classifier.predict(second_screen, heatmap=False).score
        assert gpu.driver.transfers == expected_transfers
        assert gpu.count_graph_launches() == launch_count + 1

        gpu.driver.transfers.clear()
        prediction = classifier.predict(second_screen)
        assert gpu.driver.transfers == [*expected_transfers, (DEVICE_TO_HOST, prediction.heatmap.nbytes)]
    assert prediction.score == score
    # The graph was captured on the first screen, so this checks that a replay reads the new input.
    assert_predictions_match(prediction, cpu_classifier.predict(second_screen), classifier.precision)
    assert not get_warnings(caplog)


@parametrize_backend
@pytest.mark.parametrize("interface", ["dlpack", "array interface"])
def test_device_frame_is_not_copied_to_the_host(gpu, backend, cpu_classifier, frame, interface):
    screen = compose_screen(frame, corner=0.2)
    strided_bgra = np.pad(screen[..., [2, 1, 0, 0]], ((0, 0), (0, 64), (0, 0)))[:, :1920]
    device_frame = export_array(gpu.cupy.create_array(strided_bgra, stream_handle=7), interface)
    with gpu.open_classifier(backend) as classifier:
        with_detection = classifier.predict(device_frame, "bgra", heatmap="device", stream=7)
        assert gpu.cupy.synchronized_handles == [7]
        # Field detection reads a thumbnail and a few rows and columns.
        assert sum(transfer.byte_count for transfer in gpu.cupy.transfers) < strided_bgra.nbytes / 60

        gpu.driver.transfers.clear()
        gpu.cupy.transfers.clear()
        with_fixed_field = classifier.predict(device_frame, "bgra", heatmap="device", field=with_detection.field)
        assert gpu.driver.transfers == [
            (DEVICE_TO_DEVICE, strided_bgra.nbytes),
            *SMALL_DOWNLOADS,
            (DEVICE_TO_DEVICE, with_detection.heatmap.nbytes),
        ]
        assert not gpu.cupy.transfers

        assert classifier.predict(export_array(gpu.cupy.create_array(screen // 8), interface)).reason == "too dark"
    expected = cpu_classifier.predict(screen)
    for prediction in (with_detection, with_fixed_field):
        assert_predictions_match(prediction, expected, classifier.precision)


@parametrize_backend
@pytest.mark.parametrize(("pixel_format", "size"), [("nv12", (1280, 720)), ("uyvy", (720, 576))])
def test_yuv_frame_is_converted_on_the_gpu(gpu, backend, cpu_classifier, frame, pixel_format, size):
    order = Yuv(pixel_format, "bt709")
    host_frame = convert_to_yuv(compose_screen(frame, size, corner=0.2), pixel_format)
    expected = cpu_classifier.predict(host_frame, order)
    with gpu.open_classifier(backend) as classifier:
        assert_predictions_match(classifier.predict(host_frame, order), expected, classifier.precision)
        assert (HOST_TO_DEVICE, host_frame.nbytes) in gpu.driver.transfers

        device_frame = gpu.cupy.create_array(host_frame)
        prediction = classifier.predict(device_frame, order, heatmap="device")
        assert_predictions_match(prediction, expected, classifier.precision)
        device_overlay = prediction.overlay(device_frame, order, device=True)
        assert np.array_equal(device_overlay.get(), prediction.overlay(host_frame, order))


@pytest.mark.slow
def test_4k_nv12_frame_exceeds_the_engine_row_limit_and_is_resized_first(gpu, cpu_classifier, frame):
    nv12_frame = convert_to_yuv(compose_screen(frame, (3840, 2160), corner=0.2), "nv12")
    with gpu.open_classifier("tensorrt") as classifier:
        assert_predictions_match(classifier.predict(nv12_frame, "nv12"), cpu_classifier.predict(nv12_frame, "nv12"))


def test_stream_and_live_stream_synchronize_the_producer_stream(gpu, frame):
    with gpu.open_classifier("rtx") as classifier:
        assert Stream(classifier).push(gpu.cupy.create_array(frame, stream_handle=7), 0, stream=7).prediction.label
        with LiveStream(classifier, max_age_s=60) as live_stream:
            live_stream.submit(gpu.cupy.create_array(frame, stream_handle=9), stream=9)
        assert live_stream.latest().prediction.label
    assert gpu.cupy.synchronized_handles == [7, 9]


def test_device_video_transfers_no_pixels_or_inputs_between_field_detections(gpu, frame):
    screen = gpu.cupy.create_array(compose_screen(frame, corner=0.2))
    with gpu.open_classifier("rtx") as classifier:
        stream = Stream(classifier, heatmap="device")
        for index in range(2):
            stream.push(screen, index / 60)
        gpu.driver.transfers.clear()
        gpu.cupy.transfers.clear()
        for index in range(2, 6):
            assert stream.push(screen, index / 60).prediction.label
    assert not gpu.cupy.transfers
    assert not get_transfer_sizes(gpu.driver.transfers, HOST_TO_DEVICE)


@pytest.mark.parametrize("size", [(1920, 1080), (548, 308)])
def test_device_overlay_equals_host_overlay(gpu, frame, size):
    with gpu.open_classifier("rtx") as classifier:
        for host_screen in (compose_screen(frame, size, 0.2), compose_screen(frame // 8, size, 0.2)):
            screen = gpu.cupy.create_array(host_screen[..., [2, 1, 0, 0]])
            prediction = classifier.predict(screen, "bgra", heatmap="device")
            gpu.cupy.transfers.clear()
            overlay = prediction.overlay(screen, "bgra", device=True)
            assert not get_transfer_sizes(gpu.cupy.transfers, DEVICE_TO_HOST)
            assert np.array_equal(overlay.get(), prediction.overlay(screen, "bgra"))
            assert (overlay.get() != screen.get()).any()
        with pytest.raises(FrameError, match="host"):
            prediction.overlay(host_screen, device=True)


@pytest.mark.parametrize("location", ["host", "device"])
@pytest.mark.parametrize("size", [(100, 80), (4096, 2160), (2160, 3000), (5000, 2400)])
@pytest.mark.slow
def test_one_engine_accepts_any_screen_size(gpu, model, frame, size, location):
    screen, field = resize_image(frame, *size), Field.round(0, 0, size[0], min(size))
    rgba_screen = screen[..., [0, 1, 2, 0]]
    if location == "device":
        rgba_screen = gpu.cupy.create_array(rgba_screen)
    with (
        gpu.open_classifier("tensorrt", check_quality=False) as classifier,
        Classifier(model, backend="onnxruntime", device="cpu", check_quality=False) as cpu_classifier,
    ):
        actual = classifier.predict(rgba_screen, "rgba", field=field)
        assert_predictions_match(actual, cpu_classifier.predict(screen, field=field))


@pytest.mark.slow
def test_batch_takes_one_upload_when_its_source_reuses_a_buffer(gpu, cpu_classifier, frame):
    frames = [frame, frame[::-1], frame[:, ::-1]]

    def generate_frames(buffer):
        for pixels in frames:
            buffer[...] = pixels
            yield buffer

    with gpu.open_classifier("rtx") as classifier:
        predictions = classifier.predict_batch(generate_frames(frame.copy()))
        upload_sizes = get_transfer_sizes(gpu.driver.transfers, HOST_TO_DEVICE)
        assert [size // frame.nbytes for size in upload_sizes if size >= frame.nbytes] == [2, 1]
        predictions += classifier.predict_batch(list(map(gpu.cupy.create_array, frames)), heatmap="device")
    for actual, expected in zip(predictions, list(map(cpu_classifier.predict, frames)) * 2, strict=True):
        assert_predictions_match(actual, expected)


# A second GPU.


@parametrize_backend
def test_frame_heatmap_and_overlay_stay_on_the_second_gpu(gpu, backend, cpu_classifier, frame):
    host_screen = compose_screen(frame, (548, 308), 0.2)  # at the working height, so the heatmap is pasted on the GPU
    screen = gpu.cupy.create_array(host_screen, device_index=1)
    with gpu.open_classifier(backend, device="cuda:1") as classifier:
        assert classifier.backend_info.device == "cuda:1"
        assert list(gpu.driver.stream_devices.values()) == [1]
        prediction = classifier.predict(screen, heatmap="device")
    overlay = prediction.overlay(screen, device=True)
    assert (prediction.heatmap.device.id, overlay.device.id) == (1, 1)
    assert not get_transfer_sizes(gpu.cupy.transfers, DEVICE_TO_DEVICE)
    assert gpu.cupy.device_stack == [0]
    assert_predictions_match(prediction, cpu_classifier.predict(host_screen), classifier.precision)
    assert np.array_equal(overlay.get(), prediction.overlay(host_screen))


@pytest.mark.slow
def test_oversized_frame_is_resized_on_the_second_gpu(gpu, cpu_classifier, frame):
    nv12_frame = convert_to_yuv(compose_screen(frame, (2560, 1600), corner=0.2), "nv12")  # 2,400 rows of bytes
    with gpu.open_classifier("rtx", device="cuda:1") as classifier:
        prediction = classifier.predict(gpu.cupy.create_array(nv12_frame, device_index=1), "nv12")
    assert_predictions_match(prediction, cpu_classifier.predict(nv12_frame, "nv12"))


def test_live_stream_accepts_frames_on_the_second_gpu(gpu, frame):
    with (
        gpu.open_classifier("rtx", device="cuda:1") as classifier,
        LiveStream(classifier, max_age_s=60) as live_stream,
    ):
        live_stream.submit(gpu.cupy.create_array(frame, device_index=1))
    assert live_stream.latest().prediction.label


# The graph cache and warm-up.


@pytest.mark.slow
def test_graph_cache_is_bounded_and_keeps_warmup_graphs(gpu, frame):
    screen = compose_screen(frame[:, :385], corner=0.2)
    with gpu.open_classifier("rtx", sizes=[(1350, 1080)], screens=[(1920, 1080)]) as classifier:
        for width in range(224, 250):
            classifier.predict(frame[:, :width], heatmap=False)
        assert len(gpu.driver.graphs) == 17
        capture_count = gpu.driver.calls.count("cuGraphInstantiate")
        assert classifier.predict(screen).label
        assert gpu.driver.calls.count("cuGraphInstantiate") == capture_count


def test_warmup_captures_cuda_graph_for_each_pixel_format(gpu, frame):
    screen = compose_screen(frame, (1280, 720))
    frames = {order: convert_to_yuv(screen, order) for order in ("nv12", "uyvy")}
    field = Field.rectangle(200, 0, 900, 720)
    with gpu.open_classifier("tensorrt", field=field, sizes=[(900, 720)], screens=[(1280, 720, "nv12")]) as classifier:
        classifier.warm(frames["uyvy"], "uyvy")
        assert gpu.driver.calls.count("cuGraphInstantiate") == 2
        assert all(classifier.predict(pixels, order).label for order, pixels in frames.items())
        assert gpu.driver.calls.count("cuGraphInstantiate") == 2


def test_warmup_outside_the_profile_raises_only_if_the_frame_has_a_field(gpu, frame):
    wide_frame = resize_image(frame, 1600, 400)
    with gpu.open_classifier("tensorrt") as classifier:
        classifier.warm(np.zeros_like(wide_frame))
        with pytest.raises(FrameError, match="profile"):
            classifier.warm(wide_frame)


@pytest.mark.slow
def test_torch_compiles_only_during_warmup(gpu, cpu_classifier, frame):
    with gpu.open_classifier("torch", sizes=[(458, 308)]) as classifier:
        for pixels in (frame, frame[:, :300]):
            assert_predictions_match(classifier.predict(pixels), cpu_classifier.predict(pixels), "fp32")
    assert gpu.torch.compile_count == 1


@pytest.mark.slow
def test_buffers_grow_for_a_network_without_a_size_limit(gpu, cpu_classifier, frame, monkeypatch):
    minimal_shapes = GraphShapes((1, 16, 16, 3), (16, 16), 1, 1)
    monkeypatch.setattr("ecam.backends.cuda.executor._DEFAULT_MAX_SHAPES", minimal_shapes)
    with gpu.open_classifier("onnxruntime") as classifier:
        for pixels in (frame, np.tile(frame, (1, 3, 1)), frame):
            assert_predictions_match(classifier.predict(pixels), cpu_classifier.predict(pixels), "fp32")
    assert "cuMemFree" in gpu.driver.calls[: gpu.driver.calls.index("cuMemcpyDtoHAsync")]


# Fallbacks and errors.


@pytest.mark.parametrize(
    ("backend", "operation", "cause"),
    [
        ("tensorrt", "cuStreamBeginCapture", "cuStreamBeginCapture failed with CUDA_ERROR_OUT_OF_MEMORY"),
        ("tensorrt", "cuStreamEndCapture", "cuStreamEndCapture failed with CUDA_ERROR_OUT_OF_MEMORY"),
        ("tensorrt", "cuGraphInstantiate", "cuGraphInstantiate failed with CUDA_ERROR_OUT_OF_MEMORY"),
        ("tensorrt", "execute_async_v3 during capture", "TensorRT could not run the engine"),
        ("rtx", "is_stream_capturable", "cannot capture its execution context for the working size 458x308"),
        ("onnxruntime", "enable_cuda_graph", "cannot use the graph capture feature"),
        ("onnxruntime", "run_with_iobinding", "CUDA failure 900"),
        ("torch", "torch.cuda.graph", "operation not permitted when stream is capturing"),
    ],
)
def test_failed_capture_warns_once_and_runs_without_a_graph(
    gpu, cpu_classifier, frame, caplog, backend, operation, cause
):
    with gpu.open_classifier(backend) as classifier:
        gpu.driver.inject_failure(operation)
        for pixels in (frame, frame[::-1]):
            assert_predictions_match(classifier.predict(pixels), cpu_classifier.predict(pixels), classifier.precision)
    assert not gpu.driver.injected_failures
    assert gpu.count_graph_launches() == 0
    (warning,) = get_warnings(caplog)
    assert cause in warning
    assert "without a CUDA graph" in warning


@pytest.mark.parametrize(
    "operation",
    [
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
        "cuMemcpyHtoDAsync",
        "cuMemcpyDtoHAsync",
        "cuGraphLaunch",
    ],
)
def test_failed_call_raises_and_the_next_frame_succeeds(gpu, cpu_classifier, frame, operation):
    with gpu.open_classifier("rtx") as classifier:
        gpu.driver.inject_failure(operation)
        with pytest.raises(BackendError):
            classifier.predict(frame)
        assert_predictions_match(classifier.predict(frame), cpu_classifier.predict(frame))


@pytest.mark.parametrize(
    "operation", ["cuInit", "cuStreamCreate", "cuMemAlloc", "cuMemAllocHost", "deserialize_cuda_engine"]
)
def test_failed_initialization_leaks_no_resources(gpu, operation):
    gpu.driver.inject_failure(operation)
    with pytest.raises((BackendError, ModelError)):
        gpu.open_classifier("rtx")
    assert not gpu.driver.leaks


def test_onnxruntime_silent_cpu_fallback_raises(gpu):
    gpu.driver.inject_failure("CUDAExecutionProvider")
    with pytest.raises(BackendError, match="could not start CUDA"):
        gpu.open_classifier("onnxruntime")


def test_size_outside_the_profile_raises_with_the_rebuild_options(gpu, frame):
    with gpu.open_classifier("rtx") as classifier:
        with pytest.raises(FrameError, match=r"200x308, outside .* 224x308 to 696x308.*--min"):
            classifier.predict(frame[:, :200])
        assert classifier.predict(frame).label


@pytest.mark.parametrize(
    ("engine_info", "message"),
    [
        ({"version": "10.3"}, "built by tensorrt_rtx 10.3"),
        ({"targets": ["sm_90"]}, "is sm_89"),
        ({"gpu": "NVIDIA L4"}, "tuned on NVIDIA L4"),
        ({"sha256": "0"}, "truncated"),
        ({"profile": [1]}, "engine.profile"),
        ({"largest_screen": None}, "from ecam 0.1"),
    ],
)
def test_incompatible_engine_is_rejected(gpu, engine_info, message):
    with pytest.raises(ModelError, match=f"{message}.*ecam build-engine"):
        Classifier(gpu.copy_engine(**engine_info))


# An absent GPU, as opposed to one that fails.


@pytest.mark.parametrize(
    ("status_name", "expected_type"),
    [
        ("CUDA_ERROR_NO_DEVICE", BackendUnavailableError),
        ("CUDA_ERROR_STUB_LIBRARY", BackendUnavailableError),
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", BackendError),
        ("CUDA_ERROR_OUT_OF_MEMORY", BackendError),
    ],
)
def test_driver_initialization_status_selects_the_error_type(gpu, status_name, expected_type):
    gpu.driver.inject_failure("cuInit", status_name)
    with pytest.raises(BackendError, match=status_name) as raised:
        CudaDevice(0)
    assert raised.type is expected_type


def test_missing_libcuda_raises_unavailable(gpu, monkeypatch):
    monkeypatch.setattr(gpu.driver, "cuInit", mock.Mock(side_effect=RuntimeError("Failed to dlopen libcuda.so.1")))
    with pytest.raises(BackendUnavailableError, match="libcuda"):
        CudaDevice(0)


@pytest.mark.parametrize("device_count", [0, 2])
def test_missing_device_raises_unavailable(gpu, device_count):
    gpu.driver.device_count = device_count
    with pytest.raises(BackendUnavailableError, match=f"cuda:{device_count} does not exist"):
        CudaDevice(device_count)


def test_missing_tensorrt_package_raises_unavailable(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(BackendUnavailableError, match="loads only in tensorrt_rtx"):
        tensorrt_backend.create_gpu_backend(Path(gpu.copy_engine()), GPU_0_OPTIONS)


def test_onnxruntime_without_cuda_raises_unavailable(gpu, model, monkeypatch):
    monkeypatch.setattr(onnxruntime_backend.ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(BackendUnavailableError, match="no CUDA provider"):
        onnxruntime_backend.create_gpu_backend(model, GPU_0_OPTIONS)


def test_failing_cuda_provider_is_not_reported_as_unavailable(gpu, model):
    gpu.driver.inject_failure("CUDAExecutionProvider")
    with pytest.raises(BackendError) as raised:
        onnxruntime_backend.create_gpu_backend(model, GPU_0_OPTIONS)
    assert raised.type is BackendError


def test_torch_without_a_gpu_raises_unavailable(gpu, weights_path, monkeypatch):
    monkeypatch.setattr(gpu.torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendUnavailableError, match="PyTorch detects no GPU"):
        import_module("ecam_export.fusion.torch_backend").create_gpu_backend(weights_path, GPU_0_OPTIONS)


# TensorRT-RTX's kernel cache.


def assert_engine_classifies(engine_path, frame):
    with Classifier(engine_path) as classifier:
        assert classifier.predict(frame).label


def test_rtx_reuses_cached_kernels_without_warnings(gpu, frame, caplog):
    engine_path = gpu.copy_engine()
    for _ in range(2):
        assert_engine_classifies(engine_path, frame)
        assert len(gpu.rtx.compiled_shapes) == 1
    assert not get_warnings(caplog)


def test_rtx_warns_and_recompiles_if_the_kernel_cache_is_corrupt(gpu, frame, caplog):
    engine_path = gpu.copy_engine()
    assert_engine_classifies(engine_path, frame)
    Path(f"{engine_path}.cache").write_bytes(b"junk")
    assert_engine_classifies(engine_path, frame)
    assert len(gpu.rtx.compiled_shapes) == 2
    (warning,) = get_warnings(caplog)
    assert "model.engine.cache is corrupt" in warning


def test_rtx_warns_if_the_kernel_cache_is_unreadable(gpu, frame, caplog):
    engine_path = gpu.copy_engine()
    cache_path = Path(f"{engine_path}.cache")
    cache_path.mkdir()  # unlike a file without read permission, this also fails for root
    with Classifier(engine_path) as classifier:
        cache_path.rmdir()
        assert classifier.predict(frame).label
    (warning,) = get_warnings(caplog)
    assert f"cannot read kernel cache {cache_path}" in warning


def test_rtx_warns_if_the_kernel_cache_is_unwritable(gpu, frame, caplog, monkeypatch):
    error = OSError(errno.EROFS, "Read-only file system")
    monkeypatch.setattr(tensorrt_backend, "write_bytes", mock.Mock(side_effect=error))
    assert_engine_classifies(gpu.copy_engine(), frame)
    (warning,) = get_warnings(caplog)
    assert "cannot write kernel cache" in warning
    assert "Read-only file system" in warning
